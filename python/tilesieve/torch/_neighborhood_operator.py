"""Neighborhood attention as a PyTorch operator. The C++ library checks the flattened arguments."""

from typing import Any

import torch
from torch import Tensor

from tilesieve.torch._grid import WINDOWS_SCHEMA, flat, native_axes
from tilesieve.torch._library import library_for
from tilesieve.torch._operands import DESCALE_SCHEMA, output_dtype, wide_dtype
from tilesieve.torch._operator import Pass
from tilesieve.torch._passes import register, run_backward
from tilesieve.torch._unfilled import unfilled

_Gradients = tuple[Any, ...]  # of q, k and v; then of the bias, extra_k and extra_v, or None


def native_inputs(*inputs: Any) -> tuple[Any, ...]:
    q, k, v, bias, extra_k, extra_v, key_mask, extra_mask = inputs[:8]
    factors, windows, scale = inputs[8:11], inputs[11:-1], inputs[-1]
    bias = None if bias is None else bias.contiguous()
    key_mask = None if key_mask is None else key_mask.flatten(1)
    axes = native_axes(q, *windows)
    return flat(q), flat(k), flat(v), bias, extra_k, extra_v, key_mask, extra_mask, *factors, axes, scale


def _empty_results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, *grid, heads, _size = q.shape
    out = unfilled(q, batch, *grid, heads, v.shape[-1], dtype=output_dtype(q))
    return out, q.new_empty(batch, heads, *grid, dtype=wide_dtype(q))


def _empty_gradients(
    _out: Tensor, _lse: Tensor, _d_out: Tensor, _d_lse: Tensor | None, bias_gradient: bool, *inputs: Any
) -> _Gradients:
    q, k, v, bias, extra_k, extra_v = inputs[:6]
    wanted = q, k, v, bias if bias_gradient else None, extra_k, extra_v
    return tuple(None if x is None else unfilled(x, *x.shape) for x in wanted)


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    q = inputs[0]
    native, arguments = library_for(q), native_inputs(*inputs)
    workspace = q.new_empty(native.neighborhood_forward_workspace(*arguments), dtype=torch.uint8)
    out, lse = _empty_results(*inputs)
    native.neighborhood_forward(*arguments, flat(out), lse.flatten(2), workspace)
    return out, lse


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, bias_gradient: bool, *inputs: Any
) -> _Gradients:
    native = library_for(out)
    gradients = _empty_gradients(out, lse, d_out, d_lse, bias_gradient, *inputs)
    run_backward(
        native.neighborhood_backward_workspace,
        native.neighborhood_backward,
        *native_inputs(*inputs),
        flat(out),
        lse.flatten(2),
        flat(d_out),
        None if d_lse is None else d_lse.flatten(2),
        *map(flat, gradients[:3]),
        *gradients[3:],
    )
    return gradients


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? extra_k, Tensor? extra_v, Tensor? key_mask, "
    f"Tensor? extra_mask, {DESCALE_SCHEMA}, {WINDOWS_SCHEMA}, float? scale"
)
attend = register(
    "neighborhood_attention",
    Pass(f"({_INPUTS}) -> (Tensor, Tensor)", _forward, _empty_results),
    Pass(
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool bias_gradient, {_INPUTS})"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
        _backward,
        _empty_gradients,
    ),
    tensor_inputs=11,
)
