"""The types and dtypes of the attention operators' operands."""

from numbers import Real

import torch
from torch import Tensor

Descale = tuple[Tensor | float | None, Tensor | float | None, Tensor | float | None]  # of q, k and v

DESCALE_SCHEMA = "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale"


def require_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    device_type = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """float64 and FP8 are nobody's default, so they stay."""
    return x.to(dtype) if x.is_floating_point() and x.dtype.itemsize in (2, 4) else x


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def attention_operands(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the four in the dtypes that the library takes."""
    for name, x in ("q", q), ("k", k), ("v", v), ("sink", q if sink is None else sink):
        require_tensor(name, x)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (autocast(x, dtype) for x in (q, k, v))
    if sink is not None and sink.is_floating_point():
        sink = sink.to(wide_dtype(q))
    return q, k, v, sink


def descale_tensors(descale: Descale | None, q: Tensor) -> tuple[Tensor | None, ...]:
    if descale is None:
        return None, None, None
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        raise TypeError("descale must be None, or a tuple of three: the factors of q, k and v")
    return tuple(_descale_tensor(name, factor, q) for name, factor in zip("qkv", descale, strict=True))


def _descale_tensor(name: str, factor: object, q: Tensor) -> Tensor | None:
    if factor is None or isinstance(factor, Tensor):
        return factor
    if not isinstance(factor, (float, int, Real)):
        raise TypeError(
            f"{name}'s descale is a {type(factor).__name__}, but must be None, a float or a tensor"
        )
    return q.new_full((), float(factor), dtype=torch.float32)
