"""The simulated groups."""

from dataclasses import dataclass

import torch

from tilesieve.bench._attention.patterns import PATTERN_NAMES

_K = 1024


@dataclass(frozen=True)
class Case:
    mask: str
    ranks: int
    tokens: int
    heads: int
    group: str = "scale"
    device: str = "cuda"
    peers: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.mask}-{self.ranks}x{self.tokens // _K}k{'-cpu' * (self.device == 'cpu')}"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" else torch.float32


def cases() -> dict[str, Case]:
    """Return every case by name, in running order. Longer ones take fewer heads, to end sooner."""
    every = [
        *(Case(mask, 8, 128 * _K, 16, "judged") for mask in PATTERN_NAMES),
        Case("causal", 16, 256 * _K, 4),
        Case("causal_document", 16, 256 * _K, 8),
        Case("causal_document", 32, 512 * _K, 4),
        Case("causal_document", 64, 1024 * _K, 4),
        Case("causal", 2, _K, 4, device="cpu"),
    ]
    return {case.name: case for case in every}
