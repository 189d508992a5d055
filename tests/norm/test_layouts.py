"""Tensors that are not contiguous, or not aligned. The gaps hold NaN, and must keep it."""

import pytest
import torch

from norm.harness import (
    CLUSTER,
    LANES,
    OPERATORS,
    ROW_INPUTS,
    ROW_RESULTS,
    STREAMED,
    WARPS,
    Data,
    spaced,
    strided,
)

each_operator = pytest.mark.parametrize("operator", OPERATORS)
ROW_TENSORS = *ROW_INPUTS, *ROW_RESULTS


@each_operator
@pytest.mark.parametrize("width", [LANES, WARPS, CLUSTER])
def test_each_tensor_with_a_row_stride_of_its_own(device, operator, width):
    data = Data(device, operator, 9, width)
    for index, name in enumerate(ROW_TENSORS):
        data.lay_out(spaced(gap=8 * (index + 1)), name)
    data.check()


@pytest.mark.parametrize("operator", ["gated", "grouped"])
def test_the_halves_of_a_gate_and_up_tensor(device, operator):
    data = Data(device, operator, 3, 11, 1280)
    data.x, data.mul = torch.cat([data.x, data.mul], -1).chunk(2, -1)
    data.lay_out(spaced(gap=1280), "d_x").lay_out(spaced(start=1280, gap=1280), "d_mul").check()


@pytest.mark.parametrize(
    ("operator", "width", "dtypes", "elements"),
    [
        *(("add", LANES, (torch.bfloat16, torch.float32), elements) for elements in (4, 2, 1)),
        *(("add", WARPS, (torch.float16, torch.float16), elements) for elements in (4, 2, 1)),
        *(("add", LANES, (torch.float32, torch.float32), elements) for elements in (2, 1)),
        *(("grouped", LANES, (torch.bfloat16, torch.bfloat16), elements) for elements in (4, 2, 1)),
    ],
    ids=str,
)
def test_any_one_tensor_can_narrow_the_accesses(device, operator, width, dtypes, elements):
    """Its start or its stride is a multiple of so many elements, and of no more."""
    tensors = {"add": ("residual", "d_sum", "sum"), "grouped": ("mul", "d_mul")}[operator]
    tensors += "x", "d_out", "out", "d_x"
    parameters = "weight", "d_weight", *(("bias", "d_bias", "scores", "d_scores") if "mul" in tensors else ())
    for layout, names in (spaced(start=elements), tensors + parameters), (spaced(gap=elements), tensors):
        for name in names:
            Data(device, operator, 5, width, dtypes=dtypes).lay_out(layout, name).check()


def test_a_misaligned_stride_on_an_inner_axis(device):
    data = Data(device, "add", 3, 4, LANES, dtypes=(torch.bfloat16, torch.float32))
    data.lay_out(strided(1024, LANES + 1, 1), "x", "d_x").check()


@each_operator
@pytest.mark.parametrize("width", [LANES, WARPS])
def test_four_leading_axes_with_unrelated_strides(device, operator, width):
    pitch = width + 8
    data = Data(device, operator, 2, 3, 1, 5, 3, width)
    data.lay_out(strided(pitch, 2 * pitch, 8, 6 * pitch, 30 * pitch, 1), "x", "d_x")
    data.lay_out(strided(100 * pitch, 25 * pitch, 0, 4 * pitch, pitch, 1), "residual", "mul", "d_out", "out")
    data.check()


@pytest.mark.parametrize("width", [128, CLUSTER, STREAMED])
def test_some_heads_cut_from_packed_qkv(device, width):
    data = Data(device, "rms", 2, 2, width)
    data.lay_out(strided(3 * width, width, 1), "x").check()


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        ("rms", "x"),
        ("rms", "d_out"),
        ("add", "residual"),
        ("add", "d_sum"),
        ("poly", "d_out"),
        ("gated", "mul"),
    ],
)
def test_broadcast_rows(device, operator, name):
    for shared in (slice(1),), (slice(None), slice(1)), (slice(1), slice(1)):
        data = Data(device, operator, 3, 7, LANES)
        setattr(data, name, getattr(data, name)[shared].expand(data.shape))
        data.check()


@each_operator
def test_a_single_column_with_any_stride(device, operator):
    Data(device, operator, 37, 1).lay_out(strided(3, 5), *ROW_TENSORS).check()
