"""The C++ library as PyTorch operators call it."""

from typing import Any

import torch

from tilesieve._native import library


def library_for(tensor: torch.Tensor) -> Any:
    """`library()`, set to use as many threads as PyTorch does if `tensor` is on the CPU."""
    native = library()
    if tensor.is_cpu:
        native.set_worker_count(torch.get_num_threads())
    return native
