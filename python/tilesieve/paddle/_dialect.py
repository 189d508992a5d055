"""Paddle, for the code that serves either framework."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from tilesieve._common.dialect import Dialect
from tilesieve._native import library

# Through this tvm-ffi reads a tensor and asks for its device's current stream. Its other way, __dlpack__,
# would leave our kernels on the default stream.
if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"tilesieve.paddle needs Paddle 3.3 or later, but this is {paddle.__version__}")


class _Paddle(Dialect):
    def library_for(self, x: Tensor) -> Any:
        return library()

    def device(self, name: Any = None) -> Any:
        if name is None or name in ("gpu", "cuda"):  # which Paddle would take for the first GPU
            current = paddle.device(paddle.get_device())
            if name is None or current.type != "cpu":
                return current
        return paddle.device(name)

    def host_tensor(self, values: Sequence[Any]) -> Tensor:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"they are of type {array.dtype}")
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def upload(self, values: Tensor, device: Any) -> Tensor:
        return values.contiguous().cuda(device.index, blocking=False)

    def is_compiling(self) -> bool:
        return False

    def is_deterministic(self) -> bool:
        flag = "FLAGS_cudnn_deterministic"  # only builds for GPUs have it
        return bool(paddle.is_compiled_with_cuda() and paddle.get_flags(flag)[flag])

    def without_autocast(self, x: Tensor = None) -> AbstractContextManager[object]:
        """At level O2, Paddle narrows the input of nearly every operator, even of `reshape`."""
        return paddle.amp.auto_cast(False) if paddle.is_autocast_enabled() else nullcontext()


PADDLE = _Paddle(paddle)
