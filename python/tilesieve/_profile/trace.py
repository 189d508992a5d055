"""Where the time of one call goes, by PyTorch's profiler."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tilesieve.bench._timing import Call


class Kernel(NamedTuple):
    name: str
    calls: float
    milliseconds: float


def launches(events: Iterable[Any], calls: int) -> list[Kernel]:
    """In order. Each launch of ours has its own row, since variants of one kernel share a name."""
    on_gpu = (each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation)
    ordered = sorted(on_gpu, key=lambda event: event.time_range.start)
    counts, seen = Counter(event.name for event in ordered), Counter[str]()
    microseconds = defaultdict(list)
    for event in ordered:
        name, turn = event.name.removeprefix("void "), 0
        if name.startswith("tilesieve::"):
            name, turn = name.partition("(")[0], seen[event.name] % max(counts[event.name] // calls, 1)
        seen[event.name] += 1
        microseconds[name, turn].append(event.time_range.elapsed_us())
    return [
        Kernel(name, len(each) / calls, sum(each) / 1e3 / calls) for (name, _), each in microseconds.items()
    ]


def _is_redispatch(event: Any) -> bool:
    parent = event.cpu_parent
    while parent is not None and parent.name != event.name:
        parent = parent.cpu_parent
    return parent is not None


def _operators(events: Sequence[Any], calls: int) -> list[Kernel]:
    """Longest first, each without the time of those that it calls."""
    counts = Counter(event.name for event in events if not _is_redispatch(event))
    microseconds: dict[str, float] = defaultdict(float)
    for event in events:
        microseconds[event.name] += event.self_cpu_time_total
    kernels = [
        Kernel(name, count / calls, microseconds[name] / 1e3 / calls) for name, count in counts.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.milliseconds)


def trace(run: Call, calls: int, device: str) -> list[Kernel]:
    """The kernels of one of the `calls` that `run` makes. On the CPU, the operators."""
    on_gpu = device == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # of schedules, and we have none
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
            run()
            if on_gpu:
                torch.cuda.synchronize()
    return (launches if on_gpu else _operators)(profiler.events(), calls)
