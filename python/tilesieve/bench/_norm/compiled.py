"""PyTorch's formulas under `torch.compile`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from tilesieve.bench._compiler import compile_static
from tilesieve.bench._norm.operators import Function, Operands


def _traced(function: Function, operands: Operands) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile fell back to eager")
    return function(operands)


def compiled(function: Function, backend: Any = "inductor") -> Function:
    """The first call compiles both passes."""
    from torch._functorch import config

    traced = compile_static(_traced, backend)

    def call(operands: Operands) -> Any:
        # Otherwise nothing reaches the disk cache until the backward pass has run.
        with config.patch(force_non_lazy_backward_lowering=True):
            return traced(function, operands)

    return call


class _NotToBeRunError(Exception):
    pass


def _refuse(*_: object) -> NoReturn:
    raise _NotToBeRunError


def _compile_only(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., NoReturn]:
    from torch._inductor.compile_fx import compile_fx

    compile_fx(graph, examples)
    return _refuse


def fill_cache(function: Function, operands: Operands) -> None:
    """Compile without running: a first run tunes every kernel, and workers would queue for the GPU."""
    with suppress(_NotToBeRunError):
        compiled(function, _compile_only)(operands)
