"""The interface of NATTEN 0.21, and the operators that it dropped after 0.17, on Tilesieve's kernels."""

from tilesieve.compat.natten import _configs, context, functional, modules, types, utils
from tilesieve.compat.natten._configs import *  # noqa: F403
from tilesieve.compat.natten.context import *  # noqa: F403
from tilesieve.compat.natten.functional import attention, merge_attentions, na1d, na2d, na3d
from tilesieve.compat.natten.modules import (
    NeighborhoodAttention1D,
    NeighborhoodAttention2D,
    NeighborhoodAttention3D,
)

__all__ = [
    "HAS_LIBNATTEN",
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "attention",
    "context",
    "functional",
    "merge_attentions",
    "modules",
    "na1d",
    "na2d",
    "na3d",
    "types",
    "utils",
]
__all__ += context.__all__
__all__ += _configs.__all__

__version__ = "0.21.6"
HAS_LIBNATTEN = True
