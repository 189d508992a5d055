"""Dense and variable-length attention, and the merging of partial attentions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilesieve
from tilesieve.compat.natten import _fp8, _sequences
from tilesieve.compat.natten._arguments import (
    Schedule,
    check_backend,
    check_paired,
    check_schedule,
    check_tensors,
    heads_last,
    without_autocast,
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: str | None = None,
    q_tile_size: int | None = None,
    kv_tile_size: int | None = None,
    backward_q_tile_size: int | None = None,
    backward_kv_tile_size: int | None = None,
    backward_kv_splits: int | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Schedule | None = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention over all keys, or within each of several sequences packed into a batch of one.

    The arguments from `backend` to `torch_compile` tune NATTEN's kernels and have no effect here.

    Args:
        query: [batch, queries, heads, size].
        key: [batch, keys, KV heads, size].
        value: [batch, keys, KV heads, value size].
        is_causal: query i of a sequence sees its keys up to i, however many there are of each.
        scale: `size ** -0.5` if None or 0.
        seqlens_Q: int32 [sequences], like `seqlens_KV`.
        cumulative_seqlen_Q: int32 [sequences + 1], offsets from 0, like `cumulative_seqlen_KV`. They take
            precedence over the lengths, and need both maxima.
        return_lse: return `(out, lse)`, the latter as [batch, queries, heads].
    """
    check_tensors(4, query=query, key=key, value=value)
    _fp8.check(query, key=key, value=value)
    check_backend(backend, "fmha")
    check_schedule(kernel_schedule)
    check_paired(q_tile_size=q_tile_size, kv_tile_size=kv_tile_size)
    check_paired(backward_q_tile_size=backward_q_tile_size, backward_kv_tile_size=backward_kv_tile_size)
    check_paired(seqlens_Q=seqlens_Q, seqlens_KV=seqlens_KV)
    check_paired(cumulative_seqlen_Q=cumulative_seqlen_Q, cumulative_seqlen_KV=cumulative_seqlen_KV)

    offsets = None
    if cumulative_seqlen_Q is not None and cumulative_seqlen_KV is not None:
        _sequences.check_packed(
            query, cumulative_seqlen_Q=cumulative_seqlen_Q, cumulative_seqlen_KV=cumulative_seqlen_KV
        )
        _check_maxima(max_seqlen_Q, max_seqlen_KV)
        offsets = cumulative_seqlen_Q, cumulative_seqlen_KV
    elif seqlens_Q is not None and seqlens_KV is not None:
        _sequences.check_packed(query, seqlens_Q=seqlens_Q, seqlens_KV=seqlens_KV)
        offsets = _sequences.offsets_of(seqlens_Q), _sequences.offsets_of(seqlens_KV)
    elif max_seqlen_Q or max_seqlen_KV:
        raise ValueError("max_seqlen_Q and max_seqlen_KV need cumulative_seqlen_Q and cumulative_seqlen_KV")

    queries, keys = query.shape[1], key.shape[1]
    mask = None
    if offsets is not None:
        mask = _sequences.packed(*offsets, queries, keys, is_causal)
    elif is_causal and queries != keys:
        mask = _sequences.top_left_causal(queries, keys, query.device)
    q, k, v = (_fp8.for_kernel(x) for x in (query, key, value))
    with without_autocast(query):
        out, lse = tilesieve.attention(
            q, k, v, mask, causal=is_causal and mask is None, scale=scale or None, return_lse=True
        )
    out = _fp8.as_result(out, query.dtype)
    if not return_lse:
        return out
    if offsets is not None:  # NATTEN leaves zeros after the last sequence
        lse = lse.masked_fill(torch.arange(queries, device=lse.device) >= offsets[0][-1], 0)
    return out, heads_last(lse)


def _check_maxima(of_queries: int | None, of_keys: int | None) -> None:
    """The mask has no use for them, but code that runs here should run on NATTEN too."""
    if not (isinstance(of_queries, int) and isinstance(of_keys, int)):
        raise ValueError("cumulative lengths need max_seqlen_Q and max_seqlen_KV, as Python ints")
    if of_queries < 0 or of_keys < 0 or (of_queries == 0) != (of_keys == 0):
        raise ValueError(
            f"max_seqlen_Q and max_seqlen_KV are {of_queries} and {of_keys}, "
            "but must both be positive or both be 0"
        )


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of attention over all the keys, from those over two or more parts of them.

    `outputs` are contiguous [batch, queries, heads, size] and `lse_tensors` are [batch, queries, heads].
    The two flags have no effect: the LSE is differentiable here, so gradients need no fix.
    """
    if len(outputs) < 2 or len(outputs) != len(lse_tensors):
        raise ValueError(
            f"there are {len(outputs)} outputs and {len(lse_tensors)} lse_tensors, "
            "but there must be as many of each, and at least 2"
        )
    for index, (out, lse) in enumerate(zip(outputs, lse_tensors, strict=True)):
        check_tensors(4, **{f"outputs[{index}]": out})
        check_tensors(3, **{f"lse_tensors[{index}]": lse})
        if out.shape != outputs[0].shape or lse.shape != out.shape[:3]:
            raise ValueError(
                f"outputs[{index}] and lse_tensors[{index}] have shapes {list(out.shape)} and "
                f"{list(lse.shape)}, but must have {list(outputs[0].shape)} and {list(outputs[0].shape[:3])}"
            )
        if not out.is_contiguous():
            raise ValueError(f"outputs[{index}] must be contiguous")
        if out.requires_grad and not outputs[0].requires_grad:
            raise ValueError(f"outputs[{index}] requires gradients, so outputs[0] must too")
    parts = [out.float() if out.dtype in _fp8.FORMATS else out for out in outputs]
    with without_autocast(outputs[0]):
        out, lse = tilesieve.merge_attentions(parts, [lse.mT for lse in lse_tensors])
    return _fp8.as_result(out, outputs[0].dtype), heads_last(lse)
