"""The dense weight format in plain PyTorch, on any device. The last axis is K throughout."""

from itertools import pairwise

import torch
from torch import Tensor

__all__ = [
    "E2M1_VALUES",
    "SF_BLOCK",
    "dequantize_weight",
    "is_paired_4of8",
    "pack_e2m1",
    "prune_paired_4of8",
    "quantize_weight",
    "round_to_e2m1",
    "unpack_e2m1",
]

SF_BLOCK = 32
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _split(x: Tensor, size: int) -> Tensor:
    if x.shape[-1] % size != 0:
        raise ValueError(f"the last axis has {x.shape[-1]} entries, but must have a multiple of {size}")
    return torch.unflatten(x, -1, (x.shape[-1] // size, size))


def _pairs(w: Tensor) -> Tensor:
    return _split(_split(w, 8), 2)


def _nearest_magnitudes(x: Tensor) -> Tensor:
    midpoints = torch.tensor([(low + high) / 2 for low, high in pairwise(E2M1_VALUES)], device=x.device)
    return torch.bucketize(x.abs().contiguous(), midpoints)


def prune_paired_4of8(w: Tensor) -> Tensor:
    """Of every four pairs, keeps the two whose magnitudes have the largest sums."""
    pairs = _pairs(w)
    lightest = pairs.float().abs().sum(-1).topk(2, largest=False).indices
    return pairs.scatter(-2, lightest[..., None].expand(*lightest.shape, 2), 0).flatten(-3)


def is_paired_4of8(w: Tensor) -> bool:
    return bool((_pairs(w != 0).any(-1).sum(-1) <= 2).all())


def round_to_e2m1(x: Tensor) -> Tensor:
    """Saturates at 6. Ties go toward zero, whereas the operators round them to even."""
    return x.new_tensor(E2M1_VALUES)[_nearest_magnitudes(x)].copysign(x)


def pack_e2m1(x: Tensor) -> Tensor:
    """Two codes a byte, the first in the low nibble. A zero is never negative."""
    magnitudes = _nearest_magnitudes(x).to(torch.uint8)
    first, second = _split(torch.where((x < 0) & (magnitudes > 0), magnitudes + 8, magnitudes), 2).unbind(-1)
    return first | second << 4


def unpack_e2m1(packed: Tensor) -> Tensor:
    values = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return torch.cat([values, -values])[codes.int()]


def dequantize_weight(packed: Tensor, scales: Tensor) -> Tensor:
    blocks = _split(unpack_e2m1(packed), SF_BLOCK)
    return (blocks * scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(-2)


def quantize_weight(w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the packed codes, the scales' bytes and what they stand for. There is no global scale."""
    blocks = _split(w.float(), SF_BLOCK)
    scales = (blocks.abs().amax(-1) / E2M1_VALUES[-1]).clamp(1e-12, 448).to(torch.float8_e4m3fn)
    divisors = scales.float()[..., None]
    packed = pack_e2m1(torch.where(divisors > 0, blocks / divisors, 0).flatten(-2))
    return packed, scales.view(torch.uint8), dequantize_weight(packed, scales)
