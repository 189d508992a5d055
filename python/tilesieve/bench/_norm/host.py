"""The host's time in an eager call."""

from collections.abc import Mapping
from functools import partial

import torch

from tilesieve.bench._norm.cases import Inputs
from tilesieve.bench._norm.operators import Function
from tilesieve.bench._norm.passes import backward, forward
from tilesieve.bench._results import Timing
from tilesieve.bench._timing import Call, per_call, time_in_turn

_CALLS = 100  # in a sample: too few to fill the GPU's queue, which would make the host wait
_MILLISECONDS_EACH = 60


def _repeat(call: Call, device: str) -> None:
    for _ in range(_CALLS):
        call()
    if device == "cuda":
        torch.cuda.synchronize()


def _both_passes(function: Function, inputs: Inputs) -> None:
    backward(forward(function, inputs), inputs)


def host_times(
    contenders: Mapping[str, tuple[Function, Inputs]], device: str
) -> dict[str, dict[str, Timing]]:
    """Return the wall-clock time of a call, by contender and then by how it is called."""
    alone = {name: partial(function, inputs.operands) for name, (function, inputs) in contenders.items()}
    both = {name: partial(_both_passes, *contender) for name, contender in contenders.items()}
    times: dict[str, dict[str, Timing]] = {name: {} for name in contenders}
    for phase, calls in (("host_no_grad", alone), ("host_grad", alone), ("host_both", both)):
        samples = {name: partial(_repeat, call, device) for name, call in calls.items()}
        with torch.set_grad_enabled(phase != "host_no_grad"):
            timings = time_in_turn(samples, "cpu", milliseconds_each=_MILLISECONDS_EACH)
        for name, timing in timings.items():
            times[name][phase] = per_call(timing, _CALLS)
    return times
