"""The Mask class, and the builders as PyTorch operators, each of which returns the storage of a Mask."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilesieve._native import library
from tilesieve.torch._library import library_for

BLOCK = 128  # the side of a block mask's squares
_TILE = 128  # the library's mask_words is linear in the number of such tiles

_operators = torch.library.Library("tilesieve", "FRAGMENT")

_Shape = tuple[int, int, int, int]  # batch, heads, queries, keys


class Mask:
    """Which keys each query sees, in the form that the kernels read. Made by `tilesieve.masks`."""

    def __init__(
        self, storage: Tensor, query_length: int, key_length: int, _blocks: Tensor | None = None
    ) -> None:
        self._storage = storage
        self._blocks = _blocks
        # A length that came as a tensor would otherwise be read back in every attention call.
        self._query_length = int(query_length)
        self._key_length = int(key_length)

    @property
    def query_length(self) -> int:
        return self._query_length

    @property
    def key_length(self) -> int:
        return self._key_length

    @property
    def batch(self) -> int:
        """The batch size that the mask serves; 1 serves any."""
        return _distinct_masks(self._storage, self._blocks)[0]

    @property
    def heads(self) -> int:
        """The number of distinct masks in a batch entry, each for an equal share of the query heads."""
        return _distinct_masks(self._storage, self._blocks)[1]

    @property
    def device(self) -> torch.device:
        return self._storage.device

    def to_dense(self) -> Tensor:
        """Return bool [batch, heads, queries, keys], true where the query sees the key."""
        visible: Tensor = _expand(self._storage, self._blocks, self._query_length, self._key_length)
        return visible

    def __repr__(self) -> str:
        return (
            f"Mask(batch={self.batch}, heads={self.heads}, query_length={self.query_length}, "
            f"key_length={self.key_length}, device='{self.device}')"
        )

    def __copy__(self) -> "Mask":
        return self

    def __deepcopy__(self, memo: object) -> "Mask":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Mask cannot be pickled, since its layout is private to one build of Tilesieve; "
            "save or send the arguments that built it, and build it again"
        )


def _distinct_masks(storage: Tensor, blocks: Tensor | None) -> tuple[int, int]:
    """The batch entries and heads that the two together tell apart."""
    batch, heads, _ = storage.shape
    if blocks is None:
        return batch, heads
    return blocks.shape[0] if batch == 1 else batch, math.lcm(int(heads), int(blocks.shape[1]))


def with_blocks(mask: Mask, keep: Tensor) -> Mask:
    """`keep` is bool, with four axes."""
    rows, columns = ((length + BLOCK - 1) // BLOCK for length in (mask.query_length, mask.key_length))
    batch, heads, *squares = keep.shape
    if squares != [rows, columns] or heads == 0:
        raise ValueError(
            f"keep has shape {list(keep.shape)}, but for {mask.query_length} queries and "
            f"{mask.key_length} keys it must be [batch, heads, {rows}, {columns}] with at least one head"
        )
    if batch != 1 and mask.batch != 1 and batch != mask.batch:
        raise ValueError(
            f"keep has batch size {batch} and mask {mask.batch}, but they must match, or one must be 1"
        )
    if keep.device != mask.device:
        raise ValueError(f"keep is on {keep.device}, but must be on mask's device, {mask.device}")
    if (earlier := mask._blocks) is not None:
        common = math.lcm(int(heads), int(earlier.shape[1]))
        keep, earlier = (each.repeat_interleave(common // each.shape[1], dim=1) for each in (keep, earlier))
        keep = keep & earlier
    return Mask(mask._storage, mask.query_length, mask.key_length, keep)


def _upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the GPU without waiting for it."""
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "a mask is being built from a list or a CPU tensor during CUDA graph capture, "
            f"but a graph can replay only tensors that are on {device}"
        )
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(values).to(device, non_blocking=True)


def _prepare(name: str, description: tuple[Any, ...], device: torch.device) -> Tensor:
    *shape, workspace_bytes = getattr(library(), f"{name}_check")(*description)
    storage = torch.empty(shape, dtype=torch.int32, device=device)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
    if storage.is_cuda:
        description = tuple(
            _upload(each, device) if isinstance(each, Tensor) and each.is_cpu else each
            for each in description
        )
    getattr(library_for(storage), name)(storage, workspace, *description)
    return storage


def _fake_storage(shape: _Shape, device: torch.device) -> Tensor:
    batch, heads, queries, keys = shape
    query_words = library().mask_words(_TILE, 0) * ((queries + _TILE - 1) // _TILE)
    key_words = library().mask_words(0, _TILE) * ((keys + _TILE - 1) // _TILE)
    return torch.empty(batch, heads, query_words + key_words, dtype=torch.int32, device=device)


def _builder(name: str, parameters: str) -> Callable[[Callable[..., _Shape]], None]:
    """Define an operator over the library's builder `name`; the decorated function gives its mask's shape."""

    def define(shape_of: Callable[..., _Shape]) -> None:
        _operators.define(f"{name}({parameters}, Device device) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
        _operators.impl(name, lambda *args: _prepare(name, args[:-1], args[-1]), "CompositeExplicitAutograd")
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


def _empty_pairs(storage: Tensor, blocks: Tensor | None, query_length: int, key_length: int) -> Tensor:
    return storage.new_empty((*_distinct_masks(storage, blocks), query_length, key_length), dtype=torch.bool)


@torch.library.custom_op("tilesieve::mask_expand", mutates_args=())
def _expand(storage: Tensor, blocks: Tensor | None, query_length: int, key_length: int) -> Tensor:
    visible = _empty_pairs(storage, blocks, query_length, key_length)
    library_for(storage).mask_expand(storage, blocks, query_length, key_length, visible)
    return visible


_expand.register_fake(_empty_pairs)
