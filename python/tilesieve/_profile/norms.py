"""A norm, and its formula in PyTorch."""

from argparse import Namespace
from functools import partial

from tilesieve._problems.heads import DTYPES
from tilesieve._profile.backend import Backend, Passes, Subject
from tilesieve._profile.plans import norm_plan
from tilesieve.bench._norm import liger
from tilesieve.bench._norm.cases import Case
from tilesieve.bench._norm.compiled import compiled
from tilesieve.bench._norm.operators import Function
from tilesieve.bench._norm.passes import backward, forward
from tilesieve.bench._optional import absent_peers
from tilesieve.bench._results import OURS


def _passes(function: Function, case: Case) -> Passes:
    (inputs,) = case.inputs()
    results = forward(function, inputs)
    return Passes(results[0], partial(forward, function, inputs), partial(backward, results, inputs))


def _liger_obstacle(case: Case) -> str | None:
    if "liger" not in case.peers:
        return "it needs a GPU, and has only rms, add-rms and poly, on rows that fit a block"
    return absent_peers().get("liger")


def norm(flags: Namespace, device: str) -> Subject:
    if (flags.operator in ("grouped", "scored")) != (flags.experts is not None):
        raise ValueError("--experts is needed by the operators grouped and scored, and taken by no other")
    dtype = DTYPES[flags.dtype]
    case = Case(
        flags.operator, flags.rows, flags.width, experts=flags.experts or 0, dtype=dtype, device=device
    )
    operator = case.operator
    backends = [
        Backend(
            OURS,
            "our kernels",
            partial(_passes, operator.ours, case),
            plan=partial(norm_plan, case, flags.backward),
        ),
        Backend("eager", "PyTorch's operators", partial(_passes, operator.pytorch, case)),
        Backend(
            "compiled", "torch.compile", lambda: _passes(compiled(operator.formula), case), is_default=False
        ),
        Backend(
            "liger",
            "Liger's kernels",
            lambda: _passes(liger.FUNCTIONS[case.kind], case),
            _liger_obstacle(case),
        ),
    ]
    experts = f", {case.experts} experts" if case.experts else ""
    title = f"The norm {case.kind} over {case.rows} rows of {case.width}{experts}, {case.shape()['dtype']}"
    return Subject(title, backends)
