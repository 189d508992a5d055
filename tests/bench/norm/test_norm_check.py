"""The cases' data, and the check against float64."""

from fnmatch import filter as matching

import pytest
import torch

from tilesieve._kernels import kernel_specs
from tilesieve.bench._norm import check
from tilesieve.bench._norm.ahead import KERNELS
from tilesieve.bench._norm.cases import Case, cases
from tilesieve.bench._norm.check import TOLERANCES, Reference
from tilesieve.bench._norm.measure import calls_per_replay
from tilesieve.bench._norm.operators import OPERATORS
from tilesieve.bench._norm.passes import Passes, named

TOLERANCE = TOLERANCES[torch.bfloat16]


def small(kind, dtype=torch.bfloat16):
    return Case(kind, 300, 96, experts=7 * (kind in ("grouped", "scored")), dtype=dtype, device="cpu")


def outcome(case, function):
    sets = case.inputs(2)
    passes = Passes(function, sets)
    return Reference(case.operator, sets[-1]), named(case.operator, passes.forward.out, passes.backward.out)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(check, "_CHUNK_ELEMENTS", 128 * 96)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("rms-32768x4096", 2 * 2**28, 3 * 2**28),
        ("add-rms-1048576x128", 4 * 2**28, 4 * 2**28),
        ("poly-8192x16384", 2 * 2**28, 3 * 2**28),
        ("gated-65536x1280", 3 * 160 * 2**20, 5 * 160 * 2**20),
        ("grouped-262144x1280", 3 * 640 * 2**20, 5 * 640 * 2**20),
        ("scored-262144x1280", 3 * 640 * 2**20, 5 * 640 * 2**20),
        ("cpu-rms-2048x4096", 2 * 2**25, 3 * 2**25),
    ],
)
def test_only_unavoidable_bytes_count(name, forward, backward):
    assert cases()[name].bytes() == {"forward": forward, "backward": backward}


def test_a_replay_of_large_calls_moves_about_as_much_as_the_copy():
    large = [case for case in cases().values() if case.group in ("bandwidth", "cluster")]
    assert len(large) == 19
    assert all(2**32 <= calls_per_replay(case) * case.bytes()["forward"] < 2**33 for case in large)


def test_no_two_calls_of_a_replay_share_an_input_or_a_result():
    case = small("gated")
    sets = case.inputs(3)
    passes = Passes(case.operator.ours, sets)
    groups = [*passes.forward.outs, *passes.backward.outs]
    groups += [(*inputs.operands.values(), *inputs.d_results) for inputs in sets]
    assert len({tensor.data_ptr() for group in groups for tensor in group}) == 3 * (1 + 4 + 5)


def test_experts_are_uneven_and_the_peers_get_the_same_groups():
    operands = Case("grouped", 40000, 1, experts=384, device="cpu").inputs()[0].operands
    counts = operands["experts"].bincount(minlength=384)
    assert counts.max() > 5 * counts.median()
    assert torch.equal(
        torch.searchsorted(operands["offsets"], torch.arange(40000), right=True), operands["experts"]
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", OPERATORS)
def test_ours_and_pytorchs_pass(kind, dtype):
    case = small(kind, dtype)
    for function in (case.operator.ours, case.operator.pytorch):
        reference, actual = outcome(case, function)
        errors = reference.errors(actual)
        assert list(errors) == list(actual)
        assert 0 < max(errors.values()) < TOLERANCES[dtype]


@pytest.mark.parametrize("kind", ["add-rms", "scored"])
@pytest.mark.parametrize("change", [lambda x: 1.1 * x + 0.1 * x.sign(), lambda x: x * torch.nan])
def test_one_wrong_row_or_element_shows_in_that_tensor_alone(kind, change):
    case = small(kind)
    reference, actual = outcome(case, case.operator.ours)
    for name, tensor in actual.items():
        wrong = tensor.clone()
        place = int(wrong.reshape(len(wrong), -1).abs().sum(1).argmax())
        wrong[place] = change(wrong[place])
        errors = reference.errors(actual | {name: wrong})
        assert [each for each, error in errors.items() if error > TOLERANCE] == [name]


def test_a_backward_pass_that_ignores_the_sums_gradient_is_caught():
    def deaf(operands):
        out, total = OPERATORS["add-rms"].ours(operands)
        return out, total.detach() + 0 * total

    reference, actual = outcome(small("add-rms"), deaf)
    wrong = [name for name, error in reference.errors(actual).items() if error > TOLERANCE]
    assert wrong == ["d_x", "d_residual"]


def test_the_kernels_that_are_compiled_ahead_exist():
    names = [spec.name for spec in kernel_specs("sm_90a")]
    assert all(matching(names, pattern) for pattern in KERNELS)
