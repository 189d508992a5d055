"""Check and time one case."""

from collections.abc import Collection
from functools import partial

from torch.nn.attention import SDPBackend

from tilesieve.bench._attention import measure as dense
from tilesieve.bench._attention.cases import Case as DenseCase
from tilesieve.bench._attention.check import TOLERANCES, errors_against_float64
from tilesieve.bench._attention.contenders import dense_masked, held_to
from tilesieve.bench._machine import forcing_warp_level
from tilesieve.bench._measure import failure_text, peak_memory
from tilesieve.bench._neighborhood.cases import Case
from tilesieve.bench._neighborhood.ours import Ours
from tilesieve.bench._results import OURS, Row, Timing, Yardstick
from tilesieve.bench._timing import Call, time_in_turn

PEERS = ("cudnn", "flash", "sdpa")
_DENSE_PEERS = {"cudnn": held_to(SDPBackend.CUDNN_ATTENTION), "flash": held_to(SDPBackend.FLASH_ATTENTION)}


def measure(case: Case | DenseCase, peers: Collection[str]) -> Row:
    """Time a case beside those of its peers that `peers` names."""
    if isinstance(case, Case):
        return _neighborhood(case, peers)
    if case.group == "card":
        return _peer_alone(case, peers)
    with forcing_warp_level(True):
        return dense.measure(case, peers, _DENSE_PEERS)


def _time(passes: dict[str, tuple[Call, Call]], device: str) -> dict[str, dict[str, Timing]]:
    forward = time_in_turn({name: pair[0] for name, pair in passes.items()}, device)
    backward = time_in_turn({name: pair[1] for name, pair in passes.items()}, device)
    return {name: {"forward": forward[name], "backward": backward[name]} for name in passes}


def _warmed_up(ours: Ours) -> tuple[Call, Call]:
    backward = partial(ours.backward, ours.forward())
    backward()
    return ours.forward, backward


def _neighborhood(case: Case, peers: Collection[str]) -> Row:
    ours = Ours(case)
    errors = errors_against_float64(*ours.results(), case.visible)
    correct = max(errors.values()) <= TOLERANCES[case.dtype]
    memory = peak_memory(ours.forward, ours.inputs) if case.device == "cuda" else None

    passes = {OURS: _warmed_up(ours)}
    failures = {}
    if "sdpa" in case.peers and "sdpa" in peers:
        try:
            peer = dense_masked(case.visible, ours.flat_inputs())
            out = dense.warm_up(peer, ours.forward()[0].flatten(1, -3) if correct else None)
            passes["sdpa"] = peer.forward, partial(peer.backward, out)
        except Exception as error:  # whatever befalls a peer, the other figures are still wanted
            failures["sdpa"] = failure_text(error)
    if other := case.yardstick:
        passes[other.name] = _warmed_up(Ours(other))

    timings = _time(passes, case.device)
    yardstick = None
    if other:
        yardstick = Yardstick(case=other.name, flops=other.flops(), timings=timings.pop(other.name))
    return Row(
        case=case.name,
        group=case.group,
        shape=case.shape(),
        flops=case.flops(),
        timings=timings,
        failures=failures,
        errors=errors,
        correct=correct,
        memory=memory,
        yardstick=yardstick,
    )


def _peer_alone(case: DenseCase, peers: Collection[str]) -> Row:
    """Nothing of ours takes turns with it, as nothing did when its time was recorded."""
    (name,), pattern = case.peers, case.pattern()
    timings, failures = {}, {}
    if name in peers:
        try:
            peer = _DENSE_PEERS[name](pattern, case.inputs())
            backward = partial(peer.backward, dense.warm_up(peer, None))
            timings = _time({name: (peer.forward, backward)}, case.device)
        except Exception as error:
            failures[name] = failure_text(error)
    return Row(
        case=case.name,
        group=case.group,
        shape=case.shape(),
        flops=case.flops(pattern),
        timings=timings,
        failures=failures,
        errors={},
        correct=True,
    )
