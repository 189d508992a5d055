"""PyTorch, for the code that serves either framework."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilesieve._common.dialect import Dialect
from tilesieve.torch._library import library_for


class _Torch(Dialect):
    library_for = staticmethod(library_for)  # type: ignore[assignment]

    def device(self, name: Any = None) -> torch.device:
        if name is None:
            name = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.device(name)

    def host_tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device="cpu")

    def upload(self, values: Tensor, device: torch.device) -> Tensor:
        pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(values).to(device, non_blocking=True)

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def without_autocast(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, enabled=False)


TORCH = _Torch(torch)
