"""Compiles in parallel, into the disk caches, what a run would otherwise wait for one at a time."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilesieve.bench._machine import compile_kernels
from tilesieve.bench._norm import liger
from tilesieve.bench._norm.cases import Case
from tilesieve.bench._norm.compiled import fill_cache
from tilesieve.bench._norm.operators import Function
from tilesieve.bench._norm.passes import backward, forward, on_capture_stream
from tilesieve.bench._workers import compiling_ahead, failure_of

KERNELS = ["norm_*.bf16.*", "norm_sum_terms.*"]


def _compile_peer(case: Case) -> None:
    with on_capture_stream(case.device):  # as in the run, so that nothing in the cache's key can differ
        fill_cache(case.operator.pytorch, case.inputs()[0].operands)


def _run(function: Function, case: Case) -> None:
    (inputs,) = case.inputs()
    backward(forward(function, inputs), inputs)


def _prepare(job: Case | list[Case]) -> None:
    """A list is for Liger, whose kernels compile too quickly to deserve a process each."""
    if isinstance(job, Case):
        _compile_peer(job)
        return
    for case in job:
        _run(liger.FUNCTIONS[case.kind], case)


def compile_ahead(cases: Sequence[Case], peers: Collection[str]) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    jobs = {case.name: case for case in cases if "compiled" in case.peers and "compiled" in peers}
    on_gpu = [case for case in cases if case.device == "cuda"]
    for_liger: dict[str, list[Case]] = {}
    for case in (case for case in cases if "liger" in case.peers and "liger" in peers):
        for_liger.setdefault(f"liger's {case.kind}", []).append(case)
    if for_liger:  # Inductor would move this cache, but only in the processes that use it
        os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))
    every: dict[str, Case | list[Case]] = {**(jobs if len(jobs) > 1 else {}), **for_liger}
    with compiling_ahead(_prepare, every):
        # A failure in here is left for the run to meet again, and record.
        if on_gpu:
            failure_of(compile_kernels, KERNELS)
        for case in on_gpu:
            failure_of(
                partial(_run, case.operator.ours), replace(case, rows=1)
            )  # rare variants; the rows do not choose them
        if len(jobs) > 1:
            # The compiler takes seconds to start, even if all that it is asked for is in its cache.
            failure_of(_compile_peer, replace(next(iter(jobs.values())), rows=2, width=64))
