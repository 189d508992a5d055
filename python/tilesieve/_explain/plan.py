"""Asks the C++ planners about a problem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilesieve._common.mask import operands_of
from tilesieve._kernels import rehearse
from tilesieve._native import library
from tilesieve._problems.grid import GridProblem
from tilesieve._problems.heads import Heads
from tilesieve._problems.sequence import SequenceProblem

Problem = SequenceProblem | GridProblem


class KernelPlan(NamedTuple):
    """One kernel that multiplies. The counts are those of one batch entry and head."""

    backend: str
    name: str
    backward: bool
    alternative: bool  # the GPU runs either it or those before it
    owns_queries: bool
    queries: int  # of a tile, like the next; 0 for a run of any length
    keys: int
    query_box: Sequence[int]  # on a grid, like the next
    key_box: Sequence[int]
    full: int
    partial: int
    skipped: int
    multiplied: int  # pairs, padding included
    in_full_tiles: Sequence[int]  # pairs in each cell, like the next
    in_partial_tiles: Sequence[int]


class Plan(NamedTuple):
    queries: int
    keys: int
    cells: int  # along each side of the pictures, which are stored row by row
    visible: Sequence[int]  # pairs in each cell
    kernels: list[KernelPlan]  # the forward one first


def _stand_ins(heads: Heads, tokens: int) -> list[Tensor]:
    """q, k and v, aligned as contiguous ones are. Their rows overlap, so that any size fits in memory."""
    return [
        torch.empty_strided(shape, (shape[3],) * 3 + (1,), dtype=heads.dtype)
        for shape in heads.shapes(tokens)[:3]
    ]


def _question(problem: Problem) -> Callable[..., Any]:
    qkv, descale = _stand_ins(problem.heads, problem.tokens), [None] * 3
    if isinstance(problem, GridProblem):
        extra = _stand_ins(problem.heads, problem.extra_keys)[1:] if problem.extra_keys else [None] * 2
        return partial(
            library().neighborhood_explain,
            *qkv,
            None,
            *extra,
            None,
            None,
            *descale,
            problem.native_axes(),
            None,
        )
    mask, causal = problem.mask("cpu")
    tensors, lengths = operands_of(mask)
    return partial(
        library().attention_explain,
        *qkv,
        None,
        *tensors,
        *descale,
        *lengths,
        causal,
        None,
        problem.softcap,
        None,
    )


def plan_of(problem: Problem, architecture: str, *, deterministic: bool, cells: int = 1) -> Plan:
    """`architecture` may be "cpu"."""
    cells = min(cells, problem.tokens)
    ask = partial(_question(problem), deterministic, cells)
    answer: list[Any] = []
    if architecture == "cpu":
        answer.extend(ask())
    else:
        rehearse(architecture, lambda: answer.extend(ask()))
    visible, *kernels = answer
    keys = problem.tokens + (problem.extra_keys if isinstance(problem, GridProblem) else 0)
    return Plan(problem.tokens, keys, cells, visible, [KernelPlan(*kernel) for kernel in kernels])
