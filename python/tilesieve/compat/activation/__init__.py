"""The interface of Motif's activation package, on Tilesieve's kernels. Defines torch.ops._activation."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING

from tilesieve.compat.activation import _operators, layers  # noqa: F401
from tilesieve.compat.activation._functions import (
    fused_add_rms_norm,
    fused_mul_grouped_poly_norm,
    fused_mul_poly_norm,
    grouped_poly_norm_forward,
    poly_norm,
    rms_norm,
)
from tilesieve.compat.activation._namespace import ops

__all__ = [
    "fused_add_rms_norm",
    "fused_mul_grouped_poly_norm",
    "fused_mul_poly_norm",
    "grouped_poly_norm_forward",
    "layers",
    "ops",
    "parallel_style",
    "poly_norm",
    "rms_norm",
]

if TYPE_CHECKING:
    from tilesieve.compat.activation import parallel_style
else:

    def __getattr__(name: str) -> _ModuleType:
        if name == "parallel_style":  # on first use, since PyTorch's tensor parallelism is slow to import
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
