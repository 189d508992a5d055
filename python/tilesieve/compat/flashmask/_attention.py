"""What both of FlashMask's front ends do."""

from typing import Any

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve.compat.flashmask._arguments import check_inputs, invalid_input_asserts
from tilesieve.compat.flashmask._frameworks import front_end
from tilesieve.compat.flashmask._group import (
    check_over_group,
    checking,
    forward_over,
    several_ranks,
)
from tilesieve.compat.flashmask._masks import Sides, column_mask, window_mask, window_side, with_block_mask


def attend(
    dialect: Dialect,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    startend_row_indices: Tensor | None,
    causal: bool,
    softmax_scale: float | None,
    learnable_sink: Tensor | None,
    group: Any,
    window_size: int | tuple[int, int] | None,
    block_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the result, and the lse without its gradient."""
    group = several_ranks(group)
    with checking(dialect, group, q):
        check_inputs(dialect, q, k, v)
        if group is not None:
            check_over_group(causal, startend_row_indices, window_size=window_size)
        mask = None
        if window_size is not None:
            if startend_row_indices is not None:
                raise ValueError("window_size and startend_row_indices exclude each other")
            mask = window_mask(dialect, _sides(window_size, q, k), q, k, causal)
        elif startend_row_indices is not None:
            mask = column_mask(dialect, startend_row_indices, q, k, causal, group)
        if block_mask is not None:
            if mask is None:
                raise ValueError("block_mask needs startend_row_indices or window_size")
            mask = with_block_mask(dialect, mask, block_mask, q)
    # FlashMask's result has the dtype of q, whatever autocast says.
    with dialect.without_autocast(q):
        if group is not None:
            out, lse = forward_over(dialect, group, (q, k, v, learnable_sink), mask, causal, softmax_scale)
        else:
            options = {"causal": causal and mask is None, "scale": softmax_scale, "sink": learnable_sink}
            with invalid_input_asserts():
                out, lse = front_end(dialect).attention(q, k, v, mask, return_lse=True, **options)
    return out, lse.detach()


def _sides(window_size: int | tuple[int, int], q: Tensor, k: Tensor) -> Sides:
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"window_size needs as many queries as keys, got {q.shape[1]} and {k.shape[1]}")
    pair = window_size if isinstance(window_size, (tuple, list)) else (window_size, window_size)
    if len(pair) != 2:
        raise ValueError(f"window_size must be a number or a pair (left, right), got {window_size!r}")
    return window_side("window_size", pair[0]), window_side("window_size", pair[1])
