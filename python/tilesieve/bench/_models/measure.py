"""Check and time one case."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from tilesieve.bench._compiler import compile_both_passes
from tilesieve.bench._measure import copy_bandwidth, peak_memory, recording_failure, worst_row_error
from tilesieve.bench._models.cases import UNCOMPILED, Case, DecodingCase, TrainingCase, VideoCase
from tilesieve.bench._models.decoding import Decoding
from tilesieve.bench._models.training import Training
from tilesieve.bench._models.video import Video
from tilesieve.bench._models.workload import Contender, Workload, as_written
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._timing import Call, time_in_turn

PEERS = ("flex", "varlen", "cudnn", "flash", "eager", UNCOMPILED)
TOLERANCE = 6e-2  # both sides round to bfloat16, in different places, in every layer
_WORKLOADS: dict[type[Case], Callable[[Any], Workload]] = {
    TrainingCase: Training,
    VideoCase: Video,
    DecodingCase: Decoding,
}


def workload_of(case: Case) -> Workload:
    return _WORKLOADS[type(case)](case)


def contender_names(case: Case, peers: Collection[str]) -> list[str]:
    return [OURS, *(peer for peer in case.peers if peer in peers)]


def is_compiled(case: Case, name: str) -> bool:
    return case.device == "cuda" and name not in ("eager", UNCOMPILED)


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(worst_row_error(a.float(), b.float()) for a, b in zip(actual, expected, strict=True))


def _checked(row: Row, case: Case, workload: Workload, names: list[str]) -> dict[str, Contender]:
    """A wrong result of ours fails the run, but is timed: its speed may help to find the fault."""
    expected, contenders = workload.reference(), {}
    for name in names:
        with recording_failure(row, [name]):
            contender = workload.contender(
                name, compile_both_passes if is_compiled(case, name) else as_written
            )
            row["errors"][name] = error = difference(contender.results(), expected)
            if name in (OURS, UNCOMPILED):
                row["correct"] &= error <= TOLERANCE
            elif error > TOLERANCE:
                raise ArithmeticError(f"its results differ from eager PyTorch's by {error:.1e}")
            contenders[name] = contender
    return contenders


def _peak(contender: Contender) -> int:
    def step() -> list[Tensor]:
        contender.step()
        return []

    return peak_memory(step, contender.held())["peak"]


def _time(row: Row, case: Case, contenders: Mapping[str, Contender]) -> None:
    calls: dict[str, Call] = {}
    for name, contender in contenders.items():
        with recording_failure(row, [name]):
            if not calls:
                contender.step()  # the optimiser, which all share, makes its state
            if case.device == "cuda":
                row.setdefault("peaks", {})[name] = _peak(contender)
            calls[name] = contender.replay or contender.step
    if calls:  # a step reads many times the L2 cache, so it needs no flush
        for name, timing in time_in_turn(calls, case.device, flush=False).items():
            row["timings"][name] = {"step": timing}


def measure(case: Case, peers: Collection[str]) -> Row:
    """Time a case beside those of its peers that `peers` names."""
    row = Row(
        case=case.name,
        group=type(case).__name__.removesuffix("Case").lower(),
        shape=case.shape(),
        flops={},
        timings={},
        failures={},
        errors={},
        correct=True,
    )
    with recording_failure(row, [OURS]):
        if case.device == "cuda":
            row["copy_bandwidth"] = copy_bandwidth()
        workload = workload_of(case)
        row["flops"], row["bytes"] = {"step": workload.flops()}, {"step": workload.bytes()}
        _time(row, case, _checked(row, case, workload, contender_names(case, peers)))
    return row
