"""Every operator, both ways, over widths, numbers of rows and ranges of values."""

import itertools
import math

import pytest
import torch

from norm.harness import (
    CLUSTER,
    LANES,
    OPERATORS,
    ROW_INPUTS,
    ROW_RESULTS,
    STREAMED,
    TEAM_WIDTHS,
    WARPS,
    Data,
    assert_same_bits,
)

each_operator = pytest.mark.parametrize("operator", OPERATORS)
BF16, FP16, FP32 = ((dtype, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32))


def a_few_rows(width):
    return 37 if width <= 4096 else 9 if width <= 20000 else 2


@each_operator
@pytest.mark.parametrize(
    "widths",
    [
        (8, 32),
        *((narrower + 8, widest) for narrower, widest in itertools.pairwise(TEAM_WIDTHS[:8])),
        (1288, 3584, 4096, 13824, 16384),
        (16392, 65536),
        (262144,),
        (STREAMED,),
    ],
    ids=str,
)
def test_every_team_nearly_empty_and_full(device, operator, widths):
    for width in widths:
        Data(device, operator, a_few_rows(width), width).check()


@each_operator
def test_the_narrowest_rows(device, operator):
    for width in 1, 3, 7, 31:
        Data(device, operator, 83, width).check()


@pytest.mark.parametrize("operator", ["add", "grouped"])
@pytest.mark.parametrize("width", [1279, 4099, CLUSTER + 2, STREAMED + 1])
def test_widths_of_no_whole_number_of_vectors(device, operator, width):
    Data(device, operator, a_few_rows(width), width).check()


@each_operator
@pytest.mark.parametrize("width", [LANES, WARPS, CLUSTER])
def test_one_row_and_none(device, operator, width):
    for leading in (), (1,), (0,), (3, 0):
        Data(device, operator, *leading, width).check()


@each_operator
@pytest.mark.parametrize(("rows", "width"), [(43001, 128), (2203, 4096), (301, CLUSTER)])
def test_many_rows(device, operator, rows, width):
    """Persistent blocks go round more often than they have stages. The CPU needs only a few chunks."""
    data = Data(device, operator, rows if device == "cuda" else rows // 12, width)
    assert_same_bits(data.check(), data.run())


@pytest.mark.gpu
def test_more_streamed_rows_than_blocks():
    Data("cuda", "add", 140, 262144, dtypes=FP32).check()


@pytest.mark.parametrize("rows", [4096, 4097, 20000])
def test_poly_norms_terms_in_one_step_and_in_two(device, rows):
    Data(device, "poly", rows, 8).check()


@pytest.mark.parametrize("operator", ["rms", "add", "poly", "grouped"])
@pytest.mark.parametrize("width", [LANES, WARPS, CLUSTER])
def test_frozen_parameters(device, operator, width):
    data = Data(device, operator, a_few_rows(width), width)
    data.learns = False
    data.check()


@pytest.mark.parametrize("operator", ["rms", "add"])
@pytest.mark.parametrize("width", [LANES, WARPS, STREAMED])
def test_no_weight(device, operator, width):
    data = Data(device, operator, a_few_rows(width), width)
    data.weight = None
    data.check()


def test_a_sum_that_has_no_gradient(device):
    data = Data(device, "add", 37, WARPS)
    data.d_sum = None
    data.check()


@each_operator
@pytest.mark.parametrize("eps", [1e-6, 0.5])
def test_rows_that_eps_outweighs(device, operator, eps):
    data = Data(device, operator, 37, LANES)
    data.eps = eps
    sizes = torch.logspace(-4, 0, 37)[:, None].index_fill(0, torch.tensor(5), 0)
    for name in data.inputs().keys() & {"x", "residual"}:
        data.put(name, data.randn(37, LANES) * sizes)
    data.check()


@pytest.mark.parametrize(
    ("operator", "width", "dtypes"),
    [
        ("rms", 1280, BF16),
        ("poly", 1280, FP32),
        ("grouped", 1280, BF16),
        ("poly", 262144, FP32),
    ],
    ids=str,
)
def test_values_of_a_million_with_tiny_and_large_gradients(device, operator, width, dtypes):
    data = Data(device, operator, 4, width, dtypes=dtypes)
    x = data.randn(4, width).tanh() * 1e6
    x[0] = x[0] / 100 + x[0].sign() * 0.99e6  # the largest sums
    x[1, 1:] *= 1e-6  # one outlier
    data.put("x", x)
    if operator == "grouped":
        data.clamp = 1e6
        data.put("mul", data.randn(4, width) * 5e5)
    for size in 1e-12, 1e8:
        data.put("d_out", data.randn(4, width) * size)
        data.check()


@pytest.mark.parametrize("operator", ["rms", "gated"])
def test_float16_whose_powers_overflow_it(device, operator):
    data = Data(device, operator, 9, LANES, dtypes=FP16)
    data.put("x", (data.randn(9, LANES) * 3e4).clamp(-65504, 65504))
    data.check()


@each_operator
@pytest.mark.parametrize("width", [8, LANES, WARPS, CLUSTER])
def test_a_row_owes_nothing_to_the_others(device, operator, width):
    def row_of(results, row):
        return {name: results[name][row] for name in results.keys() & {*ROW_RESULTS, "d_scores"}}

    data = Data(device, operator, 9, width)
    expected = row_of(data.run(), 5)

    per_row = data.inputs().keys() & {*ROW_INPUTS, "scores"}
    for name in per_row:
        getattr(data, name)[:5] = math.nan
        getattr(data, name)[6:] = math.inf
    assert_same_bits(row_of(data.run(), 5), expected)

    data.shape = 1, width
    for name in per_row:
        data.put(name, getattr(data, name)[5:6])
    if data.offsets is not None:
        data.offsets = (data.offsets - 5).clamp(0, 1)
    assert_same_bits(row_of(data.run(), 0), expected)
