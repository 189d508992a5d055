"""The backward pass, from a forward pass's results."""

from __future__ import annotations

from typing import Any

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve.compat.flashmask._arguments import (
    check_axes,
    check_exactly,
    check_inputs,
    dialect_asserted,
    invalid_input_asserts,
)
from tilesieve.compat.flashmask._group import (
    backward_over,
    check_over_group,
    checking,
    several_ranks,
)
from tilesieve.compat.flashmask._masks import column_mask

__all__ = ["_flash_attn_bwd"]

_SHARING_SIZES = ((512, 512), (576, 512))


def _flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    flashmask_info: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    m_block_size: int = 64,
    n_block_size: int = 128,
    num_threads: int = 256,
    pack_gqa: bool = False,
    num_stages_Q: int = 2,
    num_stages_dO: int = 2,
    SdP_swapAB: bool = False,
    dKV_swapAB: bool = False,
    dQ_swapAB: bool = False,
    AtomLayoutMSdP: int = 2,
    AtomLayoutNdKV: int = 2,
    AtomLayoutMdQ: int = 2,
    V_in_regs: bool = False,
    learnable_sink: Tensor | None = None,
    deterministic: bool = False,
    kv_postprocess_start: int | None = None,
    kv_postprocess_end: int | None = None,
    group: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of q, k, v and the sink.

    The arguments from `m_block_size` to `V_in_regs` tune FlashMask's kernels and have no effect here. Every
    key's gradients are finished, whatever range `kv_postprocess_start` and `kv_postprocess_end` ask for.
    If the sizes are 512/512 or 576/512 and `v` is `k[..., :512]`, then dk holds both gradients and dv is 0.

    Args:
        flashmask_info: the forward pass's `startend_row_indices`.
        deterministic: give the same bits on every run, as the framework's own flag also demands.
    """
    dialect, group = dialect_asserted("q", q), several_ranks(group)
    with checking(dialect, group, q):
        check_inputs(dialect, q, k, v)
        batch, queries, heads, _ = q.shape
        for name, tensor in ("out", out), ("dout", dout):
            check_exactly(dialect, name, tensor, (batch, queries, heads, v.shape[3]), q.dtype, q.device)
        check_exactly(dialect, "lse", lse, (batch, heads, queries), dialect.wide_dtype(q), q.device)
        if group is not None:
            check_over_group(causal, flashmask_info)
        mask = sink = None
        if flashmask_info is not None:
            check_axes(dialect, "flashmask_info", flashmask_info, 4)
            mask, causal = column_mask(dialect, flashmask_info, q, k, causal, group), False
        if learnable_sink is not None:
            check_axes(dialect, "learnable_sink", learnable_sink, 1)
            sink = dialect.widened(q, learnable_sink.detach())

    call = (
        (q, k, v, sink),
        mask,
        causal,
        softmax_scale,
        (out, lse),
        dout,
        deterministic or dialect.is_deterministic(),
    )
    with dialect.module.no_grad(), dialect.without_autocast(q):
        dq, dk, dv, dsink = (
            _backward(dialect, *call) if group is None else backward_over(dialect, group, *call)
        )
    if _shares_kv(k, v):
        size = v.shape[3]
        both = dialect.widened(q, dk[..., :size]) + dialect.widened(q, dv)  # Paddle's CPU adds no halves
        dk[..., :size] = both.to(dk.dtype)
        dv.zero_()
    return dq, dk, dv, None if learnable_sink is None else dsink.to(learnable_sink.dtype)


def _backward(
    dialect: Dialect,
    operands: tuple[Tensor, ...],
    mask: Any,
    causal: bool,
    scale: float | None,
    results: tuple[Tensor, Tensor],
    d_out: Tensor,
    deterministic: bool,
) -> list[Tensor]:
    """The operator takes its determinism from a flag that all threads share, so this calls the library."""
    storage, *lengths = (mask._storage, mask.query_length, mask.key_length) if mask else (None, 0, 0)
    unused_tensors, unused_options = [None] * 4, [None] * 2  # blocks and descales; softcap and maxima
    inputs = *operands, storage, *unused_tensors, *lengths, causal, scale, *unused_options
    gradients = [None if x is None else x.new_empty(x.shape) for x in operands]
    arguments = *inputs, *results, d_out, None, *gradients, deterministic
    native = dialect.library_for(d_out)
    with invalid_input_asserts():
        scratch = d_out.new_empty(native.attention_backward_workspace(*arguments), dtype=dialect.uint8)
        native.attention_backward(*arguments, scratch)
    return gradients


def _shares_kv(k: Tensor, v: Tensor) -> bool:
    is_view = v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    return is_view and (k.shape[3], v.shape[3]) in _SHARING_SIZES
