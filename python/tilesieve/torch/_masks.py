"""The Mask class, and the builders as PyTorch operators, each of which returns the storage of a Mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilesieve._common.mask import PreparedMask, empty_pairs, expand, prepare
from tilesieve._native import library
from tilesieve.torch._dialect import TORCH

_TILE = 128  # the library's mask_words is linear in the number of such tiles

_operators = torch.library.Library("tilesieve", "FRAGMENT")

_Shape = tuple[int, int, int, int]  # batch, heads, queries, keys


class Mask(PreparedMask):
    """Which keys each query sees, in the form that the kernels read. Made by `tilesieve.masks`."""

    def to_dense(self) -> Tensor:
        """Return bool [batch, heads, queries, keys], true where the query sees the key."""
        visible: Tensor = _expand(self._storage, self._blocks, self._query_length, self._key_length)
        return visible


def _fake_storage(shape: _Shape, device: torch.device) -> Tensor:
    batch, heads, queries, keys = shape
    query_words = library().mask_words(_TILE, 0) * ((queries + _TILE - 1) // _TILE)
    key_words = library().mask_words(0, _TILE) * ((keys + _TILE - 1) // _TILE)
    return torch.empty(batch, heads, query_words + key_words, dtype=torch.int32, device=device)


def _builder(name: str, parameters: str) -> Callable[[Callable[..., _Shape]], None]:
    """Define an operator over the library's builder `name`; the decorated function gives its mask's shape."""

    def define(shape_of: Callable[..., _Shape]) -> None:
        _operators.define(f"{name}({parameters}, Device device) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
        _operators.impl(
            name, lambda *args: prepare(TORCH, name, args[:-1], args[-1]), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(
            f"tilesieve::{name}", lambda *args: _fake_storage(shape_of(*args[:-1]), args[-1]), lib=_operators
        )

    return define


def _batch(*tensors: Tensor | None, batched_rank: int = 2) -> int:
    sizes = [each.shape[0] for each in tensors if each is not None and each.ndim == batched_rank]
    return next((size for size in sizes if size != 1), 1)


@_builder("mask_intervals", "Tensor bounds, bool causal, SymInt? query_length")
def _(bounds: Tensor, _causal: bool, query_length: int | None) -> _Shape:
    batch, heads, keys, _ = bounds.shape
    return batch, heads, keys if query_length is None else query_length, keys


@_builder(
    "mask_documents",
    "Tensor? lengths, Tensor? offsets, Tensor? position_ids, Tensor? keep, "
    "SymInt tokens, bool causal, SymInt? left, SymInt? right",
)
def _(
    lengths: Tensor | None,
    offsets: Tensor | None,
    position_ids: Tensor | None,
    keep: Tensor | None,
    tokens: int,
    *_: object,
) -> _Shape:
    return _batch(lengths, offsets, position_ids, keep), 1, tokens, tokens


@_builder(
    "mask_sliding_window",
    "SymInt tokens, SymInt query_length, SymInt? left, SymInt? right, bool causal, SymInt global_tokens",
)
def _(tokens: int, query_length: int, *_: object) -> _Shape:
    return 1, 1, query_length, tokens


@_builder("mask_prefix_lm", "Tensor prefix_lengths, Tensor lengths, SymInt tokens")
def _(prefix_lengths: Tensor, lengths: Tensor, tokens: int) -> _Shape:
    return _batch(prefix_lengths, lengths), 1, tokens, tokens


@_builder("mask_shared_prompt", "Tensor groups, SymInt tokens")
def _(groups: Tensor, tokens: int) -> _Shape:
    return _batch(groups, batched_rank=3), 1, tokens, tokens


@_builder(
    "mask_key_padding",
    "Tensor? keep, Tensor? lengths, SymInt tokens, SymInt query_length, "
    "bool causal, SymInt? left, SymInt? right",
)
def _(keep: Tensor | None, lengths: Tensor | None, tokens: int, query_length: int, *_: object) -> _Shape:
    batch = _batch(keep) if lengths is None else _batch(lengths, batched_rank=1)
    return batch, 1, query_length, tokens


@torch.library.custom_op("tilesieve::mask_expand", mutates_args=())
def _expand(storage: Tensor, blocks: Tensor | None, query_length: int, key_length: int) -> Tensor:
    visible: Tensor = expand(TORCH, storage, blocks, query_length, key_length)
    return visible


_expand.register_fake(lambda *mask: empty_pairs(TORCH, *mask))
