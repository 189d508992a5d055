"""The reference against values known from elsewhere, and its check against small mistakes."""

import math

import pytest
import torch

from norm import reference
from norm.harness import OPERATORS, Data

BF16, FP32, FP64 = ((dtype, dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64))


def assert_close(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=torch.float64), rtol=0, atol=1e-5)


def test_rms_norm_is_pytorchs():
    data = Data("cpu", "rms", 3, 5, 24, dtypes=FP64)
    exact, _ = data.expected()
    x, weight = (each.clone().requires_grad_() for each in (data.x, data.weight))
    out = torch.nn.functional.rms_norm(x, (24,), weight, data.eps)
    out.backward(data.d_out)
    torch.testing.assert_close(exact, {"out": out, "d_x": x.grad, "d_weight": weight.grad})


def test_the_sums_gradient_is_added_last():
    x, residual, d_out, d_sum = torch.tensor([[1.0, 2], [2, 2], [1, 0], [1, 1]])
    exact, _ = reference.rms_norm(x, None, 1e-6, residual=residual, d_out=d_out, d_sum=d_sum)
    assert_close(exact["out"], [0.84853, 1.13137])
    assert_close(exact["sum"], [3, 4])
    assert_close(exact["d_x"], [1.18102, 0.86424])


def test_each_expert_weighs_its_own_power_from_the_cube_down():
    x, bias = torch.tensor(4 * [[1.0, -2.0]]), torch.tensor([0.0, 0, 10])
    exact, _ = reference.poly_norm(x, torch.eye(3), bias, 1e-12, experts=torch.tensor([0, 1, 2, -1]))
    cube, square, first = (math.sqrt(mean) for mean in (65 / 2, 17 / 2, 5 / 2))
    expected = [[1 / cube, -8 / cube], [1 / square, 4 / square], [10 + 1 / first, 10 - 2 / first], [0, 0]]
    assert_close(exact["out"], expected)


def test_the_inputs_are_clamped_first_and_the_scored_result_last():
    x, mul = torch.tensor([[[9.0, -2.0, 2.0], [9.0, 1.0, -9.0]]]).unbind(1)
    linear = torch.tensor([0.0, 0, 1]), torch.zeros(1), 0
    for score, expected in (0.25, [0.5, -0.25, -0.5]), (1.5, [2, -1.5, -2]):
        exact, _ = reference.poly_norm(x, *linear, mul=mul, scores=torch.tensor([score]), clamp=2)
        assert_close(exact["out"], [expected])


@pytest.mark.parametrize("operator", OPERATORS)
def test_magnitudes_bound_the_results_without_dwarfing_them(operator):
    exact, magnitudes = Data("cpu", operator, 9, 24, dtypes=FP64).expected()
    for name in exact.keys() - {"sum"}:
        assert (exact[name].abs() <= magnitudes[name] * (1 + 1e-12)).all()
        assert exact[name].abs().sum() > magnitudes[name].sum() / 100


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_check_sees_one_element_that_is_nan_or_rounded_the_wrong_way(operator):
    exact, magnitudes = Data("cpu", operator, 9, 24, dtypes=BF16).expected()
    for name in exact:
        result = exact[name].bfloat16()
        reference.check({name: result}, exact, magnitudes)
        at = result.abs().argmax()
        for mistake in (result.view(torch.int16).view(-1)[at] + 1).view(torch.bfloat16), math.nan:
            result.view(-1)[at] = mistake
            with pytest.raises(AssertionError, match=f"{name} is wrong in 1 of"):
                reference.check({name: result}, exact, magnitudes)


@pytest.mark.parametrize("operator", ["rms", "poly"])
def test_the_check_sees_one_row_in_thousands_missing_from_a_gradient(operator):
    data = Data("cpu", operator, 20000, 8, dtypes=FP32)
    exact, magnitudes = data.expected()
    data.d_out[-1] = 0
    with pytest.raises(AssertionError, match="d_weight is wrong"):
        reference.check({"d_weight": data.expected()[0]["d_weight"].float()}, exact, magnitudes)
