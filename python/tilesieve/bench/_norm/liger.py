"""The norms of the optional `liger-kernel` package, held from writing over the incoming gradient."""

from importlib import import_module
from typing import Any

from tilesieve.bench._norm.operators import EPS, Function, Operands

WIDEST = 65536


def _apply(name: str, *arguments: object) -> Any:
    return getattr(import_module("liger_kernel.ops"), f"Liger{name}Function").apply(*arguments)


def _rms(t: Operands) -> Any:
    return _apply("RMSNorm", t["x"], t["weight"], EPS, 0.0, "llama", False)


def _add_rms(t: Operands) -> Any:
    return _apply("FusedAddRMSNorm", t["x"], t["residual"], t["weight"], EPS, 0.0, "llama", False)


def _poly(t: Operands) -> Any:
    return _apply("PolyNorm", t["x"], t["weight"], t["bias"].squeeze(), EPS, False)


FUNCTIONS: dict[str, Function] = {"rms": _rms, "add-rms": _add_rms, "poly": _poly}
