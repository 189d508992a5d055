"""Processes that fill the disk caches before anything is timed."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import TypeVar

from tilesieve.bench._measure import failure_text

Job = TypeVar("Job")


def failure_of(work: Callable[[Job], object], job: Job) -> str | None:
    """Return text, since the library's errors cannot be pickled."""
    try:
        work(job)
    except Exception as error:
        return failure_text(error)
    return None


@contextmanager
def compiling_ahead(work: Callable[[Job], object], jobs: Mapping[str, Job]) -> Iterator[None]:
    """Do the named jobs while the block runs. It ends once every worker has exited and left the GPU."""
    # A few jobs more than cores end sooner by sharing the cores than in a second round.
    most = len(os.sched_getaffinity(0)) * 3 // 2
    with ProcessPoolExecutor(most, get_context("spawn")) as processes:
        futures = {name: processes.submit(failure_of, work, job) for name, job in jobs.items()}
        yield
    for name, future in futures.items():
        if failure := future.exception() or future.result():  # the run meets it again, and records it
            print(f"{name} did not compile ahead: {failure}", file=sys.stderr)
