"""PyTorch's formulas under `torch.compile`."""

from functools import partial
from typing import Any

import torch

from tilesieve.bench._compiler import compile_both_passes, compile_only, stopping_once_compiled
from tilesieve.bench._norm.operators import Function, Operands


def _traced(function: Function, operands: Operands) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile fell back to eager")
    return function(operands)


def compiled(function: Function, backend: Any = "inductor") -> Function:
    """The first call compiles both passes."""
    return partial(compile_both_passes(_traced, backend), function)


def fill_cache(function: Function, operands: Operands) -> None:
    """Compile without running."""
    with stopping_once_compiled():
        compiled(function, compile_only)(operands)
