"""Compiles in parallel, into the disk cache, the kernels that a run would wait for one at a time.

The planner picks the variants, so each worker simply runs a case, with one head.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilesieve.bench._attention.cases import Case as DenseCase
from tilesieve.bench._attention.contenders import ours
from tilesieve.bench._machine import forcing_warp_level
from tilesieve.bench._neighborhood.cases import Case
from tilesieve.bench._neighborhood.ours import Ours
from tilesieve.bench._workers import compiling_ahead


def _run_once(case: Case | DenseCase) -> None:
    if isinstance(case, Case):
        Ours(replace(case, batch=1, heads=1)).results()
        return
    case = replace(case, batch=1, heads=1, kv_heads=1)
    with forcing_warp_level(True):
        dense = ours(case.pattern(), case.inputs())
        dense.backward(dense.forward())


def compile_ahead(cases: Sequence[Case | DenseCase]) -> None:
    """Returns once every worker has exited, so that none can disturb the timing."""
    distinct = {
        case.name if isinstance(case, Case) else case.mask: case for case in cases if case.group != "card"
    }
    if len(distinct) < 2:
        return
    with compiling_ahead(_run_once, {case.name: case for case in distinct.values()}):
        pass
