"""What the measurement asks of each kind of model."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tilesieve.bench._timing import Call

Compile = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `Compile` that does nothing."""
    return function


class Contender(NamedTuple):
    """One arrangement of a model."""

    results: Callable[[], list[Tensor]]  # whose rows are checked; this changes no weight
    step: Call
    held: Callable[[], Iterable[Tensor]]  # between steps: weights, inputs, caches and the optimiser's state
    replay: Call | None = None  # of `step` as a CUDA graph, which is then timed in its place


class Workload(Protocol):
    """A model's weights and inputs, which all its arrangements share."""

    def reference(self) -> list[Tensor]:
        """Return the results that plain, eager PyTorch gives."""

    def contender(self, name: str, compile_layer: Compile) -> Contender: ...

    def flops(self) -> int:
        """Count the matrix products of a step, and of attention the visible pairs."""

    def bytes(self) -> int:
        """Count the weights and the cache that Tilesieve's step must read."""
