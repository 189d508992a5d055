"""What the PyTorch front end converts or copies before the library sees it, and what it leaves alone."""

from unittest import mock

import pytest
import torch

import tilesieve as ts
from norm.calls import SINGLE, Call
from norm.harness import OPERATORS, ROW_INPUTS, assert_same_bits, spaced
from tilesieve._native import library

every_norm = pytest.mark.parametrize("operator", OPERATORS)


def every_other(x):
    return torch.stack([x, x], -1)[..., 0]


def reversed_axes(x, count):
    """The same values, with the first `count` axes in the opposite order in memory."""
    order = *reversed(range(count)), *range(count, x.ndim)
    return x.permute(order).contiguous().permute(order)


def addresses_read(call):
    """Of all the tensors that reach the library in both passes."""
    spy = mock.Mock(wraps=library())
    with mock.patch("tilesieve.torch._library.library", return_value=spy):
        results = call.differentiate()
    call.compare(results)
    assert all(results[name].is_contiguous() for name in ("out", "sum") if name in results)
    passes = [each for each in spy.method_calls if each[0].endswith(("_forward", "_backward"))]
    return {x.data_ptr() for each in passes for x in each.args if isinstance(x, torch.Tensor)}


@every_norm
@pytest.mark.parametrize("shape", [(9, 8), (2, 2, 2, 2, 3, 8)], ids=str)
def test_strided_rows_are_not_copied(operator, shape):
    call = Call("cpu", operator, *shape).lay_out(spaced(start=1, gap=shape[-1]), *ROW_INPUTS)
    assert {x.data_ptr() for x in call.inputs().values()} <= addresses_read(call)


@every_norm
@pytest.mark.parametrize(("axes", "copied"), [(4, False), (5, True)])
def test_rows_are_copied_beyond_four_unrelated_axes(operator, axes, copied):
    call = Call("cpu", operator, *[2] * axes, 8)
    call.x = reversed_axes(call.x, axes)
    assert (call.x.data_ptr() not in addresses_read(call)) == copied


@every_norm
def test_any_input_may_have_a_stride_on_its_last_axis(operator):
    call = Call("cpu", operator, 9, 8)
    expected = call.differentiate()
    for name, x in call.inputs().items():
        setattr(call, name, every_other(x))
    assert_same_bits(call.differentiate(), expected)


@every_norm
def test_an_expanded_gradient_is_the_only_copy(operator):
    call = Call("cpu", operator, 9, 8).lay_out(spaced(gap=8), "x")
    call.d_out = call.d_out.new_ones(()).expand(9, 8)
    addresses = addresses_read(call)
    assert [name for name, x in call.inputs().items() if x.data_ptr() not in addresses] == ["d_out"]


@every_norm
def test_no_rows_give_zero_parameter_gradients(operator):
    results = Call("cpu", operator, 2, 0, 8).differentiate()
    assert results["out"].shape == results["d_x"].shape == (2, 0, 8)
    assert not results["d_weight"].any()


@every_norm
@pytest.mark.parametrize(
    ("dtype", "given", "taken"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.float16, torch.float64, torch.float32),
        (torch.float64, torch.float32, torch.float64),
    ],
    ids=str,
)
def test_parameters_of_another_dtype_are_converted(operator, dtype, given, taken):
    call = Call("cpu", operator, 9, 8, dtypes=(dtype, given))
    results = call.differentiate()
    for name in {"weight", "bias"} & call.inputs().keys():
        setattr(call, name, getattr(call, name).to(taken))
    for name, expected in call.differentiate().items():
        assert results[name].dtype == (given if name in ("d_weight", "d_bias") else expected.dtype)
        assert torch.equal(results[name], expected.to(results[name].dtype))


def test_weight_and_bias_may_differ_in_dtype():
    call = Call("cpu", "poly", 9, 8, dtypes=(torch.bfloat16, torch.bfloat16))
    call.bias = call.bias.float()
    call.compare(call.differentiate())


@pytest.mark.parametrize("operator", ["add", "gated", "grouped"])
@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)],
    ids=str,
)
def test_two_inputs_promote_as_a_sum_does(operator, dtypes):
    call = Call("cpu", operator, 9, 8, dtypes=SINGLE)
    x, other, *rest = call.tensors()
    x, other = x.to(dtypes[0]), other.to(dtypes[1])
    expected = call.norm(x.float(), other.float(), *rest)
    torch.testing.assert_close(call.norm(x, other, *rest), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(9,), (9, 1)], ids=str)
def test_scores_of_any_floating_dtype_and_either_shape(dtype, shape):
    call = Call("cpu", "grouped", 9, 8, dtypes=SINGLE)
    call.scores = call.scores.bfloat16().float()
    expected = call.differentiate()
    expected["d_scores"] = expected["d_scores"].to(dtype).view(shape)
    call.scores = call.scores.to(dtype).view(shape)
    torch.testing.assert_close(call.differentiate(), expected, rtol=0, atol=0)


def test_ids_and_their_map_may_be_views():
    call = Call("cpu", "grouped", 6, 8).with_ids([2, 0, -1, 1, 2, 0], 2, expert_map=[1, -1, 0])
    routing = {"ids": reversed_axes(call.ids.view(3, 2), 2), "expert_map": every_other(call.expert_map)}
    out = ts.grouped_poly_norm(*call.tensors()[:4], call.eps, scores=call.scores, clamp=call.clamp, **routing)
    call.compare({"out": out})
