"""Lists the GPU kernels and compiles them without a GPU."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tilesieve._native import library

_OLDEST_CAPABILITY = 80


class KernelSpec(NamedTuple):
    name: str
    source: str
    entry: str


class Compilation(NamedTuple):
    cubin: bytes
    log: str
    file: Path
    from_cache: bool
    cache_error: str | None


def compute_capability(architecture: str) -> int:
    """90 for "sm_90a" or "sm_90"."""
    match = re.fullmatch(r"sm_(\d{2,3})a?", architecture)
    if match is None or int(match[1]) < _OLDEST_CAPABILITY:
        raise ValueError(f"architecture is {architecture!r}, but must be sm_80 or newer, written like sm_90a")
    return int(match[1])


def kernel_specs(architecture: str) -> list[KernelSpec]:
    """The kernels that operators may launch on this architecture, but for rare variants."""
    return [KernelSpec(*map(str, spec)) for spec in library().kernel_specs(compute_capability(architecture))]


def rehearse(architecture: str, work: Callable[[], object]) -> list[KernelSpec]:
    """The kernels that `work` would launch, were its CPU tensors on such a GPU.

    The library checks and plans each call as it would there, but writes none of the results.
    """

    def discarding() -> None:
        work()

    specs = library().rehearse(compute_capability(architecture), discarding)
    return [KernelSpec(*map(str, spec)) for spec in specs]


def compile_kernel(spec: KernelSpec, architecture: str) -> Compilation:
    """Goes through the cache, exactly as a first launch does."""
    cubin, log, file, from_cache, error = library().compile_kernel(*spec, compute_capability(architecture))
    return Compilation(bytes(cubin), str(log), Path(file), from_cache, error and str(error))
