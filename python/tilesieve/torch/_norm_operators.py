"""The norms as PyTorch operators. They allocate, and the C++ library checks the arguments."""

from typing import Any

import torch
from torch import Tensor, empty_like

from tilesieve.torch._library import library_for
from tilesieve.torch._operator import Derivative, Operator, Pass

_Gradients = tuple[Tensor | None, ...]

_MOST_AXES = 5  # the library follows four unrelated strides from row to row


def _readable(x: Tensor) -> Tensor:
    """`x`, or a copy if the library cannot follow its strides."""
    if x.is_contiguous():
        return x
    if x.stride(-1) != 1 and x.shape[-1] != 1:
        return x.contiguous()
    if x.ndim > _MOST_AXES:
        return x.flatten(0, -_MOST_AXES).view(x.shape)
    return x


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


def _rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = _new_like(x)
    library_for(x).rms_norm_forward(_readable(x), None if weight is None else weight.contiguous(), eps, out)
    return out


def _add_rms(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    out, total = _new_like(x), _new_like(x)
    weight = None if weight is None else weight.contiguous()
    library_for(x).add_rms_norm_forward(_readable(x), _readable(residual), weight, eps, out, total)
    return out, total


def _rms_gradients(
    x: Tensor, weight: Tensor | None, eps: float, d_out: Tensor, d_sum: Tensor | None, weight_gradient: bool
) -> _Gradients:
    native, d_x = library_for(x), _new_like(x)
    d_weight = workspace = None
    if weight is not None:
        weight = weight.contiguous()
        if weight_gradient:
            d_weight = _new_like(weight)
            workspace = x.new_empty(native.rms_norm_backward_workspace(x), dtype=torch.uint8)
    d_sum = None if d_sum is None else _readable(d_sum)
    native.rms_norm_backward(_readable(x), weight, eps, _readable(d_out), d_sum, d_x, d_weight, workspace)
    return d_x, d_weight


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


def _readable_poly(
    x: Tensor,
    mul: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scores: Tensor | None,
    offsets: Tensor | None,
    ids: Tensor | None,
    expert_map: Tensor | None,
    first_expert: int,
    eps: float,
    clamp: float | None,
) -> tuple[Any, ...]:
    return (
        _readable(x),
        None if mul is None else _readable(mul),
        weight.contiguous(),
        bias.contiguous(),
        None if scores is None else scores.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if ids is None else ids.contiguous(),
        None if expert_map is None else expert_map.contiguous(),
        first_expert,
        eps,
        clamp,
    )


def _poly(*inputs: Any) -> Tensor:
    out = _new_like(inputs[0])
    library_for(out).poly_norm_forward(*_readable_poly(*inputs), True, out)
    return out


def _poly_gradients(
    d_out: Tensor, parameter_gradients: bool, score_gradient: bool, *inputs: Any
) -> _Gradients:
    x, mul, weight, bias, scores = inputs[:5]
    native = library_for(x)
    d_weight = d_bias = workspace = None
    if parameter_gradients:
        d_weight, d_bias = _new_like(weight), _new_like(bias)
        workspace = x.new_empty(native.poly_norm_backward_workspace(x), dtype=torch.uint8)
    d_mul = None if mul is None else _new_like(mul)
    gradients = _new_like(x), d_mul, d_weight, d_bias, _new_like(scores) if score_gradient else None
    native.poly_norm_backward(*_readable_poly(*inputs), _readable(d_out), *gradients, workspace)
    return gradients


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


RMS = Operator(
    "rms_norm",
    Pass("(Tensor x, Tensor? weight, float eps) -> Tensor", _rms, _fake_like),
    Derivative(_save_rms, _differentiate_rms),
)
ADD_RMS = Operator(
    "add_rms_norm",
    Pass(
        "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
        _add_rms,
        lambda *inputs: (_fake_like(*inputs), _fake_like(*inputs)),
    ),
    Derivative(_save_add_rms, _differentiate_add_rms),
)
_RMS_BACKWARD = Operator(
    "rms_norm_backward",
    Pass(
        "(Tensor x, Tensor? weight, float eps, Tensor d_out, Tensor? d_sum, bool weight_gradient)"
        " -> (Tensor, Tensor?)",
        _rms_gradients,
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
    Pass(f"({_POLY_INPUTS}) -> Tensor", _poly, _fake_like),
    Derivative(_save_poly, _differentiate_poly),
)
_POLY_BACKWARD = Operator(
    "poly_norm_backward",
    Pass(
        f"(Tensor d_out, bool parameter_gradients, bool score_gradient, {_POLY_INPUTS})"
        " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
        _poly_gradients,
        _fake_poly_gradients,
    ),
)
