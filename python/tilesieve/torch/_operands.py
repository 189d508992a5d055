"""The types and dtypes of the attention operators' operands."""

import torch
from torch import Tensor

from tilesieve.torch._dialect import TORCH

Descale = tuple[Tensor | float | None, Tensor | float | None, Tensor | float | None]  # of q, k and v

DESCALE_SCHEMA = "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale"

require_tensor = TORCH.require_tensor
output_dtype = TORCH.output_dtype
wide_dtype = TORCH.wide_dtype
descale_tensors = TORCH.descale_tensors


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    device_type = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """float64 and FP8 are nobody's default, so they stay."""
    return x.to(dtype) if x.is_floating_point() and x.dtype.itemsize in (2, 4) else x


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
