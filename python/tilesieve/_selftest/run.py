"""Tests each back end, prints the report, and records the native kernels' result."""

import sys
from collections.abc import Collection
from functools import partial

import torch

from tilesieve._native import library
from tilesieve._selftest import backends, environment, report
from tilesieve._selftest.devices import describe_gpu, describe_pytorch
from tilesieve._selftest.isolation import run_isolated
from tilesieve._selftest.results import Outcome

_OLDEST_CAPABILITY = (8, 0)


def selftest(device: str | None, only: Collection[str] | None, seconds: float) -> bool:
    """Return whether all went well. Raises ValueError for a device or a back end that is not there."""
    gpu = _chosen_gpu(device)
    gpu_text = "none, so only the CPU is tested" if gpu is None else describe_gpu(gpu)
    _print(report.heading({**environment.describe(), **describe_pytorch(), "GPU": gpu_text}))
    chosen = _chosen_backends(gpu, only)
    failures, record = [], "Nothing was recorded: the native FP4 kernels were not tested."
    for backend in chosen:
        print(f"{backend.name}: starting", file=sys.stderr, flush=True)
        outcome = run_isolated(backend, seconds, partial(_show_progress, backend.name))
        if not outcome.passed:
            failures.append(backend.name)
        if backend.name == backends.NATIVE:
            try:
                record = _record(torch.device(backend.device).index, outcome.passed)
            except (RuntimeError, ValueError) as error:
                record = f"The record could not be {'written' if outcome.passed else 'removed'}: {error}"
                failures.append("the record")
        _print(f"\n{report.section(backend.name, outcome)}")
    names = ", ".join(failures or (backend.name for backend in chosen))
    _print(f"\n{record}\n{'FAILED' if failures else 'Passed'}: {names}")
    return not failures


def _print(text: str) -> None:
    print(environment.anonymous(text), flush=True)


def _show_progress(backend: str, outcome: Outcome) -> None:
    place = f"{len(outcome.results) + 1}/{len(outcome.planned)}"
    print(f"{backend}: [{place}] {outcome.unfinished[0]}", file=sys.stderr, flush=True)


def _record(gpu: int, passed: bool) -> str:
    path = library().moe_record_native_fp4(gpu, passed)
    if passed:
        return f"Recorded in {path}: the native FP4 kernels now serve this kind of GPU."
    return f"Any record in {path} is removed: the warp-level kernels serve this kind of GPU."


def _chosen_gpu(name: str | None) -> int | None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and count == 0):
        return None
    names = {"cuda": 0} | {f"cuda:{ordinal}": ordinal for ordinal in range(count)} if count else {}
    gpu = names.get("cuda" if name is None else name)
    if gpu is None:
        raise ValueError(f"--device is {name!r}, but PyTorch sees only {', '.join(['cpu', *names])}")
    if (capability := torch.cuda.get_device_capability(gpu)) < _OLDEST_CAPABILITY:
        raise ValueError(
            f"cuda:{gpu} is sm_{capability[0]}{capability[1]}, but the kernels need sm_80 or newer; "
            "--device cpu tests the CPU"
        )
    return gpu


def _chosen_backends(gpu: int | None, only: Collection[str] | None) -> list[backends.Backend]:
    offered = backends.offered(gpu)
    names = [backend.name for backend in offered]
    for name in only or ():
        if name not in names:
            raise ValueError(f"--only names {name!r}, but the back ends here are {', '.join(names)}")
    return [backend for backend in offered if backend.name in (only or names)]
