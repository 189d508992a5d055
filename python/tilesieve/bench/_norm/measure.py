"""Check and time one case."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilesieve.bench._measure import copy_bandwidth, recording_failure
from tilesieve.bench._norm import liger
from tilesieve.bench._norm.cases import Case, Inputs
from tilesieve.bench._norm.check import TOLERANCES, Reference
from tilesieve.bench._norm.compiled import compiled
from tilesieve.bench._norm.host import host_times
from tilesieve.bench._norm.operators import Function
from tilesieve.bench._norm.passes import Passes, named, on_capture_stream
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._timing import time_in_turn

PEERS = ("eager", "compiled", "liger")
_SAMPLE_BYTES = 2**32  # read plus written by one replay and by one copy, so that starting weighs alike
_MOST_CALLS = 128
_PEER_SLACK = 3  # PyTorch rounds some partial sums to the input's type
_MILLISECONDS_EACH = 40


def calls_per_replay(case: Case) -> int:
    """Each call has inputs and results of its own."""
    if case.device == "cpu":
        return 1
    return min(max(math.ceil(_SAMPLE_BYTES / case.bytes()["forward"]), 2), _MOST_CALLS)


class _Data(NamedTuple):
    sets: list[Inputs]
    reference: Reference  # for the last set
    case: Case

    @staticmethod
    def of(case: Case) -> "_Data":
        sets = case.inputs(calls_per_replay(case))
        return _Data(sets, Reference(case.operator, sets[-1]), case)


class _Contender(NamedTuple):
    function: Callable[[], Function]
    data: _Data


def _checked(row: Row, name: str, contender: _Contender) -> Passes:
    """A wrong result of ours fails the run, but is timed: its speed may help to find the fault."""
    sets, reference, case = contender.data
    passes = Passes(contender.function(), sets)
    errors = reference.errors(named(case.operator, passes.forward.out, passes.backward.out))
    worst = max(errors, key=errors.__getitem__)
    tolerance = TOLERANCES[case.dtype]
    if name == OURS:
        row["errors"], row["correct"] = errors, errors[worst] <= tolerance
    elif errors[worst] > _PEER_SLACK * tolerance:
        raise ArithmeticError(f"its {worst} differs from float64 by {errors[worst]:.1e}")
    return passes


def _time_passes(row: Row, case: Case, contenders: Mapping[str, _Contender]) -> None:
    ready = {}
    for name, contender in contenders.items():
        with recording_failure(row, [name]):
            ready[name] = _checked(row, name, contender)
    if not ready:
        return
    # Large calls clear L2 themselves, and a flush's dirty lines would be written back in their time.
    timer = partial(time_in_turn, flush=case.group == "call", milliseconds_each=_MILLISECONDS_EACH)
    for phase in ("forward", "backward"):
        replays = {name: getattr(passes, phase) for name, passes in ready.items()}
        for name, timing in timer({name: each.run for name, each in replays.items()}, case.device).items():
            row["timings"].setdefault(name, {})[phase] = replays[name].per_call(timing)


def _one_row(row: Row, case: Case, peers: Collection[str]) -> None:
    """What a call costs is not in its arithmetic, so every operator stands beside `F.rms_norm`."""
    contenders = {OURS: _Contender(lambda: case.operator.ours, _Data.of(case))}
    if "eager" in peers:
        rms = replace(case, kind="rms", experts=0)
        contenders["rms_norm"] = _Contender(lambda: rms.operator.pytorch, _Data.of(rms))
    _time_passes(row, case, contenders)
    timed = {name: (contenders[name].function(), contenders[name].data.sets[0]) for name in row["timings"]}
    if timed:
        for name, timings in host_times(timed, case.device).items():
            row["timings"][name] |= timings


def _many_rows(row: Row, case: Case, peers: Collection[str]) -> None:
    operator, data = case.operator, _Data.of(case)
    contenders = {OURS: _Contender(lambda: operator.ours, data)}
    if "compiled" in peers:
        contenders["compiled"] = _Contender(partial(compiled, operator.pytorch), data)
    if "liger" in peers:
        contenders["liger"] = _Contender(lambda: liger.FUNCTIONS[case.kind], data)
    # An unfused formula keeps tens of gigabytes for one call, and is too slow for many samples.
    apart = case.device == "cuda" and operator.builtin is None
    if "eager" in peers and not apart:
        contenders["eager"] = _Contender(lambda: operator.pytorch, data)
    _time_passes(row, case, contenders)
    if "eager" in peers and apart:
        one_call = data._replace(sets=data.sets[-1:])
        with recording_failure(row, ["eager"]):
            _time_passes(row, case, {"eager": _Contender(lambda: operator.pytorch, one_call)})


def measure(case: Case, peers: Collection[str]) -> Row:
    """Time a case beside those of its peers that `peers` names."""
    row = Row(
        case=case.name,
        group=case.group,
        shape=case.shape(),
        flops={},
        bytes=case.bytes(),
        timings={},
        failures={},
        errors={},
        correct=True,
    )
    if case.device == "cuda":
        row["copy_bandwidth"] = copy_bandwidth(_SAMPLE_BYTES // 2)
    fill = _one_row if case.group == "call" else _many_rows
    with recording_failure(row, [OURS]), on_capture_stream(case.device):
        fill(row, case, [peer for peer in case.peers if peer in peers])
    return row
