"""The machine that a benchmark runs on."""

import os
import platform
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date
from fnmatch import fnmatchcase
from itertools import repeat
from pathlib import Path

import torch

import tilesieve
from tilesieve._kernels import compile_kernel, kernel_specs
from tilesieve._native import library
from tilesieve.bench._optional import installed_versions
from tilesieve.bench._results import Machine

ARCHITECTURE = "sm_90a"


def usable_gpu() -> str | None:
    """The name of the current GPU, if there is one and Tilesieve has kernels for it."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return torch.cuda.get_device_name()
    return None


def served_gpu() -> str | None:
    """The same, if it is a Hopper: the benchmark's cases and goals are sized for those."""
    gpu = usable_gpu()
    return gpu if gpu and torch.cuda.get_device_capability() == (9, 0) else None


def compile_kernels(patterns: Collection[str]) -> None:
    """Fill the disk cache, in parallel, with the kernels whose names match."""
    if usable_gpu() != served_gpu():
        return  # another architecture's are compiled on first use
    specs = [spec for spec in kernel_specs(ARCHITECTURE) if any(fnmatchcase(spec.name, p) for p in patterns)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(compile_kernel, specs, repeat(ARCHITECTURE)))


@contextmanager
def forcing_warp_level(forced: bool) -> Iterator[None]:
    """Hold Tilesieve to the kernels that other GPUs than Hopper use."""
    before = library().warp_level_forced()
    library().set_warp_level_forced(forced)
    try:
        yield
    finally:
        library().set_warp_level_forced(before)


def describe() -> Machine:
    gpu = served_gpu()
    versions = {"Tilesieve": tilesieve.__version__, "PyTorch": str(torch.__version__)}
    if gpu:
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        versions |= installed_versions()
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())  # Arm gives none
    return Machine(
        date=date.today().isoformat(),
        gpu=gpu,
        cpu=model[1] if model else platform.machine(),
        cpu_threads=torch.get_num_threads(),
        versions=versions,
    )
