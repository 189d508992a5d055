"""Compiles in parallel, into the disk caches, what a run would otherwise wait for one at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilesieve.bench._machine import compile_kernels
from tilesieve.bench._norm.cases import Case
from tilesieve.bench._norm.compiled import fill_cache
from tilesieve.bench._norm.passes import backward, forward, on_capture_stream
from tilesieve.bench._workers import compiling_ahead, failure_of

KERNELS = ["norm_*.bf16.*", "norm_sum_terms.*"]


def _compile_peer(case: Case) -> None:
    with on_capture_stream(case.device):  # as in the run, so that nothing in the cache's key can differ
        fill_cache(case.operator.pytorch, case.inputs()[0].operands)


def _run_ours(case: Case) -> None:
    (inputs,) = case.inputs()
    backward(forward(case.operator.ours, inputs), inputs)


def compile_ahead(cases: Sequence[Case], peers: Collection[str]) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    jobs = {case.name: case for case in cases if "compiled" in case.peers and "compiled" in peers}
    on_gpu = [case for case in cases if case.device == "cuda"]
    with compiling_ahead(_compile_peer, jobs if len(jobs) > 1 else {}):
        # A failure in here is left for the run to meet again, and record.
        if on_gpu:
            failure_of(compile_kernels, KERNELS)
        for case in on_gpu:
            failure_of(_run_ours, replace(case, rows=1))  # rare variants; the rows do not choose them
        if len(jobs) > 1:
            # The compiler takes seconds to start, even if all that it is asked for is in its cache.
            failure_of(_compile_peer, replace(next(iter(jobs.values())), rows=2, width=64))
