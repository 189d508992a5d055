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


def prefers_native_order(device: torch.device) -> bool:
    """Whether experts with quantised activations are packed for Blackwell's FP4 instructions there."""
    # A traced tensor may claim a GPU that the machine lacks.
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    return on_gpu and bool(library().moe_prefers_native_order(device.index))
