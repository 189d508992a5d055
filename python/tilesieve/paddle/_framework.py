"""Paddle as a `Framework`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from tilesieve._native import library
from tilesieve.paddle._dialect import PADDLE

_SELECTABLE = paddle.float32, paddle.float64, paddle.bfloat16, paddle.int32, paddle.int64


@dataclass(frozen=True)
class PaddleFramework:
    device: Any

    library = staticmethod(library)

    @staticmethod
    def is_deterministic() -> bool:
        return PADDLE.is_deterministic()

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        return paddle.empty(shape, dtype, device=self.device)

    def zeros(self, shape: Sequence[int], dtype: Any) -> Tensor:
        return paddle.zeros(shape, dtype, device=self.device)

    def integers(self, values: Sequence[int]) -> Tensor:
        on_host = paddle.to_tensor(np.asarray(values, np.int32), place=paddle.CPUPlace())
        return on_host if self.device.type == "cpu" else PADDLE.upload(on_host, self.device)

    @staticmethod
    def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
        if x.dtype in _SELECTABLE or (x.is_cuda and x.dtype == paddle.float16):
            return paddle.index_select(x, indices, axis)
        # Paddle has no kernel for the narrow types, all of whose values float32 holds.
        return paddle.index_select(x.astype(paddle.float32), indices, axis).astype(x.dtype)

    @staticmethod
    def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(pieces), axis)

    @staticmethod
    def swapped(x: Tensor, axis: int) -> Tensor:
        order = list(range(x.ndim))
        order[0], order[axis] = order[axis], order[0]
        return x.transpose(order)
