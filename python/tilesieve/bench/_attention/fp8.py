"""Check and time the FP8 forward pass, in turn with our own on the data that it was quantised from."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tilesieve.bench._attention.cases import Case
from tilesieve.bench._attention.check import TOLERANCES, forward_errors_against_float64
from tilesieve.bench._attention.contenders import attend_with_lse, ours
from tilesieve.bench._results import OURS, Row, Yardstick
from tilesieve.bench._timing import time_in_turn


def _quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the values and a factor for each head, whose largest value becomes the format's."""
    x = x.detach().float()
    descale = x.abs().amax((1, 3)) / torch.finfo(dtype).max
    return (x / descale[:, None, :, None]).to(dtype), descale


def measure_fp8(case: Case) -> Row:
    """The check starts from the quantised values, so it sees the kernel's errors and not the format's."""
    plain = replace(case, name=case.name.removesuffix("-fp8"), dtype=torch.bfloat16)
    pattern, inputs = case.pattern(), plain.inputs()
    quantised = [_quantise(x, case.dtype) for x in inputs[:3]]
    (q, k, v), descale = zip(*quantised, strict=True)
    attend = partial(attend_with_lse, pattern, q, k, v, descale)

    out, lse = attend()
    exact = [values.float() * factor[:, None, :, None] for values, factor in quantised]
    errors = forward_errors_against_float64(exact, out, lse.mT[..., None], pattern.visible)

    yardstick = ours(pattern, inputs)
    yardstick.forward()
    timings = time_in_turn({OURS: attend, plain.name: yardstick.forward}, case.device)
    flops = {"forward": case.flops(pattern)["forward"]}
    return Row(
        case=case.name,
        group=case.group,
        shape=case.shape(),
        flops=flops,
        timings={OURS: {"forward": timings[OURS]}},
        failures={},
        errors=errors,
        correct=errors["out"] <= TOLERANCES[case.dtype] and errors["lse"] <= TOLERANCES[plain.dtype],
        yardstick=Yardstick(case=plain.name, flops=flops, timings={"forward": timings[plain.name]}),
    )
