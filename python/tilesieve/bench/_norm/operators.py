"""Each operator as Tilesieve computes it, and as PyTorch does."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

import tilesieve

Operands = Mapping[str, Tensor]
Function = Callable[[Operands], Tensor | tuple[Tensor, ...]]

EPS = 1e-6
CLAMP = 1e6  # Motif-3's


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def _polynomial(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    cube, square, linear = weight.split(1, -1)
    out: Tensor = cube * _normalised(x**3) + square * _normalised(x**2) + linear * _normalised(x) + bias
    return out


def _rms(t: Operands) -> Tensor:
    return (_normalised(_wide(t["x"])) * t["weight"]).to(t["x"].dtype)


def _add_rms(t: Operands) -> tuple[Tensor, Tensor]:
    h = t["x"] + t["residual"]
    return _rms({"x": h, "weight": t["weight"]}), h


def _builtin_rms(t: Operands) -> Tensor:
    weight = t["weight"]
    return rms_norm(t["x"], weight.shape, weight, EPS)


def _builtin_add_rms(t: Operands) -> tuple[Tensor, Tensor]:
    h = t["x"] + t["residual"]
    return _builtin_rms({"x": h, "weight": t["weight"]}), h


def _poly(t: Operands) -> Tensor:
    """Every form of PolyNorm, told apart by the operands that are there."""
    x, weight, bias = _wide(t["x"]), _wide(t["weight"]), _wide(t["bias"])
    if "experts" in t:
        weight, bias = weight.index_select(0, t["experts"]), bias.index_select(0, t["experts"])
    if "scores" in t:
        mul = _wide(t["mul"]).clamp(-CLAMP, CLAMP)
        out = _polynomial(x.clamp(-CLAMP, CLAMP), weight, bias) * mul * t["scores"][:, None]
        return out.clamp(-CLAMP, CLAMP).to(t["x"].dtype)
    out = _polynomial(x, weight, bias)
    return (out * t["mul"] if "mul" in t else out).to(t["x"].dtype)


def _our_rms(t: Operands) -> Tensor:
    return tilesieve.rms_norm(t["x"], t["weight"], EPS)


def _our_add_rms(t: Operands) -> tuple[Tensor, Tensor]:
    return tilesieve.add_rms_norm(t["x"], t["residual"], t["weight"], EPS)


def _our_poly(t: Operands) -> Tensor:
    return tilesieve.poly_norm(t["x"], t["weight"], t["bias"], EPS)


def _our_gated(t: Operands) -> Tensor:
    return tilesieve.gated_poly_norm(t["x"], t["mul"], t["weight"], t["bias"], EPS)


def _our_grouped(t: Operands) -> Tensor:
    return tilesieve.grouped_poly_norm(t["x"], t["mul"], t["weight"], t["bias"], EPS, offsets=t["offsets"])


def _our_scored(t: Operands) -> Tensor:
    return tilesieve.grouped_poly_norm(
        t["x"], t["mul"], t["weight"], t["bias"], EPS, offsets=t["offsets"], scores=t["scores"], clamp=CLAMP
    )


class Operator(NamedTuple):
    ours: Function
    formula: Function  # in float32, or in float64 if the operands are
    builtin: Function | None  # on PyTorch's fused kernel, where it has one
    operands: tuple[str, ...]  # those with gradients
    results: tuple[str, ...]
    moved: tuple[int, int]  # tensors like x that the forward and the backward pass must read or write

    @property
    def pytorch(self) -> Function:
        return self.builtin or self.formula


_GATED = ("x", "mul", "weight", "bias")
OPERATORS = {
    "rms": Operator(_our_rms, _rms, _builtin_rms, ("x", "weight"), ("out",), (2, 3)),
    "add-rms": Operator(
        _our_add_rms, _add_rms, _builtin_add_rms, ("x", "residual", "weight"), ("out", "sum"), (4, 4)
    ),
    "poly": Operator(_our_poly, _poly, None, ("x", "weight", "bias"), ("out",), (2, 3)),
    "gated": Operator(_our_gated, _poly, None, _GATED, ("out",), (3, 5)),
    "grouped": Operator(_our_grouped, _poly, None, _GATED, ("out",), (3, 5)),
    "scored": Operator(_our_scored, _poly, None, (*_GATED, "scores"), ("out",), (3, 5)),
}
