"""The sizes and the dtype of q, k and v."""

from argparse import Namespace
from dataclasses import dataclass

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}


@dataclass(frozen=True)
class Heads:
    batch: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, flags: Namespace) -> "Heads":
        kv_heads = flags.kv_heads or flags.heads
        if flags.heads % kv_heads:
            raise ValueError(f"--kv-heads is {kv_heads}, but must divide --heads, which is {flags.heads}")
        value_size = getattr(flags, "value_size", None) or flags.head_size
        return cls(flags.batch, flags.heads, kv_heads, flags.head_size, value_size, DTYPES[flags.dtype])

    @property
    def is_fp8(self) -> bool:
        return self.dtype.itemsize == 1

    def shapes(self, tokens: int) -> list[tuple[int, int, int, int]]:
        """Those of q, k, v and the output."""
        return [
            (self.batch, tokens, self.heads, self.head_size),
            (self.batch, tokens, self.kv_heads, self.head_size),
            (self.batch, tokens, self.kv_heads, self.value_size),
            (self.batch, tokens, self.heads, self.value_size),
        ]

    def __str__(self) -> str:
        sharing = f" on {self.kv_heads} KV heads" if self.kv_heads != self.heads else ""
        values = f", values of {self.value_size}" if self.value_size != self.head_size else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"batch {self.batch}, {self.heads} heads of {self.head_size}{sharing}{values}, {dtype}"
