"""FlashMask's ways to hide pairs, as Tilesieve's masks."""

import torch
from torch import Tensor

from tilesieve import masks
from tilesieve.compat.flashmask._arguments import check_exactly, check_indices

Sides = tuple[int | None, int | None]  # a window as Tilesieve counts it

_BLOCK = 128


def column_mask(indices: Tensor, q: Tensor, k: Tensor, causal: bool) -> masks.Mask:
    batch, keys, kv_heads, _ = k.shape
    check_indices(indices, batch, kv_heads, keys, causal)
    return masks.intervals(indices, causal=causal, query_length=q.shape[1])


def column_mask_of_cache(
    indices: Tensor, q: Tensor, kv_heads: int, capacity: int, causal: bool
) -> masks.Mask:
    """The intervals alone, since causality counts from each used length and a mask's from the capacity."""
    check_indices(indices, len(q), kv_heads, capacity, causal)
    if causal:  # a form that is not causal has twice the bounds, and zeros there hide nothing
        indices = torch.nn.functional.pad(indices, (0, indices.shape[3]))
    return masks.intervals(indices, query_length=q.shape[1])


def window_side(name: str, reach: int | None) -> int | None:
    """FlashMask gives the farthest distance that a query sees, and Tilesieve the nearest that it does not."""
    if reach is None:
        return None
    if not isinstance(reach, int) or reach < 0:
        raise ValueError(f"{name} must be None or count keys from 0, got {reach!r}")
    return reach + 1


def window_mask(sides: Sides, q: Tensor, k: Tensor, causal: bool) -> masks.Mask:
    return masks.sliding_window(k.shape[1], sides, causal=causal, query_length=q.shape[1], device=q.device)


def with_block_mask(mask: masks.Mask, block_mask: Tensor, q: Tensor) -> masks.Mask:
    squares = [(length + _BLOCK - 1) // _BLOCK for length in (mask.query_length, mask.key_length)]
    check_exactly("block_mask", block_mask, (len(q), mask.heads, *squares), torch.int32, q.device)
    return masks.blocks(block_mask, mask)
