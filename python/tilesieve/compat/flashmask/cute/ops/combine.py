"""Joins the results of attention over parts of the keys."""

import torch
from torch import Tensor

from tilesieve.compat.flashmask._arguments import check_axes, check_exactly, invalid_input_asserts, refuse

__all__ = ["_flash_attn_fwd_combine"]


@torch.no_grad()
def _flash_attn_fwd_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
    num_splits_dynamic_ptr: None = None,
    semaphore_to_reset: None = None,
) -> None:
    """Write the result of one softmax over all the splits' keys into `out` and `lse`.

    Args:
        out_partial: [splits, batch, queries, heads, size]. It may hold anything where a split is empty.
        lse_partial: float32 [splits, batch, queries, heads], -inf where a split is empty.
        out: [batch, queries, heads, size].
        lse: float32 [batch, queries, heads].
    """
    refuse(num_splits_dynamic_ptr=num_splits_dynamic_ptr, semaphore_to_reset=semaphore_to_reset)
    with invalid_input_asserts():
        check_axes("out_partial", out_partial, 5)
        check_axes("out", out, 4)
        shape, device = out_partial.shape, out_partial.device
        check_exactly("lse_partial", lse_partial, shape[:-1], torch.float32, device)
        check_exactly("out", out, shape[1:], out.dtype, device)
        if lse is not None:
            check_exactly("lse", lse, shape[1:-1], torch.float32, device)

    total = lse_partial.logsumexp(0)
    shares = out_partial * (lse_partial - total).exp()[..., None]
    out.copy_(shares.masked_fill_(lse_partial.isneginf()[..., None], 0).sum(0))
    if lse is not None:
        lse.copy_(total)
