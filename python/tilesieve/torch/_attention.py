"""Masked attention as a PyTorch operator. The C++ library checks the arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from tilesieve._common.mask import operands_of
from tilesieve.torch._library import library_for
from tilesieve.torch._masks import Mask
from tilesieve.torch._operands import (
    DESCALE_SCHEMA,
    Descale,
    attention_operands,
    descale_tensors,
    output_dtype,
    wide_dtype,
)
from tilesieve.torch._operator import Pass
from tilesieve.torch._passes import register, run_backward
from tilesieve.torch._unfilled import unfilled

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack

    from tilesieve.torch._balanced import BalancedMask

_Results = tuple[Tensor, Tensor, Tensor | None]
_Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    sink: Tensor | None
    softcap: float | None
    descale: Descale | None
    group: ProcessGroup | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = ...,
    *,
    return_lse: Literal[False] = ...,
    block_maxima: None = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = ...,
    *,
    return_lse: Literal[True],
    block_maxima: None = ...,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = ...,
    *,
    return_lse: bool,
    block_maxima: None = ...,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = ...,
    *,
    return_lse: bool = ...,
    block_maxima: int,
    **options: Unpack[_Options],
) -> tuple[Tensor, ...]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | BalancedMask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    descale: Descale | None = None,
    return_lse: bool = False,
    block_maxima: int | None = None,
    group: ProcessGroup | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Return softmax(scale * q k^T) v over the visible pairs. A query that sees no key gives zeros.

    Args:
        q: [batch, queries, heads, size], with any strides, like `k` and `v`.
        k: [batch, keys, kv heads, size]; kv heads divides heads.
        v: [batch, keys, kv heads, value size].
        mask: From `tilesieve.masks`. It carries its own causality, so it excludes `causal`.
        causal: Query i sees the keys up to i + keys - queries.
        scale: size ** -0.5 by default.
        sink: [heads], of any floating type: one more logit in each row's softmax, with no value.
        softcap: Turns each scaled score s into softcap * tanh(s / softcap).
        descale: What q, k and v are multiplied by if they are float8_e4m3fn. Each is None, a float, or a
            float32 tensor that broadcasts to [batch, its heads]. The result is bfloat16, with no gradient.
        return_lse: Also return the logarithm of each softmax's denominator, the sink included, as
            [batch, heads, queries] in float32 (float64 for float64 inputs). It is differentiable.
        block_maxima: Also return, last, the largest visible score in each block of so many keys, a power of
            two from 16: [batch, heads, queries, blocks] in the dtype of the lse, -inf where none is visible.
        group: The ranks that share the sequence. q, k and v are then this rank's tokens, and the mask is that
            of the whole sequence. Ranks hold consecutive parts of it, unless the mask is a BalancedMask.
    """
    if group is not None:
        from tilesieve.torch._group_attention import attend_over

        unserved = {"descale": descale, "block_maxima": block_maxima}
        out, lse = attend_over(
            group, (q, k, v, sink), mask, causal=causal, scale=scale, softcap=softcap, **unserved
        )
        return (out, lse) if return_lse else out
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}, but without a group must be None or come from tilesieve.masks"
        )
    mask_tensors, mask_lengths = operands_of(mask)
    q, k, v, sink = attention_operands(q, k, v, sink)
    factors = descale_tensors(descale, q)
    out, lse, maxima = _call(
        q, k, v, sink, *mask_tensors, *factors, *mask_lengths, causal, scale, softcap, block_maxima
    )
    if maxima is None:
        return (out, lse) if return_lse else out
    return (out, lse, maxima) if return_lse else (out, maxima)


def _empty_results(q: Tensor, v: Tensor, maxima_block: int | None) -> _Results:
    batch, queries, heads, _ = q.shape
    _, keys, _, value_size = v.shape
    out = unfilled(q, batch, queries, heads, value_size, dtype=output_dtype(q))
    lse = q.new_empty(batch, heads, queries, dtype=wide_dtype(q))
    if not maxima_block:
        return out, lse, None
    return out, lse, lse.new_empty(batch, heads, queries, (keys + maxima_block - 1) // maxima_block)


def _empty_gradients(lse: Tensor, sink_gradient: bool, q: Tensor, k: Tensor, v: Tensor) -> _Gradients:
    d_sink = lse.new_empty(q.shape[2]) if sink_gradient else None
    # Unpacked sizes are parsed in half the time.
    return unfilled(q, *q.shape), unfilled(k, *k.shape), unfilled(v, *v.shape), d_sink


def _forward(*inputs: Any) -> _Results:
    q, _, v = inputs[:3]
    native = library_for(q)
    workspace = q.new_empty(native.attention_forward_workspace(*inputs), dtype=torch.uint8)
    results = _empty_results(q, v, inputs[-1])
    native.attention_forward(*inputs, *results, workspace)
    return results


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, sink_gradient: bool, *inputs: Any
) -> _Gradients:
    native = library_for(out)
    gradients = _empty_gradients(lse, sink_gradient, *inputs[:3])
    arguments = (*inputs, out, lse, d_out, d_lse, *gradients)
    run_backward(native.attention_backward_workspace, native.attention_backward, *arguments)
    return gradients


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> _Results:
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [batch, tokens, heads, size]")
    return _empty_results(q, v, others[-1])


def _fake_backward(
    _out: Tensor, lse: Tensor, _d_out: Tensor, _d_lse: Tensor | None, sink_gradient: bool, *inputs: Any
) -> _Gradients:
    return _empty_gradients(lse, sink_gradient, *inputs[:3])


# The library's functions take these in the same order.
_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor? mask, Tensor? mask_blocks, {DESCALE_SCHEMA}, "
    "SymInt mask_queries, SymInt mask_keys, bool causal, float? scale, float? softcap, int? block_maxima"
)
_call = register(
    "attention",
    Pass(f"({_INPUTS}) -> (Tensor, Tensor, Tensor?)", _forward, _fake_forward),
    Pass(
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool sink_gradient, {_INPUTS})"
        " -> (Tensor, Tensor, Tensor, Tensor?)",
        _backward,
        _fake_backward,
    ),
    tensor_inputs=9,
)
