"""The norms as PyTorch operators. They allocate, and the C++ library checks the arguments."""

from typing import Any

import torch
from torch import Tensor, empty_like

from tilesieve._common.norms import NormPasses
from tilesieve.torch._library import library_for
from tilesieve.torch._operator import Derivative, Operator, Pass

_Gradients = tuple[Tensor | None, ...]


def _new_like(x: Tensor) -> Tensor:
    """A contiguous tensor. x.new_empty(x.shape) takes twice as long, and even naming the format shows."""
    return empty_like(x) if x.is_contiguous() else empty_like(x, memory_format=torch.contiguous_format)


def _fake_like(x: Tensor, *inputs: object) -> Tensor:
    for other in inputs:  # one tensor on the meta device is enough to end up here
        if isinstance(other, Tensor) and other.device != x.device:
            raise ValueError(f"x is on {x.device}, but another of the norm's tensors is on {other.device}")
    return x.new_empty(x.shape)


def _fake_gradients(*tensors: Tensor | None) -> _Gradients:
    return tuple(None if x is None else x.new_empty(x.shape) for x in tensors)


def _fake_rms_gradients(x: Tensor, weight: Tensor | None, *rest: Any) -> _Gradients:
    return _fake_gradients(x, weight if rest[-1] else None)


def _save_rms(ctx: Any, inputs: tuple[Any, ...], _out: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _differentiate_rms(ctx: Any, d_out: Tensor) -> _Gradients:
    x, weight = ctx.saved_tensors
    call = _RMS_BACKWARD.shortcut(x, weight, d_out) or _RMS_BACKWARD.dispatch
    return *call(x, weight, ctx.eps, d_out, None, ctx.needs_input_grad[1]), None


def _save_add_rms(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
    _, _, weight, ctx.eps = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(results[1], weight)


def _differentiate_add_rms(ctx: Any, d_out: Tensor | None, d_sum: Tensor | None) -> _Gradients:
    if d_out is None:
        return d_sum, d_sum, None, None
    total, weight = ctx.saved_tensors
    call = _RMS_BACKWARD.shortcut(total, weight, d_out, d_sum) or _RMS_BACKWARD.dispatch
    d_x, d_weight = call(total, weight, ctx.eps, d_out, d_sum, ctx.needs_input_grad[2])
    # As for `+`, one tensor serves both: autograd accumulates in place only into one that is not shared.
    return d_x, d_x, d_weight, None


def _fake_poly_gradients(
    _: Tensor, parameter_gradients: bool, score_gradient: bool, *inputs: Any
) -> _Gradients:
    x, mul, weight, bias, scores = inputs[:5]
    parameters = (weight, bias) if parameter_gradients else (None, None)
    return _fake_gradients(x, mul, *parameters, scores if score_gradient else None)


def _save_poly(ctx: Any, inputs: tuple[Any, ...], _out: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _differentiate_poly(ctx: Any, d_out: Tensor) -> _Gradients:
    tensors = ctx.saved_tensors
    weight_gradient, bias_gradient, score_gradient = ctx.needs_input_grad[2:5]
    call = _POLY_BACKWARD.shortcut(d_out, *tensors) or _POLY_BACKWARD.dispatch
    gradients = call(d_out, weight_gradient or bias_gradient, score_gradient, *tensors, *ctx.options)
    return *gradients, None, None, None, None, None, None


_PASSES = NormPasses(library_for, _new_like, torch.uint8)

RMS = Operator(
    "rms_norm",
    Pass("(Tensor x, Tensor? weight, float eps) -> Tensor", _PASSES.rms, _fake_like),
    Derivative(_save_rms, _differentiate_rms),
)
ADD_RMS = Operator(
    "add_rms_norm",
    Pass(
        "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
        _PASSES.add_rms,
        lambda *inputs: (_fake_like(*inputs), _fake_like(*inputs)),
    ),
    Derivative(_save_add_rms, _differentiate_add_rms),
)
_RMS_BACKWARD = Operator(
    "rms_norm_backward",
    Pass(
        "(Tensor x, Tensor? weight, float eps, Tensor d_out, Tensor? d_sum, bool weight_gradient)"
        " -> (Tensor, Tensor?)",
        _PASSES.rms_gradients,
        _fake_rms_gradients,
    ),
)

# The library's functions take these in the same order.
_POLY_INPUTS = (
    "Tensor x, Tensor? mul, Tensor weight, Tensor bias, Tensor? scores, Tensor? offsets, Tensor? ids, "
    "Tensor? expert_map, SymInt first_expert, float eps, float? clamp"
)
POLY = Operator(
    "poly_norm",
    Pass(f"({_POLY_INPUTS}) -> Tensor", _PASSES.poly, _fake_like),
    Derivative(_save_poly, _differentiate_poly),
)
_POLY_BACKWARD = Operator(
    "poly_norm_backward",
    Pass(
        f"(Tensor d_out, bool parameter_gradients, bool score_gradient, {_POLY_INPUTS})"
        " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
        _PASSES.poly_gradients,
        _fake_poly_gradients,
    ),
)
