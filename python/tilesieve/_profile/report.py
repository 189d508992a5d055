"""The profiler's tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilesieve._profile.backend import Backend
from tilesieve._profile.trace import Kernel
from tilesieve._table import table
from tilesieve.bench._results import Timing

_LONGEST_NAME = 90
_MOST_OPERATORS = 6  # with rows of their own; the rest are mostly views


class Result(NamedTuple):
    backend: Backend
    timing: Timing
    difference: float | None  # of its output from that of the first to solve the problem


def kernel_table(kernels: Sequence[Kernel], device: str) -> list[str]:
    if not kernels:
        return ["PyTorch's profiler saw no kernel. Does another profiler hold CUPTI?"]

    def merged(name: str, some: Sequence[Kernel]) -> Kernel:
        return Kernel(name, sum(each.calls for each in some), sum(each.milliseconds for each in some))

    total = merged("total", kernels)
    shown = list(kernels)
    if device == "cpu" and len(shown) > _MOST_OPERATORS + 1:
        shown[_MOST_OPERATORS:] = [merged("others", shown[_MOST_OPERATORS:])]
    rows = [
        [
            f"{milliseconds:.4f}",
            f"{calls:g}",
            name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}...",
        ]
        for name, calls, milliseconds in (*shown, total)
    ]
    return table([["ms", "calls", "kernel" if device == "cuda" else "operator"], *rows], ">><")


def comparison(results: Sequence[Result]) -> list[str]:
    first = results[0].timing["median"]
    rows = [
        [
            backend.name,
            f"{timing['median']:.4f}",
            f"{timing['lower_quartile']:.4f} to {timing['upper_quartile']:.4f}",
            f"{timing['median'] / first:.2f}x",
            backend.departure or ("" if difference is None else f"differs by {difference:.1e}"),
        ]
        for backend, timing, difference in results
    ]
    lines = table([["back end", "median ms", "quartiles", "time", "output"], *rows], "<>>><")
    rivals = [result for result in results if result.backend.departure is None]
    if len(rivals) > 1:
        lines.append(f"Fastest: {min(rivals, key=lambda result: result.timing['median']).backend.name}")
    return lines


def offers(backends: Sequence[Backend], plans: Mapping[str, list[str]]) -> list[str]:
    lines = []
    for backend in backends:
        departure = f" ({backend.departure})" if backend.departure else ""
        state = f"unusable, since {backend.obstacle}" if backend.obstacle else f"{backend.summary}{departure}"
        lines += [
            f"{backend.name}: {state}",
            *(f"    {line}".rstrip() for line in plans.get(backend.name, [])),
        ]
    return lines
