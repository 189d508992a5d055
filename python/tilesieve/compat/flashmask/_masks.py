"""FlashMask's ways to hide pairs, as Tilesieve's masks."""

from typing import Any

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve._common.mask import BLOCK, PreparedMask
from tilesieve.compat.flashmask._arguments import check_axes, check_exactly, check_indices
from tilesieve.compat.flashmask._frameworks import front_end

Sides = tuple[int | None, int | None]  # a window as Tilesieve counts it


def column_mask(dialect: Dialect, indices: Tensor, q: Tensor, k: Tensor, causal: bool, group: Any) -> Any:
    batch, keys, kv_heads, _ = k.shape
    if group is not None:  # the ranks count their keys together
        check_axes(dialect, "startend_row_indices", indices, 4)
        keys = indices.shape[2]
    check_indices(dialect, indices, batch, kv_heads, keys, causal)
    return front_end(dialect).masks.intervals(indices, causal=causal, query_length=q.shape[1])


def column_mask_of_cache(
    dialect: Dialect, indices: Tensor, q: Tensor, kv_heads: int, capacity: int, causal: bool
) -> Any:
    """The intervals alone, since causality counts from each used length and a mask's from the capacity."""
    check_indices(dialect, indices, len(q), kv_heads, capacity, causal)
    if causal:  # a form that is not causal has twice the bounds, and zeros there hide nothing
        indices = dialect.module.cat([indices, dialect.module.zeros_like(indices)], 3)
    return front_end(dialect).masks.intervals(indices, query_length=q.shape[1])


def window_side(name: str, reach: int | None) -> int | None:
    """FlashMask gives the farthest distance that a query sees, and Tilesieve the nearest that it does not."""
    if reach is None:
        return None
    if not isinstance(reach, int) or reach < 0:
        raise ValueError(f"{name} must be None or count keys from 0, got {reach!r}")
    return reach + 1


def window_mask(dialect: Dialect, sides: Sides, q: Tensor, k: Tensor, causal: bool) -> Any:
    return front_end(dialect).masks.sliding_window(
        k.shape[1], sides, causal=causal, query_length=q.shape[1], device=q.device
    )


def with_block_mask(dialect: Dialect, mask: PreparedMask, block_mask: Tensor, q: Tensor) -> Any:
    squares = [(length + BLOCK - 1) // BLOCK for length in (mask.query_length, mask.key_length)]
    check_exactly(
        dialect, "block_mask", block_mask, (len(q), mask.heads, *squares), dialect.module.int32, q.device
    )
    return front_end(dialect).masks.blocks(block_mask, mask)
