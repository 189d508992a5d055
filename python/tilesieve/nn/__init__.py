"""PyTorch modules."""

from tilesieve.nn._neighborhood_attention import NeighborhoodAttention
from tilesieve.nn._norms import AddRMSNorm, GatedPolyNorm, GroupedPolyNorm, PolyNorm, RMSNorm
from tilesieve.nn._sparse_experts import SparseExperts
from tilesieve.torch._workspace import Workspace

__all__ = [
    "AddRMSNorm",
    "GatedPolyNorm",
    "GroupedPolyNorm",
    "NeighborhoodAttention",
    "PolyNorm",
    "RMSNorm",
    "SparseExperts",
    "Workspace",
]
