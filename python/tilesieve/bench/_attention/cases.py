"""The shapes and masks that are timed, and the peers that each is timed beside."""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve.bench._attention.patterns import PATTERN_NAMES, Pattern, make_pattern


class Inputs(NamedTuple):
    """Each is [batch, tokens, heads, size]; q, k and v require gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    name: str
    group: str  # the cases of a group are summarised together
    mask: str
    tokens: int
    batch: int = 1
    heads: int = 32
    kv_heads: int = 32
    head_size: int = 128
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    peers: tuple[str, ...] = ()
    yardstick: "Case | None" = None  # whose throughput this one's is set against, at the same clocks

    def pattern(self) -> Pattern:
        """Build the mask on the case's device."""
        return make_pattern(self.mask, self.tokens, self.device)

    def inputs(self) -> Inputs:
        """Draw normal data, seeded by name so that no case can pass on another's stale output."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))

        def draw(heads: int) -> Tensor:
            shape = (self.batch, self.tokens, heads, self.head_size)
            return torch.randn(shape, dtype=self.dtype, device=self.device, generator=generator)

        q, k, v = (draw(n).requires_grad_() for n in (self.heads, self.kv_heads, self.kv_heads))
        return Inputs(q, k, v, draw(self.heads))

    def shape(self) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        fields = ("mask", "batch", "tokens", "heads", "kv_heads", "head_size", "device")
        dtype = str(self.dtype).removeprefix("torch.")
        return {**{name: getattr(self, name) for name in fields}, "dtype": dtype}

    def flops(self, pattern: Pattern) -> dict[str, int]:
        """Count visible pairs only: two matrix products forward and five backward."""
        product = 2 * self.head_size * self.batch * self.heads * pattern.visible_pairs()
        return {"forward": 2 * product, "backward": 5 * product}


def _at_both_lengths(mask: str) -> list[Case]:
    group = "sparse"
    peers: tuple[str, ...] = ("flex",)
    if mask in ("full", "causal"):
        group, peers = "dense", ("cudnn", "flex")
    elif mask in ("causal_document", "short_documents", "document"):
        peers = ("varlen", "flex")
    return [
        Case(f"{mask}-8k", group, mask, 8192, batch=4, peers=peers),
        Case(f"{mask}-32k", group, mask, 32768, peers=peers),
    ]


def cases() -> dict[str, Case]:
    """Return every case by name, in the order in which they run."""
    families = [case for mask in PATTERN_NAMES for case in _at_both_lengths(mask)]
    small_heads = [
        replace(case, name=f"{case.name}-d64", group="d64", head_size=64, peers=("cudnn",))
        for case in families
        if case.group == "dense"
    ]
    plain_heads = next(case for case in families if case.name == "causal_document-32k")
    others = [
        Case("gqa-30001", "gqa", "causal_document", 30001, kv_heads=8, yardstick=plain_heads),
        Case("memory-512k", "memory", "short_documents", 2**19, heads=4, kv_heads=4),
        Case("memory-1m", "memory", "short_documents", 2**20, heads=4, kv_heads=4),
        Case(
            "cpu-4k",
            "cpu",
            "causal_document",
            4096,
            heads=16,
            kv_heads=16,
            head_size=64,
            dtype=torch.float32,
            device="cpu",
            peers=("sdpa",),
        ),
    ]
    return {case.name: case for case in (*families, *small_heads, *others)}
