"""A model's weights, quick to make at any size and in every contender's format."""

from collections.abc import Callable, Hashable
from copy import deepcopy
from typing import Any, TypeVar

import torch

from tilesieve._checkpoints.format import Projection, compress_matrix, dequantize
from tilesieve.bench._moe.cases import Model

T = TypeVar("T")


class Matrices:
    """One normal matrix, pruned and quantised. Each expert has its rows in an order of its own."""

    def __init__(self, experts: int, rows: int, columns: int, generator: torch.Generator) -> None:
        normal = torch.randn(rows, columns, device=generator.device, generator=generator)
        self._sparse = compress_matrix(normal.mul_(columns**-0.5))
        self.dense = dequantize(self._sparse)
        self.orders = torch.rand(experts, rows, device=generator.device, generator=generator).argsort()

    def projections(self, expert: int, parts: int) -> list[Projection]:
        """Return an expert's matrix as a checkpoint would hold it, cut into equal sets of rows."""
        planes = (plane.view(torch.uint8)[self.orders[expert]].chunk(parts) for plane in self._sparse[:3])
        return [
            Projection(values, mask, scales.view(torch.float8_e4m3fn), self._sparse.global_scale, None)
            for values, mask, scales in zip(*planes, strict=True)
        ]


class Weights:
    def __init__(self, model: Model) -> None:
        generator = torch.Generator(model.device).manual_seed(0)
        self.model = model
        self.gate_up = Matrices(model.experts, 2 * model.inner, model.hidden, generator)  # gates first
        self.down = Matrices(model.experts, model.hidden, model.inner, generator)
        self._copies: dict[Hashable, list[Any]] = {}

    def copies(self, count: int, convert: Callable[..., T], *options: Hashable) -> list[T]:
        """Return that many copies of `convert(self, *options)`, and keep them for the next case."""
        if (convert, options) not in self._copies:
            self._copies[convert, options] = [convert(self, *options)]
        made = self._copies[convert, options]
        made += [deepcopy(made[0]) for _ in range(count - len(made))]
        return made[:count]
