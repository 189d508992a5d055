"""FlashMask's PyTorch front end."""

from __future__ import annotations

import torch

import tilesieve
from tilesieve.compat.flashmask._arguments import check_group, check_inputs, invalid_input_asserts
from tilesieve.compat.flashmask._masks import Sides, column_mask, window_mask, window_side, with_block_mask

__all__ = ["flashmask_attention"]


def flashmask_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    startend_row_indices: torch.Tensor | None = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    learnable_sink: torch.Tensor | None = None,
    return_lse: bool = False,
    group: torch.distributed.ProcessGroup | None = None,
    window_size: int | tuple[int, int] | None = None,
    block_mask: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention in which each key names the query rows that cannot see it.

    Args:
        q: [batch, queries, heads, size].
        k: [batch, keys, KV heads, size].
        v: [batch, keys, KV heads, value size]. It may be `k[..., :value size]`.
        startend_row_indices: int32 [batch, 1 or KV heads, keys, n], as in `tilesieve.masks.intervals`.
        causal: also hide key j from query i if j > i + keys - queries.
        softmax_scale: `size ** -0.5` if None.
        learnable_sink: [heads], one more logit in every row's softmax.
        return_lse: also return the log-sum-exp, [batch, heads, queries], which carries no gradient.
        group: None, or a process group of one rank.
        window_size: from FlashMask 3, in place of `startend_row_indices`. Query i sees the keys from
            i - left to i + right, both included; one number is both sides.
        block_mask: from FlashMask 3, beside either of those two. int32 [batch, the mask's heads,
            ceil(queries / 128), ceil(keys / 128)], 0 for a hidden square.

    Raises:
        AssertionError: on invalid input, as FlashMask does.
        NotImplementedError: on input that FlashMask takes and Tilesieve does not.
    """
    check_group(group)
    with invalid_input_asserts():
        check_inputs(q, k, v)
        mask = None
        if window_size is not None:
            if startend_row_indices is not None:
                raise ValueError("window_size and startend_row_indices exclude each other")
            mask = window_mask(_sides(window_size, q, k), q, k, causal)
        elif startend_row_indices is not None:
            mask = column_mask(startend_row_indices, q, k, causal)
        if block_mask is not None:
            if mask is None:
                raise ValueError("block_mask needs startend_row_indices or window_size")
            mask = with_block_mask(mask, block_mask, q)
        # FlashMask's result has the dtype of q, whatever autocast says.
        with torch.autocast(q.device.type, enabled=False):
            out, lse = tilesieve.attention(
                q,
                k,
                v,
                mask,
                causal=causal and mask is None,
                scale=softmax_scale,
                sink=learnable_sink,
                return_lse=True,
            )
    return (out, lse.detach()) if return_lse else out


def _sides(window_size: int | tuple[int, int], q: torch.Tensor, k: torch.Tensor) -> Sides:
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"window_size needs as many queries as keys, got {q.shape[1]} and {k.shape[1]}")
    pair = window_size if isinstance(window_size, (tuple, list)) else (window_size, window_size)
    if len(pair) != 2:
        raise ValueError(f"window_size must be a number or a pair (left, right), got {window_size!r}")
    return window_side("window_size", pair[0]), window_side("window_size", pair[1])
