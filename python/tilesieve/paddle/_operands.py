"""Brings Paddle tensors into the form that the library takes."""

from typing import Any

import paddle
from paddle import Tensor

from tilesieve.paddle._dialect import PADDLE

Descale = tuple[Any, Any, Any]  # of q, k and v: each a tensor, a float or None


def require_tensors(required: dict[str, Tensor], **optional: Tensor | None) -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError("tilesieve.paddle runs only in Paddle's dynamic graph mode")
    for name, x in {**required, **{name: x for name, x in optional.items() if x is not None}}.items():
        PADDLE.require_tensor(name, x)
        if not x.is_dense():
            raise NotImplementedError(f"{name} is sparse or distributed, but must be a dense local tensor")


def autocast(*tensors: Tensor | None) -> tuple[Any, ...]:
    """float64 and FP8 are nobody's default, so they stay."""
    if not paddle.is_autocast_enabled():
        return tensors
    dtype, narrowed = paddle.get_autocast_dtype(), (paddle.float32, paddle.float16, paddle.bfloat16)
    return tuple(x.astype(dtype) if x is not None and x.dtype in narrowed else x for x in tensors)


def widened(x: Tensor, operand: Tensor | None) -> Tensor | None:
    return None if operand is None else PADDLE.widened(x, operand)


def attention_operands(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None) -> tuple[Any, ...]:
    require_tensors({"q": q, "k": k, "v": v}, sink=sink)
    q, k, v = autocast(q, k, v)
    return q, k, v, widened(q, sink)


def ascending(x: Any) -> Any:
    """A reversed slice is a view with negative strides, which the library does not follow."""
    return x.contiguous() if isinstance(x, Tensor) and min(x.strides, default=0) < 0 else x


def new_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def scratch(nbytes: int, like: Tensor) -> Tensor:
    """Never empty, so that it has memory to tell its device by."""
    return like.new_empty([max(nbytes, 1)], dtype=paddle.uint8)
