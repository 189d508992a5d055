"""Timing of several calls side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from tilesieve.bench._results import Timing

Call = Callable[[], object]
Key = TypeVar("Key")

_MOST_ROUNDS = 50
_LEAST_LEAD = 4  # calls
_HEAD_START_FLUSHES = 100  # several milliseconds of work for the GPU


def _time_on_cpu(calls: list[Call]) -> list[float]:
    milliseconds = []
    for call in calls:
        start = time.perf_counter()
        call()
        milliseconds.append((time.perf_counter() - start) * 1e3)
    return milliseconds


def _time_on_gpu(calls: list[Call], *, flush: bool) -> list[float]:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(4 * cache_bytes, dtype=torch.uint8, device="cuda")
    starts = [torch.cuda.Event(enable_timing=True) for _ in calls]
    ends = [torch.cuda.Event(enable_timing=True) for _ in calls]
    head_start = 0  # the call before which the last was given
    for index, (call, start, end) in enumerate(zip(calls, starts, ends, strict=True)):
        # The host gets a head start, and another whenever the GPU closes in, so its own time stays out.
        if index == 0 or (index - _LEAST_LEAD >= head_start and ends[index - _LEAST_LEAD].query()):
            head_start = index
            for _ in range(_HEAD_START_FLUSHES):
                filler.zero_()
        if flush:
            filler.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in zip(starts, ends, strict=True)]


def _summarise(milliseconds: list[float]) -> Timing:
    lower, median, upper = (round(q, 5) for q in statistics.quantiles(milliseconds, n=4))
    return Timing(median=median, lower_quartile=lower, upper_quartile=upper, calls=len(milliseconds))


def per_call(timing: Timing, calls: int) -> Timing:
    """Share the time of a sample among the calls in it."""
    share = timing.copy()
    for key in ("median", "lower_quartile", "upper_quartile"):
        share[key] = round(timing[key] / calls, 6)
    return share


def time_in_turn(
    calls: Mapping[Key, Call],
    device: str,
    *,
    flush: bool = True,
    milliseconds_each: int = 150,
    fewest_rounds: int = 5,
) -> dict[Key, Timing]:
    """Time calls that have each run once already, alternating so that clock sag hits all alike."""
    time_each = partial(_time_on_gpu, flush=flush) if device == "cuda" else _time_on_cpu
    names = list(calls)
    typical = statistics.fmean(time_each([calls[name] for name in names]))
    rounds = min(max(int(milliseconds_each / typical), fewest_rounds), _MOST_ROUNDS)

    # Every other round swaps the peers, so that nobody always inherits the heat of the same call.
    orders = names, names[:1] + names[:0:-1]
    turns = [name for index in range(rounds) for name in orders[index % 2]]
    samples: dict[Key, list[float]] = {name: [] for name in names}
    for name, milliseconds in zip(turns, time_each([calls[name] for name in turns]), strict=True):
        samples[name].append(milliseconds)
    return {name: _summarise(milliseconds) for name, milliseconds in samples.items()}
