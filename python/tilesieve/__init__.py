"""Kernels for the parts of a transformer where most of the work can be skipped."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tilesieve._native import version as _version

if TYPE_CHECKING:
    from tilesieve import compat, masks, nn
    from tilesieve.torch import (
        add_rms_norm,
        attention,
        decode_attention,
        gated_poly_norm,
        grouped_poly_norm,
        joint_attention,
        merge_attentions,
        neighborhood_attention,
        neighborhood_scores,
        neighborhood_sum,
        poly_norm,
        rms_norm,
    )

__all__ = [
    "__version__",
    "add_rms_norm",
    "attention",
    "compat",
    "decode_attention",
    "gated_poly_norm",
    "grouped_poly_norm",
    "joint_attention",
    "masks",
    "merge_attentions",
    "neighborhood_attention",
    "neighborhood_scores",
    "neighborhood_sum",
    "nn",
    "poly_norm",
    "rms_norm",
]
__version__ = _version()

# Everything loads on first use, so that importing the package needs no framework.
_SUBMODULES = ("compat", "masks", "nn")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("masks", "nn"):
            _import_module("tilesieve.torch")  # first, or racing threads take its modules' locks in any order
        if name in _SUBMODULES:
            return _import_module(f"tilesieve.{name}")
        if name in __all__:
            globals()[name] = getattr(_import_module("tilesieve.torch"), name)
            return globals()[name]
        raise AttributeError(f"module 'tilesieve' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
