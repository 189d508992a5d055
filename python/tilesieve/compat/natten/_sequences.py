"""Sequences packed end to end, as an interval mask."""

import torch
from torch import Tensor

from tilesieve import masks
from tilesieve.compat.natten._arguments import check_tensors


def check_packed(query: Tensor, **pair: Tensor) -> None:
    """`pair` is the lengths, or the offsets, of the queries and of the keys."""
    if query.shape[0] != 1:
        raise ValueError(f"query has a batch of {query.shape[0]}, but packed sequences need a batch of 1")
    check_tensors(1, **pair)
    for name, tensor in pair.items():
        if tensor.dtype != torch.int32 or tensor.device != query.device:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but must be torch.int32 on {query.device}"
            )
    first, second = pair.values()
    if first.shape != second.shape or first.shape[0] == 0:
        raise ValueError(
            f"{' and '.join(pair)} have {first.shape[0]} and {second.shape[0]} entries, "
            "but must have the same number, and at least one"
        )


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _visible_to(first: Tensor, end: Tensor, queries: int) -> masks.Mask:
    """Key j is seen by the queries from first[j] up to end[j]."""
    return masks.intervals(torch.stack([end, first], -1)[None, None], query_length=queries)


def top_left_causal(queries: int, keys: int, device: torch.device) -> masks.Mask:
    """Query i sees the keys up to i, whereas Tilesieve's `causal` lines up the last query and key."""
    key = torch.arange(keys, dtype=torch.int32, device=device)
    return _visible_to(key, torch.full_like(key, queries), queries)


def packed(query_offsets: Tensor, key_offsets: Tensor, queries: int, keys: int, causal: bool) -> masks.Mask:
    """Built on the device, so the host never waits for the lengths."""
    key = torch.arange(keys, dtype=torch.int32, device=key_offsets.device)
    following = torch.searchsorted(key_offsets.contiguous(), key, right=True)
    # Keys outside every sequence get one offset as both bounds, so no query sees them.
    sequence = (following - 1).clamp(min=0)
    first, end = query_offsets[sequence], query_offsets[following.clamp(max=len(key_offsets) - 1)]
    if causal:
        first = first + (key - key_offsets[sequence]).clamp(min=0)
    return _visible_to(first, end, queries)
