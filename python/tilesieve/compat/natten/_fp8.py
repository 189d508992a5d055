"""NATTEN's FP8: forward only, with no factors, and with a result of the inputs' dtype."""

import torch
from torch import Tensor

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)


def check(query: Tensor, **others: Tensor | None) -> None:
    """Tilesieve's own checks would see only what `for_kernel` makes of these."""
    given = {name: x for name, x in {"query": query, **others}.items() if isinstance(x, Tensor)}
    if not any(x.dtype in FORMATS for x in given.values()):
        return
    for name, x in given.items():
        if x.dtype != query.dtype:
            raise ValueError(f"{name} has dtype {x.dtype}, but must have that of query, {query.dtype}")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, but FP8 attention has no backward pass")


def for_kernel(x: Tensor) -> Tensor:
    """No kernel takes e5m2, but bfloat16 holds each of its values exactly."""
    return x.bfloat16() if isinstance(x, Tensor) and x.dtype == torch.float8_e5m2 else x


def as_result(out: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded weights may lift an average above the largest e4m3, which a cast would turn into NaN."""
    if dtype == torch.float8_e4m3fn:
        out = out.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return out if out.dtype == dtype else out.to(dtype)
