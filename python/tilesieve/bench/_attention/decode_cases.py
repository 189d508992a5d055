"""The caches that decoding is timed over."""

import math
import random
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Step(NamedTuple):
    """One query for each sequence, and the cache that it meets."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    page_table: Tensor | None


@dataclass(frozen=True)
class DecodeCase:
    """One row of the benchmark."""

    name: str
    lengths: tuple[int, ...]
    page_size: int = 0  # none: each sequence has room for the longest
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    peers: tuple[str, ...] = ()

    def steps(self, count: int) -> list[Step]:
        """Draw normal data, and shuffle the pages, anew for each."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))
        return [self._step(generator) for _ in range(count)]

    def _step(self, generator: torch.Generator) -> Step:
        def draw(*shape: int) -> Tensor:
            return torch.randn(*shape, dtype=self.dtype, device=self.device, generator=generator)

        slots, page_table = (len(self.lengths), max(self.lengths)), None
        if self.page_size:
            pages = [math.ceil(length / self.page_size) for length in self.lengths]
            order = torch.randperm(sum(pages), device=self.device, generator=generator).int()
            slots = sum(pages), self.page_size
            page_table = pad_sequence(list(order.split_with_sizes(pages)), batch_first=True)
        k, v = (draw(*slots, self.kv_heads, self.head_size) for _ in "kv")
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=self.device)
        return Step(draw(len(self.lengths), 1, self.heads, self.head_size), k, v, lengths, page_table)

    def shape(self) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        fields = ("page_size", "heads", "kv_heads", "head_size", "device")
        return {
            "batch": len(self.lengths),
            "tokens": max(self.lengths),
            **{name: getattr(self, name) for name in fields},
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def bytes_in_use(self) -> int:
        """Count K and V up to each sequence's length, and nothing else."""
        return 2 * sum(self.lengths) * self.kv_heads * self.head_size * self.dtype.itemsize


def decode_cases() -> dict[str, DecodeCase]:
    """Return every case by name, in the order in which they run."""
    uneven = [round(2 ** (5 + 11 * index / 31)) for index in range(32)]
    random.Random(0).shuffle(uneven)
    cases = [
        DecodeCase("decode-32x8k", (8192,) * 32),
        DecodeCase("decode-1x128k", (131072,)),
        DecodeCase("decode-paged", tuple(uneven), page_size=16),
    ]
    return {case.name: case for case in cases}
