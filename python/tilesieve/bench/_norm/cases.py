"""The shapes that are timed, and their data."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve.bench._norm import liger
from tilesieve.bench._norm.operators import OPERATORS, Operator

_EXPERTS = 384
_SHAPES = ((65536, 1280), (32768, 4096), (8192, 16384), (1048576, 128))


class Inputs(NamedTuple):
    operands: dict[str, Tensor]
    d_results: tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    kind: str  # a key of OPERATORS
    rows: int
    width: int
    group: str = "bandwidth"  # or "cluster", which has no floor; "call", for one row; or "cpu"
    experts: int = 0
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def name(self) -> str:
        return f"{'cpu-' * (self.group == 'cpu')}{self.kind}-{self.rows}x{self.width}"

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.kind]

    @property
    def peers(self) -> tuple[str, ...]:
        if self.group in ("call", "cpu"):
            return ("eager",)
        has_liger = self.kind in liger.FUNCTIONS and self.width <= liger.WIDEST and self.device == "cuda"
        return ("eager", "compiled", "liger") if has_liger else ("eager", "compiled")

    def bytes(self) -> dict[str, int]:
        """Count what no kernel could avoid moving, by pass."""
        forward, backward = (n * self.rows * self.width * self.dtype.itemsize for n in self.operator.moved)
        return {"forward": forward, "backward": backward}

    def shape(self) -> dict[str, int | str]:
        """Describe the problem for the result file."""
        return {
            "operator": self.kind,
            "rows": self.rows,
            "width": self.width,
            "experts": self.experts,
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device,
        }

    def _routing(self) -> dict[str, Tensor]:
        """Route on the CPU, so that every machine times the same groups."""
        generator = torch.Generator().manual_seed(self.experts)
        popularity = torch.randn(self.experts, generator=generator).exp()
        picks = torch.multinomial(popularity, self.rows, replacement=True, generator=generator)
        counts = picks.bincount(minlength=self.experts)
        routing = {"offsets": counts.cumsum(0).int(), "experts": torch.repeat_interleave(counts)}
        return {name: tensor.to(self.device) for name, tensor in routing.items()}

    def inputs(self, count: int = 1) -> list[Inputs]:
        """Return sets of inputs that share nothing but their routing."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))
        like_x, each = (self.rows, self.width), (self.experts,) if self.experts else ()
        routing = self._routing() if self.experts else {}
        is_poly = "bias" in self.operator.operands
        shapes = {"weight": (*each, 3) if is_poly else (self.width,), "bias": (*each, 1)}

        def normal(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=self.device, generator=generator)

        def operand(name: str) -> Tensor:
            if name == "scores":
                return torch.rand(self.rows, device=self.device, generator=generator)
            return normal(shapes.get(name, like_x))

        return [
            Inputs(
                {name: operand(name).requires_grad_() for name in self.operator.operands} | routing,
                tuple(normal(like_x) for _ in self.operator.results),
            )
            for _ in range(count)
        ]


def cases() -> dict[str, Case]:
    """Return every case by name."""
    dense = ("rms", "add-rms", "poly", "gated")
    every = [
        *(Case(kind, 1, 4096, "call") for kind in dense),
        Case("grouped", 1, 4096, "call", _EXPERTS),
        *(Case(kind, *shape) for kind in dense for shape in _SHAPES),
        *(Case(kind, 262144, 1280, experts=_EXPERTS) for kind in ("grouped", "scored")),
        Case("rms", 1024, 131072, "cluster"),
        *(Case(kind, 2048, 4096, "cpu", dtype=torch.float32, device="cpu") for kind in ("rms", "gated")),
    ]
    return {case.name: case for case in every}
