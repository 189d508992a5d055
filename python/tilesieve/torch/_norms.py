"""RMSNorm and PolyNorm over the last axis, with their fused and grouped forms.

Each function brings its operands to dtypes that the library takes, and calls an operator.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilesieve.torch._dialect import TORCH
from tilesieve.torch._norm_operators import ADD_RMS, POLY, RMS
from tilesieve.torch._operands import require_tensor

T = TypeVar("T")

_widened = TORCH.widened


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return weight * x / sqrt(mean(x^2) + eps) over the last axis, in x's dtype.

    Args:
        x: [..., width], with any strides.
        weight: [width], of any floating type.
    """
    call = RMS.shortcut(x, weight)
    if call is None or x is None:
        if _are_distributed({"x": x}, weight=weight):
            return _on_shards(rms_norm, {"x": x}, {"weight": weight}, eps)
        call = RMS.dispatch
    if weight is not None and weight.dtype is not x.dtype:
        weight = _widened(x, weight)
    out: Tensor = call(x, weight, eps)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(h, weight, eps), h) for h = x + residual, in one pass. `residual` has x's shape."""
    call = ADD_RMS.shortcut(x, residual, weight)
    if call is None or x is None or residual is None:
        rows = {"x": x, "residual": residual}
        if _are_distributed(rows, weight=weight):
            return _on_shards(add_rms_norm, rows, {"weight": weight}, eps)
        call = ADD_RMS.dispatch
    if residual.dtype is not x.dtype:
        x, residual = _promoted(x, residual)
    if weight is not None and weight.dtype is not x.dtype:
        weight = _widened(x, weight)
    results: tuple[Tensor, Tensor] = call(x, residual, weight, eps)
    return results


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """Return weight[0] n(x^3) + weight[1] n(x^2) + weight[2] n(x) + bias, where n is `rms_norm`.

    Args:
        x: [..., width], with any strides.
        weight: [3], of any floating type, like `bias`.
        bias: One element.
    """
    call = POLY.shortcut(x, weight, bias)
    if call is None or x is None or weight is None or bias is None:
        rows, parameters = {"x": x}, {"weight": weight, "bias": bias}
        if _are_distributed({**rows, **parameters}):
            return _on_shards(poly_norm, rows, parameters, eps)
        call = POLY.dispatch
    weight, bias = _both_beside(x, weight, bias)
    out: Tensor = call(x, None, weight, bias, None, None, None, None, 0, eps, None)
    return out


def gated_poly_norm(x: Tensor, mul: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """Return poly_norm(x, weight, bias, eps) * mul, rounded once. `mul` has x's shape."""
    call = POLY.shortcut(x, mul, weight, bias)
    if call is None or x is None or mul is None or weight is None or bias is None:
        rows, parameters = {"x": x, "mul": mul}, {"weight": weight, "bias": bias}
        if _are_distributed({**rows, **parameters}):
            return _on_shards(gated_poly_norm, rows, parameters, eps)
        call = POLY.dispatch
    if mul.dtype is not x.dtype:
        x, mul = _promoted(x, mul)
    weight, bias = _both_beside(x, weight, bias)
    out: Tensor = call(x, mul, weight, bias, None, None, None, None, 0, eps, None)
    return out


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
    """Return `gated_poly_norm` with each row's own expert, which either `offsets` or `ids` gives.

    A row with no expert is never read, has no share in any gradient, and gives zeros.

    Args:
        x: [..., width], with any strides, like `mul`.
        weight: [experts, 3].
        bias: [experts] or [experts, 1].
        offsets: int32 or int64 [groups]: where each group of consecutive rows ends.
        first_expert: Group g has the expert first_expert + g.
        ids: int32 or int64, one for each row; negative for no expert. This form has no gradient.
        expert_map: The expert that each id stands for; negative for none.
        scores: One factor for each row, of any floating type. It is differentiable.
        clamp: Limits `x`, `mul` and the result to [-clamp, clamp].
    """
    call = POLY.shortcut(x, mul, weight, bias, scores, offsets, ids, expert_map)
    if call is None or x is None or mul is None or weight is None or bias is None:
        required = {"x": x, "mul": mul, "weight": weight, "bias": bias}
        if _are_distributed(required, scores=scores, offsets=offsets, ids=ids, expert_map=expert_map):
            raise NotImplementedError(
                "grouped_poly_norm takes no DTensor, since offsets and ids describe one rank's rows; "
                "pass the local tensors"
            )
        call = POLY.dispatch
    if offsets is None and ids is None:  # the library would take it for the dense form
        raise ValueError("exactly one of offsets and ids must be given")
    if mul.dtype is not x.dtype:
        x, mul = _promoted(x, mul)
    weight, bias = _both_beside(x, weight, bias)
    if scores is not None:
        scores = _widened(x, scores)
    out: Tensor = call(x, mul, weight, bias, scores, offsets, ids, expert_map, first_expert, eps, clamp)
    return out


def _both_beside(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if weight.dtype is bias.dtype is x.dtype:
        return weight, bias
    return _widened(x, weight), _widened(x, bias)


def _promoted(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


def _are_distributed(required: dict[str, Tensor], **optional: Tensor | None) -> bool:
    """Refuses what is no tensor, and tells whether any is a DTensor."""
    tensors = {**required, **{name: x for name, x in optional.items() if x is not None}}
    for name, x in tensors.items():
        require_tensor(name, x)
    # That module is slow to import, and until someone has done so no DTensor can exist.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in tensors.values())


def _on_shards(norm: Callable[..., T], rows: dict[str, Any], parameters: dict[str, Any], eps: float) -> T:
    from tilesieve.torch._norm_shards import on_shards

    results: T = on_shards(norm, rows, parameters, eps)
    return results
