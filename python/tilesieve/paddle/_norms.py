"""RMSNorm and PolyNorm over the last axis, with their fused and grouped forms."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from tilesieve._common.norms import NormPasses
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._operands import new_like, require_tensors, widened

_PASSES = NormPasses(PADDLE.library_for, new_like, paddle.uint8)
_UNGROUPED = None, None, None, None, 0  # scores, offsets, ids, expert_map and first_expert


@entry_point
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return weight * x / sqrt(mean(x^2) + eps) over the last axis, in x's dtype."""
    require_tensors({"x": x}, weight=weight)
    return _RMS(x, *_parameters_beside(x, weight), eps)[0]


@entry_point
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(h, weight, eps), h) for h = x + residual, in one pass."""
    require_tensors({"x": x, "residual": residual}, weight=weight)
    x, residual = _promoted(x, residual)
    return _ADD_RMS(x, residual, *_parameters_beside(x, weight), eps)


@entry_point
def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """Return weight[0] n(x^3) + weight[1] n(x^2) + weight[2] n(x) + bias, where n is `rms_norm`."""
    require_tensors({"x": x, "weight": weight, "bias": bias})
    return _POLY(x, None, *_parameters_beside(x, weight, bias), *_UNGROUPED, eps, None)[0]


@entry_point
def gated_poly_norm(x: Tensor, mul: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """Return poly_norm(x, weight, bias, eps) * mul, rounded once."""
    require_tensors({"x": x, "mul": mul, "weight": weight, "bias": bias})
    x, mul = _promoted(x, mul)
    return _POLY(x, mul, *_parameters_beside(x, weight, bias), *_UNGROUPED, eps, None)[0]


@entry_point
def grouped_poly_norm(
    x: Tensor,
    mul: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-6,
    *,
    offsets: Tensor | None = None,
    first_expert: int = 0,
    ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    scores: Tensor | None = None,
    clamp: float | None = None,
) -> Tensor:
    """Return `gated_poly_norm` with each row's own expert, as `tilesieve.grouped_poly_norm` does."""
    routing = {"offsets": offsets, "ids": ids, "expert_map": expert_map}
    require_tensors({"x": x, "mul": mul, "weight": weight, "bias": bias}, scores=scores, **routing)
    if offsets is None and ids is None:  # the library would take it for the dense form
        raise ValueError("exactly one of offsets and ids must be given")
    x, mul = _promoted(x, mul)
    learned = *_parameters_beside(x, weight, bias), widened(x, scores)
    return _POLY(x, mul, *learned, *routing.values(), first_expert, eps, clamp)[0]


def _parameters_beside(x: Tensor, *parameters: Tensor | None) -> Values:
    """All in x's dtype, or else all in that of the arithmetic."""
    if all(each is None or each.dtype == x.dtype for each in parameters):
        return parameters
    return tuple(widened(x, each) for each in parameters)


def _promoted(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    floats = {each.dtype for each in (x, other) if each.is_floating_point()}
    if x.dtype == other.dtype or not floats:
        return x, other
    dtype = (
        floats.pop() if len(floats) == 1 else paddle.float64 if paddle.float64 in floats else paddle.float32
    )
    return x.astype(dtype), other.astype(dtype)


def _rms_backward(wanted: list[bool], d_out: Tensor, *inputs: Any) -> Values:
    x, weight, eps = inputs
    return _PASSES.rms_gradients(x, weight, eps, d_out, None, wanted[1])


def _add_rms_backward(wanted: list[bool], d_out: Tensor | None, d_sum: Any, *saved: Any) -> Values:
    total, weight, eps = saved
    if d_out is None:
        return d_sum.clone(), d_sum.clone()
    d_x, d_weight = _PASSES.rms_gradients(total, weight, eps, d_out, d_sum, wanted[2])
    # Paddle accumulates in place, so two inputs cannot share a gradient.
    return d_x, d_x.clone() if wanted[0] and wanted[1] else d_x, d_weight


def _poly_backward(wanted: list[bool], d_out: Tensor, *inputs: Any) -> Values:
    return _PASSES.poly_gradients(d_out, wanted[2] or wanted[3], wanted[4], *inputs)


_RMS = Operator("rms_norm", lambda *inputs: (_PASSES.rms(*inputs),), _rms_backward)
_ADD_RMS = Operator(
    "add_rms_norm", _PASSES.add_rms, _add_rms_backward, lambda inputs, results: (results[1], *inputs[2:]), 2
)
_POLY = Operator("poly_norm", lambda *inputs: (_PASSES.poly(*inputs),), _poly_backward)
