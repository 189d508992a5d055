"""PyTorch as a `Framework`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilesieve.torch._library import library_for


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


@dataclass(frozen=True)
class TorchFramework:
    device: torch.device

    def library(self) -> Any:
        return library_for(self.empty([0], torch.uint8))

    @staticmethod
    def is_deterministic() -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def empty(self, shape: Sequence[int], dtype: torch.dtype | str) -> Tensor:
        return torch.empty(shape, dtype=_dtype(dtype), device=self.device)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype | str) -> Tensor:
        return torch.zeros(shape, dtype=_dtype(dtype), device=self.device)

    def integers(self, values: Sequence[int]) -> Tensor:
        on_host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True)

    @staticmethod
    def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
        return x.index_select(axis, indices)

    @staticmethod
    def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(pieces), axis)

    @staticmethod
    def swapped(x: Tensor, axis: int) -> Tensor:
        return x.transpose(0, axis)
