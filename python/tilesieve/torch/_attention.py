"""Masked attention as a PyTorch operator. The C++ library checks the arguments."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from tilesieve.torch._library import library_for
from tilesieve.torch._masks import Mask
from tilesieve.torch._operands import autocast, autocast_dtype, require_tensor, wide_dtype
from tilesieve.torch._operator import Pass
from tilesieve.torch._passes import register, run_backward

_Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = ...,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    sink: Tensor | None = ...,
    softcap: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = ...,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    sink: Tensor | None = ...,
    softcap: float | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = ...,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    sink: Tensor | None = ...,
    softcap: float | None = ...,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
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
        return_lse: Also return the logarithm of each softmax's denominator, the sink included, as
            [batch, heads, queries] in float32 (float64 for float64 inputs). It is differentiable.
    """
    if mask is None:
        mask_arguments: tuple[Tensor | None, int, int] = None, 0, 0
    elif isinstance(mask, Mask):
        mask_arguments = mask._storage, mask.query_length, mask.key_length
    else:
        raise TypeError(f"mask is a {type(mask).__name__}, but must be None or come from tilesieve.masks")
    for name, x in ("q", q), ("k", k), ("v", v), ("sink", q if sink is None else sink):
        require_tensor(name, x)

    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (autocast(x, dtype) for x in (q, k, v))
    if sink is not None and sink.is_floating_point():
        sink = sink.to(wide_dtype(q))

    results = _call(q, k, v, sink, *mask_arguments, causal, scale, softcap)
    return results if return_lse else results[0]


def _empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3])
    return out, q.new_empty(batch, heads, queries, dtype=wide_dtype(q))


def _empty_gradients(lse: Tensor, sink_gradient: bool, q: Tensor, k: Tensor, v: Tensor) -> _Gradients:
    d_sink = lse.new_empty(q.shape[2]) if sink_gradient else None
    # Unpacked sizes are parsed in half the time.
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape), d_sink


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, _, v = inputs[:3]
    native = library_for(q)
    workspace = q.new_empty(native.attention_forward_workspace(*inputs), dtype=torch.uint8)
    results = _empty_results(q, v)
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


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [batch, tokens, heads, size]")
    return _empty_results(q, v)


def _fake_backward(
    _out: Tensor, lse: Tensor, _d_out: Tensor, _d_lse: Tensor | None, sink_gradient: bool, *inputs: Any
) -> _Gradients:
    return _empty_gradients(lse, sink_gradient, *inputs[:3])


# The library's functions take these in the same order.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor? mask, SymInt mask_queries, SymInt mask_keys, "
    "bool causal, float? scale, float? softcap"
)
_call = register(
    "attention",
    Pass(f"({_INPUTS}) -> (Tensor, Tensor)", _forward, _fake_forward),
    Pass(
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool sink_gradient, {_INPUTS})"
        " -> (Tensor, Tensor, Tensor, Tensor?)",
        _backward,
        _fake_backward,
    ),
    tensor_inputs=5,
)
