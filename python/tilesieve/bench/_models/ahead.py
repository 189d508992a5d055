"""Compiles in parallel, into the disk caches, what a run would otherwise wait for one at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch

from tilesieve.bench._compiler import (
    compile_both_passes,
    compile_only,
    start_compiler,
    stopping_once_compiled,
)
from tilesieve.bench._models.cases import UNCOMPILED, Case
from tilesieve.bench._models.measure import contender_names, is_compiled, workload_of
from tilesieve.bench._models.workload import as_written
from tilesieve.bench._workers import compiling_ahead, failure_of


def _run_eagerly(job: tuple[Case, str]) -> None:
    case, name = job
    workload_of(case).contender(name, as_written).results()


def _prepare(job: tuple[Case, str]) -> None:
    case, name = job
    if name == UNCOMPILED:  # this compiles our own kernels
        _run_eagerly(job)
        return
    with stopping_once_compiled():
        workload_of(case).contender(name, partial(compile_both_passes, backend=compile_only)).results()


def compile_ahead(cases: Sequence[Case], peers: Collection[str]) -> None:
    """Returns once every worker has exited. One layer stands for all, as they share their code."""
    on_gpu = [replace(case, layers=1) for case in cases if case.device == "cuda"]
    if not on_gpu:
        return
    jobs = {
        f"{name} in {case.name}": (case, name)
        for case in on_gpu
        for name in contender_names(case, {*peers, UNCOMPILED})
        if name == UNCOMPILED or is_compiled(case, name)
    }
    with compiling_ahead(_prepare, jobs):
        # A failure in here is left for the run to meet again, and record.
        failure_of(start_compiler, "cuda")
        for case, name in jobs.values():
            if name == "cudnn":  # it builds a plan for each shape, and keeps it only in this process
                failure_of(_run_eagerly, (case, name))
    torch.cuda.empty_cache()
