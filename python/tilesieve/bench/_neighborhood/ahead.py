"""Compiles in parallel, into the disk cache, the kernels that a run would wait for one at a time.

The planner picks the variants, so each worker simply runs a case, with one head.
"""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

from tilesieve.bench._attention.cases import Case as DenseCase
from tilesieve.bench._attention.contenders import ours
from tilesieve.bench._machine import forcing_warp_level
from tilesieve.bench._measure import failure_text
from tilesieve.bench._neighborhood.cases import Case
from tilesieve.bench._neighborhood.ours import Ours


def _run_once(case: Case | DenseCase) -> None:
    if isinstance(case, Case):
        Ours(replace(case, batch=1, heads=1)).results()
        return
    case = replace(case, batch=1, heads=1, kv_heads=1)
    with forcing_warp_level(True):
        dense = ours(case.pattern(), case.inputs())
        dense.backward(dense.forward())


def _failure_of(case: Case | DenseCase) -> str | None:
    try:
        _run_once(case)
    except Exception as error:  # the library's errors cannot be pickled
        return failure_text(error)
    return None


def compile_ahead(cases: Sequence[Case | DenseCase]) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    distinct = {
        case.name if isinstance(case, Case) else case.mask: case for case in cases if case.group != "card"
    }
    if len(distinct) < 2:
        return
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        jobs = {case.name: processes.submit(_failure_of, case) for case in distinct.values()}
    for name, job in jobs.items():
        if failure := job.exception() or job.result():  # the run meets it again, and reports it in full
            print(f"{name} did not compile ahead: {failure}", file=sys.stderr)
