"""Joins the results of attention over parts of the keys."""

import math

from tilesieve._common.dialect import Tensor
from tilesieve.compat.flashmask._arguments import (
    check_axes,
    check_exactly,
    dialect_asserted,
    invalid_input_asserts,
    refuse,
)

__all__ = ["_flash_attn_fwd_combine"]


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
    dialect = dialect_asserted("out_partial", out_partial)
    with invalid_input_asserts():
        check_axes(dialect, "out_partial", out_partial, 5)
        check_axes(dialect, "out", out, 4)
        shape, device = out_partial.shape, out_partial.device
        check_exactly(dialect, "lse_partial", lse_partial, shape[:-1], dialect.float32, device)
        check_exactly(dialect, "out", out, shape[1:], out.dtype, device)
        if lse is not None:
            check_exactly(dialect, "lse", lse, shape[1:-1], dialect.float32, device)

    with dialect.module.no_grad(), dialect.without_autocast(out):
        empty = lse_partial == -math.inf
        largest = lse_partial.amax(0)
        terms = (lse_partial - largest).exp().masked_fill(empty, 0)
        total = terms.sum(0)
        shares = dialect.widened(lse_partial, out_partial) * (terms / total).unsqueeze(-1)
        out[...] = shares.masked_fill(empty.unsqueeze(-1), 0).sum(0).to(out.dtype)
        if lse is not None:
            lse[...] = largest + total.log()
