"""Random weights and tokens for the experts, drawn on the CPU so that every machine tests the same numbers.

Scales span so few powers of two that float32 sums a W4A4 product exactly, in any order. No rounding can then
tip a 4-bit code of the next product's input, so W4A4 can be held to W4A16's tolerance in every element.
"""

import zlib
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve._checkpoints.format import BLOCK, Projection, dequantize

_HALF_TO_TWO = range(0x30, 0x40)  # as e4m3 bytes
_WEIGHT_RMS = 2.3  # of code * scale, with the pruned ones


class Load(NamedTuple):
    """The host picks a tile from the mean tokens of an expert, plus two standard deviations."""

    name: str
    mean_tokens: int


NARROW = Load("narrow", 8)  # 14: every back end's narrowest tile
SMALL = Load("small", 20)  # 29: the warp-level kernels' middle tile
MIDDLE = Load("middle", 42)  # 55: the others' middle tile
WIDE = Load("wide", 1000)  # the widest also needs tiles enough for half of the SMs


def seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def random_bytes(generator: torch.Generator, values: range, *shape: int) -> Tensor:
    return torch.randint(values.start, values.stop, shape, dtype=torch.uint8, generator=generator)


def random_projection(generator: torch.Generator, rows: int, columns: int) -> Projection:
    """Every code and pattern, and a scale for each block. Results are near 1 for inputs near 1."""
    nibbles = [1 << first | 1 << second for first, second in combinations(range(4), 2)]
    masks = torch.tensor([low | high << 4 for low in nibbles for high in nibbles], dtype=torch.uint8)
    spread = 2 ** (torch.rand(1, generator=generator) - 0.5)
    return Projection(
        values=random_bytes(generator, range(256), rows, columns // 4),
        mask=masks[random_bytes(generator, range(len(masks)), rows, columns // 16).int()],
        scales=random_bytes(generator, _HALF_TO_TWO, rows, columns // BLOCK).view(torch.float8_e4m3fn),
        global_scale=spread * _WEIGHT_RMS * columns**0.5,
        # A power of two, since the reference quantiser knows no global scale.
        input_scale=2.0 ** torch.randint(5, (), generator=generator),
    )


def unscaled(projection: Projection) -> Tensor:
    """code * scale, which bfloat16 holds exactly."""
    return dequantize(projection._replace(global_scale=torch.ones(1))).bfloat16()


def random_tokens(generator: torch.Generator, tokens: int, columns: int) -> Tensor:
    """Each block has a peak of its own, from 1.5 to 4."""
    blocks = torch.randn(tokens, columns // BLOCK, BLOCK, generator=generator)
    peaks = 1.5 + 2.5 * torch.rand(tokens, columns // BLOCK, 1, generator=generator)
    return (blocks / blocks.abs().amax(-1, keepdim=True) * peaks).flatten(1).bfloat16()
