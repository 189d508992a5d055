"""The backward pass, from a forward pass's results."""

from __future__ import annotations

import torch
from torch import Tensor

from tilesieve.compat.flashmask._arguments import check_axes, check_group, check_inputs, invalid_input_asserts
from tilesieve.compat.flashmask._masks import column_mask
from tilesieve.torch._library import library_for
from tilesieve.torch._operands import wide_dtype

__all__ = ["_flash_attn_bwd"]

_SHARING_SIZES = ((512, 512), (576, 512))


@torch.no_grad()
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
    group: torch.distributed.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of q, k, v and the sink.

    The arguments from `m_block_size` to `V_in_regs` tune FlashMask's kernels and have no effect here. Every
    key's gradients are finished, whatever range `kv_postprocess_start` and `kv_postprocess_end` ask for.
    If the sizes are 512/512 or 576/512 and `v` is `k[..., :512]`, then dk holds both gradients and dv is 0.

    Args:
        flashmask_info: the forward pass's `startend_row_indices`.
        deterministic: give the same bits on every run, as `torch.use_deterministic_algorithms` also demands.
    """
    check_group(group)
    with invalid_input_asserts():
        check_inputs(q, k, v)
        for name, tensor, axes in ("out", out, 4), ("dout", dout, 4), ("lse", lse, 3):
            check_axes(name, tensor, axes)
        storage, lengths, sink = None, (0, 0), None
        if flashmask_info is not None:
            check_axes("flashmask_info", flashmask_info, 4)
            mask = column_mask(flashmask_info, q, k, causal)
            storage, lengths, causal = mask._storage, (mask.query_length, mask.key_length), False
        if learnable_sink is not None:
            check_axes("learnable_sink", learnable_sink, 1)
            sink = learnable_sink.to(wide_dtype(q)) if learnable_sink.is_floating_point() else learnable_sink

        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        dsink = None if sink is None else sink.new_empty(sink.shape)
        # The operator takes its determinism from a flag that all threads share, so this calls the library.
        unused_tensors, unused_options = [None] * 4, [None] * 2  # blocks and descales; softcap and maxima
        inputs = q, k, v, sink, storage, *unused_tensors, *lengths, causal, softmax_scale, *unused_options
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        arguments = *inputs, out, lse, dout, None, dq, dk, dv, dsink, deterministic
        native = library_for(q)
        scratch = q.new_empty(native.attention_backward_workspace(*arguments), dtype=torch.uint8)
        native.attention_backward(*arguments, scratch)

    if _shares_kv(k, v):
        dk[..., : v.shape[3]] += dv
        dv.zero_()
    return dq, dk, dv, None if dsink is None else dsink.to(learnable_sink)


def _shares_kv(k: Tensor, v: Tensor) -> bool:
    is_view = v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    return is_view and (k.shape[3], v.shape[3]) in _SHARING_SIZES
