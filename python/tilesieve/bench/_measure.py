"""What every family measures besides time."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tilesieve.bench._results import OURS, Memory, Row
from tilesieve.bench._timing import time_in_turn


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of a row, or infinity if any is NaN.

    A row shorter than the average is measured against the average: some are exactly zero.
    """
    lengths = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1) / lengths.clamp(min=lengths.mean())
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def peak_memory(compute: Callable[[], Iterable[Tensor]], inputs: Iterable[Tensor]) -> Memory:
    """Watch the GPU's allocator while `compute` makes its results from `inputs`."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = compute()
    added = torch.cuda.max_memory_allocated() - before
    return Memory(
        peak=added + sum(tensor.nbytes for tensor in inputs),
        scratch=added - sum(tensor.nbytes for tensor in results),
    )


@cache
def copy_bandwidth(size: int = 2**31) -> float:
    """Return the bytes read plus the bytes written in a second, when the GPU copies `size` of them."""
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device="cuda")
    copy = partial(target.copy_, source)
    copy()
    return 2 * size / time_in_turn({"copy": copy}, "cuda", milliseconds_each=40)["copy"]["median"] * 1e3


def failure_text(error: Exception) -> str:
    """Say in one line why a contender has no timing."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


@contextmanager
def recording_failure(row: Row, names: Collection[str]) -> Iterator[None]:
    """Whatever befalls these contenders in the block, the other figures are still wanted."""
    try:
        yield
    except Exception as error:
        row["failures"] |= dict.fromkeys(names, failure_text(error))
        row["correct"] &= OURS not in names
