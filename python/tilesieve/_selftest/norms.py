"""The norms, forward and backward, under the benchmark's check."""

from functools import partial

from tilesieve._selftest.results import Case, Check
from tilesieve.bench._norm.cases import Case as Norm
from tilesieve.bench._norm.check import TOLERANCES, Reference
from tilesieve.bench._norm.passes import backward, forward, named


def _both_passes(case: Norm) -> list[Check]:
    (inputs,) = case.inputs()
    results = forward(case.operator.ours, inputs)
    actual = named(case.operator, results, backward(results, inputs))
    errors = Reference(case.operator, inputs).errors(actual)
    return [Check(name, error, TOLERANCES[case.dtype]) for name, error in errors.items()]


def cases(device: str) -> list[Case]:
    problems = {
        "norm-add-rms": Norm("add-rms", 67, 4096, device=device),
        "norm-grouped-poly": Norm("scored", 131, 1280, experts=5, device=device),
    }
    return [Case(name, partial(_both_passes, each)) for name, each in problems.items()]
