"""PolyNorm with experts, scores and a clamp."""

import math

import pytest
import torch

from norm.harness import CLUSTER, LANES, ROW_INPUTS, STREAMED, WARPS, Data, assert_same_bits

each_integer = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
unchecked = pytest.mark.parametrize("debug_switch", [False], indirect=True)


def poison_rows_without_an_expert(data):
    for name in data.inputs().keys() & {*ROW_INPUTS, "scores"}:
        getattr(data, name)[data.experts < 0] = math.nan
    return data


@each_integer
@pytest.mark.parametrize("first_expert", [0, 3])
@pytest.mark.parametrize(
    "counts",
    [[50], [1] * 50, [0, 0, 7, 0, 1, 30, 0, 0, 12, 0], [3, 20], [0, 0], []],
    ids=lambda c: str(c[:10]),
)
def test_groups(device, counts, first_expert, dtype):
    data = Data(device, "grouped", 50, LANES).with_groups(counts, first_expert=first_expert, dtype=dtype)
    poison_rows_without_an_expert(data).check()


def test_hundreds_of_experts_and_one_with_thousands_of_rows(device):
    counts = [5000 if group == 100 else group * 7 % 11 for group in range(384)]
    Data(device, "grouped", sum(counts) + 77, 32).with_groups(counts).check()


@pytest.mark.parametrize("operator", ["poly", "gated", "grouped"])
@pytest.mark.parametrize("width", [8, WARPS, CLUSTER])
def test_padding_rows_that_hold_nan(device, operator, width):
    data = Data(device, operator, 11, width).with_groups([2, 3]).with_scores()
    poison_rows_without_an_expert(data).check()


def test_a_streamed_padding_row_that_holds_nan(device):
    poison_rows_without_an_expert(Data(device, "grouped", 2, STREAMED).with_groups([1])).check()


@pytest.mark.parametrize("operator", ["poly", "gated"])
@pytest.mark.parametrize("feature", ["groups", "scores", "clamp"])
def test_each_feature_alone(device, operator, feature):
    data = Data(device, operator, 3, 11, LANES)
    if feature == "groups":
        data.with_groups([4, 20, 6])
    elif feature == "scores":
        data.put("scores", data.randn(3, 11, 1))
    else:
        data.clamp = 1.5
    data.check()


def test_a_clamp_that_nothing_reaches(device):
    data = Data(device, "grouped", 37, LANES)
    data.clamp = 1e300
    data.check()


def test_gradients_pass_at_the_clamp_and_stop_beyond_it(device):
    data = Data(device, "grouped", 2, LANES).with_groups([2])
    edges = torch.tensor([2.0, -2.0, 2.125, -2.125])
    data.x[:, :4] = edges.to(device)
    data.mul[:, 4:8] = edges.to(device)
    data.d_out.fill_(1)
    data.scores.fill_(1 / 64)  # keeps the result off the clamp
    results = data.check()
    assert (results["d_x"][:, :4] != 0).tolist() == 2 * [[True, True, False, False]]
    assert (results["d_mul"][:, 4:8] != 0).tolist() == 2 * [[True, True, False, False]]

    # The result is now exactly twice mul.
    data.weight.zero_()
    data.bias.fill_(2)
    data.scores.fill_(1)
    data.mul[:, 4:8] /= 2
    results = data.run()
    assert results["out"][:, 4:8].tolist() == 2 * [[2, -2, 2, -2]]
    assert results["d_mul"][:, 4:8].tolist() == 2 * [[2, 2, 0, 0]]


def test_the_clamp_keeps_nan_and_limits_infinity(device):
    data = Data(device, "grouped", 4, LANES).with_groups([4])
    data.d_out = None
    data.x[2, 9], data.mul[3, 9] = math.inf, -math.inf
    expected = data.check()["out"]
    data.x[0, 5] = data.mul[1, 7] = expected[0] = expected[1, 7] = math.nan
    torch.testing.assert_close(data.run()["out"], expected, rtol=0, atol=0, equal_nan=True)


@each_integer
@pytest.mark.parametrize("expert_map", [None, [-1, 4, -1, 0, 2]], ids=str)
@pytest.mark.parametrize("width", [LANES, WARPS, CLUSTER])
def test_unsorted_ids(device, width, expert_map, dtype):
    ids = [3, 0, -1, 4, 4, 1, 2, -7, 0, 3, 1, -1]
    data = Data(device, "grouped", 12, width).with_ids(ids, 5, expert_map=expert_map, dtype=dtype)
    data.ids = data.ids.view(4, 3)
    poison_rows_without_an_expert(data).check()


def test_ids_of_no_rows_and_an_empty_map(device):
    Data(device, "grouped", 0, LANES).with_ids([], 5).check()
    Data(device, "grouped", 2, LANES).with_ids([-1, -1], 5, expert_map=[]).check()


@pytest.mark.parametrize("by_ids", [False, True])
@pytest.mark.parametrize("width", [LANES, CLUSTER])
def test_rows_without_an_expert_can_be_left_alone(device, width, by_ids):
    data = Data(device, "grouped", 6, width).with_groups([1, 3])
    if by_ids:
        data.with_ids([1, -1, 0, 0, -1, 2], 3)
    expected = data.check()
    data.write_zeros = False
    results = data.run()
    absent = data.experts < 0
    assert results["out"][absent].isnan().all()
    results["out"][absent] = 0
    assert_same_bits(results, expected)  # the backward pass writes its zeros regardless


@unchecked
@each_integer
@pytest.mark.parametrize("width", [LANES, WARPS])
def test_wild_offsets_stay_in_bounds(device, width, dtype, debug_switch):
    """NaN lies around every tensor, so a stray read would show."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    data = Data(device, "grouped", 37, width).with_groups([1, 1, 1, 1])
    for offsets in [30, 10, 20, 5], [-5, 100, 3, high], [high, low, high, 38], [9, 20, 30, low], [high] * 4:
        data.offsets = torch.tensor(offsets, dtype=dtype, device=device)
        for name, result in data.run().items():
            assert result.isfinite().all(), f"{name} with offsets {offsets}"


@unchecked
@each_integer
@pytest.mark.parametrize("mapped", [False, True])
def test_wild_ids_have_no_expert(device, mapped, dtype, debug_switch):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    wild = [3, 5, low, high, min(2**32 + 1, high)]  # the last would be 1 if it were cut to 32 bits
    expert_map = [2, *wild] if mapped else None
    Data(device, "grouped", 12, LANES).with_ids(
        [*range(7), *wild], 3, expert_map=expert_map, dtype=dtype
    ).check()


@each_integer
def test_the_debug_switch_names_the_fault(device, dtype, debug_switch):
    def refused(data, message):
        with pytest.raises(ValueError, match=message):
            data.launch()

    def data():
        return Data(device, "grouped", 4, LANES)

    refused(data().with_groups([3, -1], dtype=dtype), r"offsets\[1\] is 2, but must be from 3")
    refused(data().with_groups([-1, 2], dtype=dtype), r"offsets\[0\] is -1, but must be from 0")
    refused(data().with_groups([1, 4], dtype=dtype), r"offsets\[1\] is 5, .* number of rows, 4")
    refused(data().with_ids([0, -1, 3, 1], 3, dtype=dtype), "entry 2 of ids is 3, but must be below 3")
    refused(
        data().with_ids([0, 2, 0, 1], 3, expert_map=[1, 0], dtype=dtype),
        "entry 1 of ids is 2, but must be below 2",
    )
    refused(
        data().with_ids([0, 1, 0, 1], 3, expert_map=[-1, 3], dtype=dtype),
        "entry 1 of expert_map is 3, but must be below 3",
    )
