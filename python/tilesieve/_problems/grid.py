"""Neighborhood attention over a grid."""

import math
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilesieve._native import library
from tilesieve._problems.heads import Heads
from tilesieve.bench._attention.patterns import Pattern
from tilesieve.bench._neighborhood.axis import Axis


def _per_axis(flag: str, values: Sequence[int], axes: int) -> list[int]:
    if len(values) not in (1, axes):
        raise ValueError(f"{flag} has {len(values)} values, but must have one, or as many as --grid")
    return list(values) * (axes // len(values))


def spell_extents(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


@dataclass(frozen=True)
class GridProblem:
    heads: Heads
    axes: tuple[Axis, ...]
    extra_keys: int = 0

    @classmethod
    def of(cls, flags: Namespace) -> "GridProblem":
        grid, rank = flags.grid, len(flags.grid)
        if rank > 3:
            raise ValueError(f"--grid has {rank} values, but must have 1 to 3")
        dilation = _per_axis("--dilation", flags.dilation, rank)
        widest = [max(length // step, 1) for length, step in zip(grid, dilation, strict=True)]
        window = _per_axis("--window", flags.window or widest, rank)
        stride = _per_axis("--stride", flags.stride, rank)
        causal = _per_axis("--causal", [False] if flags.causal is None else flags.causal or [True], rank)
        axes = tuple(map(Axis, grid, window, stride, dilation, map(bool, causal)))
        problem = cls(Heads.of(flags), axes, flags.extra_keys)
        library().neighborhood_window_keys(problem.native_axes())  # refuses a window that does not fit
        return problem

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    def native_axes(self) -> list[int]:
        return [int(number) for axis in self.axes for number in axis]

    def windows(self) -> dict[str, Any]:
        """As keywords of `tilesieve.neighborhood_attention`."""
        return {name: [getattr(axis, name) for axis in self.axes] for name in Axis._fields[1:]}

    def pattern(self) -> Pattern:
        """The windows as the peers read them, stated without the library. It leaves the extra keys out."""
        axes = self.axes

        def visible(q: Tensor, k: Tensor) -> Tensor:
            seen = (q >= 0) & (k >= 0)
            for axis in axes[::-1]:
                seen = seen & axis.visible(q % axis.length, k % axis.length)
                q, k = q // axis.length, k // axis.length
            return seen

        return Pattern(self.tokens, visible, causal=False)

    def __str__(self) -> str:
        usual = {"window": None, "stride": 1, "dilation": 1, "causal": False}
        features = [
            f"{name} {spell_extents(map(int, values))}"
            for name, values in self.windows().items()
            if any(value != usual[name] for value in values)
        ]
        features += [f"{self.extra_keys} extra keys"] * (self.extra_keys > 0)
        return f"Neighborhood attention over {spell_extents(self.grid)}, {', '.join(features)}; {self.heads}"
