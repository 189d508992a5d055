"""One matrix as checkpoints store it. A prefix is the start of its tensors' names, such as "0.up_proj."."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
BLOCK = 32  # the columns that share a scale

VALUES = "weight_sparse_packed"
MASK = "weight_sparse_mask"
DENSE = "weight_packed"  # stands for both of the above in the dense storage form
SCALES = "weight_scale"
GLOBAL_SCALE = "weight_global_scale"
INPUT_SCALE = "input_global_scale"

_COLUMNS_PER_BYTE = {VALUES: 4, MASK: 16, DENSE: 2, SCALES: BLOCK}
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST_SCALE = 448.0
_SMALLEST_SCALE = 2.0**-9
# Within these, the product of two global scales and its reciprocal are both ordinary float32 numbers.
_GLOBAL_SCALE_RANGE = (2.0**-56, 2.0**56)
_ALL = slice(None)


class Projection(NamedTuple):
    """weight = code * scale / global_scale. A pair is a byte of two e2m1 codes; a run is four pairs."""

    values: Tensor  # uint8 [rows, columns / 4]: the two pairs of each run that survive
    mask: Tensor  # uint8 [rows, columns / 16]: a nibble for each run
    scales: Tensor  # float8_e4m3fn [rows, columns / 32]
    global_scale: Tensor  # float32 [1]
    input_scale: Tensor | None  # float32 []


def tensors_of(projection: Projection, prefix: str) -> dict[str, Tensor]:
    named = zip((VALUES, MASK, SCALES, GLOBAL_SCALE, INPUT_SCALE), projection, strict=True)
    return {prefix + suffix: tensor for suffix, tensor in named if tensor is not None}


def shape_of(tensors: Mapping[str, Tensor], prefix: str) -> tuple[int, int]:
    """The matrix's rows and columns, once its tensors' types and shapes agree. Reads no element."""
    suffixes = (DENSE, SCALES) if _is_dense(tensors, prefix) else (VALUES, MASK, SCALES)
    codes = _required(tensors, prefix + suffixes[0])
    rows, columns = codes.shape if codes.ndim == 2 else (0, 0)
    columns *= _COLUMNS_PER_BYTE[suffixes[0]]
    if rows * columns == 0 or columns % BLOCK:
        raise ValueError(
            f"{prefix}{suffixes[0]} has shape {list(codes.shape)}, but must be a matrix "
            f"whose rows hold a multiple of {BLOCK} weights, {_COLUMNS_PER_BYTE[suffixes[0]]} to a byte"
        )
    for suffix in suffixes:
        name, tensor = prefix + suffix, _required(tensors, prefix + suffix)
        dtype = torch.float8_e4m3fn if suffix == SCALES else torch.uint8
        shape = [rows, columns // _COLUMNS_PER_BYTE[suffix]]
        if tensor.dtype != dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must be {dtype}")
        if suffix == SCALES and tensor.shape == (rows, columns // 16):
            raise ValueError(
                f"{name} has a scale per 16 weights, like dense NVFP4, but must have one per {BLOCK}"
            )
        if list(tensor.shape) != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {shape}")
    return rows, columns


def projection_from(
    tensors: Mapping[str, Tensor], prefix: str, rows: slice = _ALL, columns: slice = _ALL
) -> Projection:
    """Reads and checks these rows and columns (whole blocks), from either storage form."""
    start, stop, _ = columns.indices(shape_of(tensors, prefix)[1])

    def part(suffix: str) -> Tensor:
        width = _COLUMNS_PER_BYTE[suffix]
        return tensors[prefix + suffix].view(torch.uint8)[rows, start // width : stop // width].contiguous()

    if _is_dense(tensors, prefix):
        values, mask = drop_zero_pairs(part(DENSE), prefix + DENSE)
    else:
        values, mask = part(VALUES), part(MASK)
        _check_mask(mask, prefix + MASK)
    scales = checked_scales(part(SCALES), prefix + SCALES)
    global_scale = _global_scale(tensors, prefix + GLOBAL_SCALE).reshape(1)
    input_scale = _global_scale(tensors, prefix + INPUT_SCALE) if prefix + INPUT_SCALE in tensors else None
    return Projection(values, mask, scales, global_scale, input_scale)


def dequantize(projection: Projection) -> Tensor:
    """The float32 matrix."""
    rows = len(projection.values)
    bits = torch.arange(8, dtype=torch.uint8, device=projection.mask.device)
    kept = (projection.mask[..., None] >> bits & 1).bool()
    pairs = torch.zeros_like(kept, dtype=torch.uint8).masked_scatter_(kept, projection.values)
    codes = projection.global_scale.new_tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
    pair_values = torch.cartesian_prod(codes, codes).flip(1)  # the low nibble comes first
    blocks = pair_values.index_select(0, pairs.flatten().int()).view(rows, -1, BLOCK)
    return blocks.mul_(projection.scales.float()[..., None]).div_(projection.global_scale).flatten(1)


def compress_matrix(weight: Tensor, name: str = "the matrix") -> Projection:
    """Keeps the two pairs of each run with the largest sum of magnitudes, and rounds them to nearest."""
    if weight.ndim != 2 or weight.numel() == 0 or weight.shape[1] % BLOCK:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but needs a multiple of {BLOCK} columns")
    weight = weight.float().contiguous()
    if not all(bound.isfinite() for bound in weight.aminmax()):
        raise ValueError(f"{name} holds NaN or infinity")
    blocks = _pruned_magnitudes(weight).view(len(weight), -1, BLOCK)

    # A division by a Python number would be a multiplication on a GPU, and give other bytes there.
    peaks, largest_code = blocks.amax(-1), blocks.new_tensor(_MAGNITUDES[-1])
    peak = peaks.max().reshape(1)
    global_scale = torch.where(peak > 0, largest_code * _LARGEST_SCALE / peak, 1).clamp(*_GLOBAL_SCALE_RANGE)
    scales = (peaks / largest_code * global_scale).clamp(_SMALLEST_SCALE, _LARGEST_SCALE)
    scales = scales.to(torch.float8_e4m3fn)

    codes = _nearest_codes(blocks.mul_(global_scale).div_(scales.float()[..., None])).flatten(1)
    codes |= ((weight < 0) & (codes != 0)).to(torch.uint8) << 3
    values, mask = drop_zero_pairs(codes[:, 0::2] | codes[:, 1::2] << 4, name)
    return Projection(values, mask, scales, global_scale, global_scale.new_ones(()))


def _pruned_magnitudes(weight: Tensor) -> Tensor:
    pairs = weight.abs().view(-1, 4, 2)
    # Such floats sort as their bits do. With its place in the last two bits, the earlier pair wins a tie.
    keys = (pairs[..., 0] + pairs[..., 1]).view(torch.int32) | 3
    keys -= torch.arange(4, dtype=torch.int32, device=weight.device)
    a, b, c, d = keys.unbind(-1)
    second = a.minimum(b).maximum(c.minimum(d)).maximum(a.maximum(b).minimum(c.maximum(d)))
    return pairs.mul_((keys >= second[:, None])[..., None])


def _nearest_codes(magnitudes: Tensor) -> Tensor:
    """e2m1 steps by a half up to 2, by one up to 4, and then by two. Ties go to the even code."""
    codes = magnitudes.mul(2).round_().clamp_(max=7)
    codes.clamp_(max=magnitudes.round().add_(2)).clamp_(max=magnitudes.mul(0.5).round_().add_(4))
    return codes.to(torch.uint8)


def drop_zero_pairs(pairs: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The values and mask. A run with fewer than two pairs that are not zero also keeps its first zeros."""
    runs = pairs.reshape(len(pairs), -1, 4)
    a, b, c, d = (runs & 0x77).clamp_(max=1).unbind(-1)  # -0 is zero
    if crowded := int(torch.count_nonzero(a + b + c + d > 2)):
        raise ValueError(
            f"{name} breaks the paired-4:8 pattern: {crowded} of its groups of 8 weights have more than two "
            "pairs that are not zero"
        )
    a = a | (b + c + d < 2)
    b = b | (a + c + d < 2)
    first = torch.where(a == 1, runs[..., 0], torch.where(b == 1, runs[..., 1], runs[..., 2]))
    second = torch.where(d == 1, runs[..., 3], torch.where(c == 1, runs[..., 2], runs[..., 1]))
    nibbles = a | b << 1 | c << 2 | d << 3
    return torch.stack([first, second], -1).flatten(1), nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def _is_dense(tensors: Mapping[str, Tensor], prefix: str) -> bool:
    return prefix + DENSE in tensors and prefix + VALUES not in tensors


def _required(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    return tensors[name]


def _check_mask(mask: Tensor, name: str) -> None:
    counts = mask - (mask >> 1 & 0x55)
    wrong = (counts & 0x33) + (counts >> 2 & 0x33) != 0x22
    if wrong.any():
        raise ValueError(
            f"{name} breaks the paired-4:8 pattern: it holds the byte {int(mask[wrong][0]):#04x}, "
            "but every nibble must have two bits set"
        )


def checked_scales(scale_bytes: Tensor, name: str) -> Tensor:
    if (largest := int(scale_bytes.max())) >= 0x7F:
        fault = "NaN" if (scale_bytes & 0x7F == 0x7F).any() else f"a negative scale (the byte {largest:#04x})"
        raise ValueError(f"{name} holds {fault}, but scales must be from 0 to {_LARGEST_SCALE:g}")
    return scale_bytes.view(torch.float8_e4m3fn)


def _global_scale(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    scale = _required(tensors, name)
    if scale.numel() != 1 or scale.dtype != torch.float32:
        raise ValueError(f"{name} is {scale.dtype} {list(scale.shape)}, but must be one torch.float32 number")
    low, high = _GLOBAL_SCALE_RANGE
    if not low <= scale.item() <= high:
        raise ValueError(f"{name} is {scale.item():g}, but must be from {low:.2g} to {high:.2g}")
    return scale.reshape(())
