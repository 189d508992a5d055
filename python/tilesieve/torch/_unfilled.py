"""Allocates results that a kernel writes whole."""

import math

import torch
from torch import Tensor


def unfilled(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, without the pass in which deterministic mode fills it with NaN."""
    if not _would_be_filled(like):
        return like.new_empty(*shape, dtype=dtype)
    result = like.new_empty(0, dtype=dtype)
    storage = torch.UntypedStorage(math.prod(shape) * result.itemsize, device=like.device)
    return result.set_(storage).resize_(shape)


def _would_be_filled(like: Tensor) -> bool:
    return torch.are_deterministic_algorithms_enabled() and type(like) is Tensor  # a fake one has no memory
