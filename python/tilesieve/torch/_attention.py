"""Masked attention as a PyTorch operator. The C++ library checks the arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor

from tilesieve.torch._library import library_for
from tilesieve.torch._masks import Mask

_operators = torch.library.Library("tilesieve", "FRAGMENT")

# Both operators, and the library's functions, take these in this order.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor? mask, SymInt mask_queries, SymInt mask_keys, "
    "bool causal, float? scale, float? softcap"
)
_TENSOR_INPUTS = 5

_operators.define(f"attention({_INPUTS}) -> (Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag)
_operators.define(
    f"attention_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool sink_gradient, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    tags=torch.Tag.pt2_compliant_tag,
)
_forward_operator = torch.ops.tilesieve.attention.default
_backward_operator = torch.ops.tilesieve.attention_backward.default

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
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")

    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        q, k, v = (_autocast(x, torch.get_autocast_dtype(device_type)) for x in (q, k, v))
    if sink is not None and sink.is_floating_point():
        sink = sink.to(_wide_dtype(q))

    # The operator would only call back into its autograd kernel, so an eager call starts there.
    call = _forward_operator if torch.compiler.is_compiling() else _forward_with_autograd
    results: tuple[Tensor, Tensor] = call(q, k, v, sink, *mask_arguments, causal, scale, softcap)
    return results if return_lse else results[0]


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


def _wide_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3])
    return out, q.new_empty(batch, heads, queries, dtype=_wide_dtype(q))


def _empty_gradients(lse: Tensor, sink_gradient: bool, q: Tensor, k: Tensor, v: Tensor) -> _Gradients:
    d_sink = lse.new_empty(q.shape[2]) if sink_gradient else None
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_sink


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
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        workspace_bytes = native.attention_backward_workspace(*arguments, deterministic)
    except NotImplementedError as refusal:
        if not (deterministic and torch.is_deterministic_algorithms_warn_only_enabled()):
            raise
        deterministic = False
        workspace_bytes = native.attention_backward_workspace(*arguments, deterministic)
        warnings.warn(str(refusal), stacklevel=1)
    native.attention_backward(*arguments, deterministic, out.new_empty(workspace_bytes, dtype=torch.uint8))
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


# torch.library.register_autograd would do for these two, at several times the host time.
class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            results: tuple[Tensor, Tensor] = _forward_operator(*inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *inputs[:_TENSOR_INPUTS])
        ctx.options = inputs[_TENSOR_INPUTS:]
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        _, _, _, sink_gradient, *others = ctx.needs_input_grad
        gradients = _backward_with_autograd(out, lse, d_out, d_lse, sink_gradient, *tensors, *ctx.options)
        return *gradients, *[None] * len(others)


class _AttentionGradients(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, *arguments: Any) -> _Gradients:
        with torch._C._AutoDispatchBelowAutograd():
            gradients: _Gradients = _backward_operator(*arguments)
        return gradients

    @staticmethod
    def backward(_ctx: Any, *_: object) -> NoReturn:
        raise NotImplementedError("tilesieve.attention has no second derivative")


_forward_with_autograd: Callable[..., tuple[Tensor, Tensor]] = _Attention.apply
_backward_with_autograd: Callable[..., _Gradients] = _AttentionGradients.apply

_operators.impl("attention", _forward, "CompositeExplicitAutograd")
_operators.impl("attention", _forward_with_autograd, "Autograd")
torch.library.register_fake(_forward_operator, _fake_forward, lib=_operators)

_operators.impl("attention_backward", _backward, "CompositeExplicitAutograd")
_operators.impl("attention_backward", _backward_with_autograd, "Autograd")
torch.library.register_fake(_backward_operator, _fake_backward, lib=_operators)
