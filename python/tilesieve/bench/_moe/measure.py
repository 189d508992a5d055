"""Check and time one case."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from tilesieve.bench._measure import copy_bandwidth, failure_text
from tilesieve.bench._moe.cases import Case
from tilesieve.bench._moe.check import Reference
from tilesieve.bench._moe.ours import memory, ours
from tilesieve.bench._moe.peers import dense, fp8
from tilesieve.bench._moe.replay import Contender, Trial
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._replay import Replay
from tilesieve.bench._results import Row
from tilesieve.bench._timing import time_in_turn


class _Entry(NamedTuple):
    set_up: Callable[[Trial], Contender]
    peer: str | None = None  # the name that asks for it; None if it always runs
    is_ours: bool = False
    quantized: bool = False  # whether its reference quantises the activations
    tolerance: float = 2e-2


def _our_entry(peer: str | None, *, quantized: bool) -> _Entry:
    set_up = partial(ours, quantized=quantized, warp_level=peer == "warp")
    # A sum that rounds to the other bfloat16 neighbour can change a code, or a whole block's scale.
    return _Entry(set_up, peer, is_ours=True, quantized=quantized, tolerance=0.1 if quantized else 2e-2)


CONTENDERS = {
    "w4a4": _our_entry(None, quantized=True),
    "w4a16": _our_entry(None, quantized=False),
    "w4a4-warp": _our_entry("warp", quantized=True),
    "w4a16-warp": _our_entry("warp", quantized=False),
    "bf16": _Entry(partial(dense, dtype=torch.bfloat16), "bf16"),
    "fp8": _Entry(fp8, "fp8", tolerance=0.15),
    "fp32": _Entry(partial(dense, dtype=torch.float32), "fp32"),
}
_MILLISECONDS_EACH = 40
_COPY_BYTES = 2**31


@torch.no_grad()
def measure(case: Case, weights: Weights, peers: Collection[str]) -> Row:
    """Time both of our modes beside those of the case's peers that `peers` names."""
    tokens, device = case.inputs(), case.device
    shape = case.shape(tokens)
    trial = Trial(weights, tokens, int(shape["active_experts"]))
    references = {mode: Reference(weights, tokens, quantized=mode) for mode in (True, False)}
    row = Row(
        case=case.name,
        group=case.model.name,
        shape=shape,
        flops={"layer": case.flops(), "products": case.flops()},
        timings={},
        failures={},
        errors={},
        correct=True,
    )
    if device == "cuda":
        row["copy_bandwidth"] = copy_bandwidth(_COPY_BYTES)

    replays: dict[tuple[str, str], Replay[Any, torch.Tensor]] = {}
    for name, entry in CONTENDERS.items():
        if entry.peer and not (entry.peer in peers and entry.peer in case.peers):
            continue
        try:
            contender = entry.set_up(trial)
            row["errors"][name] = error = references[entry.quantized].error(contender.out)
            if error > entry.tolerance:
                raise ArithmeticError(f"its output differs from float64 by {error:.1e}")
            replays |= {(name, phase): replay for phase, replay in contender.replays.items()}
        except Exception as failure:  # whatever befalls one contender, the other figures are still wanted
            row["failures"][name] = failure_text(failure)
            row["correct"] &= not entry.is_ours
    if device == "cuda" and row["correct"]:
        row["memory"] = memory(trial)

    if replays:
        # No flush: its dirty lines would be written back in the first call's time.
        calls = {key: replay.run for key, replay in replays.items()}
        timings = time_in_turn(calls, device, flush=False, milliseconds_each=_MILLISECONDS_EACH)
        for (name, phase), replay in replays.items():
            row["timings"].setdefault(name, {})[phase] = replay.per_call(timings[name, phase])
    return row
