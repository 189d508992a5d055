"""PyTorch modules."""

from tilesieve.nn._sparse_experts import SparseExperts
from tilesieve.torch._workspace import Workspace

__all__ = ["SparseExperts", "Workspace"]
