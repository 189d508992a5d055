"""The reference against numbers worked out from the format's definition, and its bounds against faults."""

import pytest
import torch

from moe import reference
from moe.harness import PRECISIONS, SITU, Case


def block(*values):
    return torch.tensor([*values, *[0] * (32 - len(values))]).bfloat16()


def test_codes_round_to_nearest_even_and_keep_their_sign():
    codes, scale = reference.quantize(block(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -3), 1.0)
    assert scale.tolist() == [0x38]
    assert codes[0, :10].tolist() == [7, 0, 2, 2, 4, 4, 6, 6, 8, 13]


@pytest.mark.parametrize(
    ("peak", "global_scale", "byte"),
    [(0, 1, 0x38), (0, 4, 0x48), (0.001, 1, 0), (0.00585, 1, 0), (0.006, 1, 1), (3, 2, 0x38), (1e9, 1, 0x7E)],
)
def test_block_scales(peak, global_scale, byte):
    assert reference.quantize(block(peak), global_scale)[1].tolist() == [byte]


def test_scale_values_are_those_of_pytorch():
    assert torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist() == reference.E4M3


def test_a_matrix_from_its_bytes():
    values, mask, scales = (
        torch.tensor([each], dtype=torch.uint8)
        for each in ([0x21, 0x43, 0x65, 0xF7, 0x09, 0xA0, 0x11, 0x22], [0xC3, 0x69], [0x40])
    )
    assert reference.matrix(values, mask, scales).view(4, 8).tolist() == [
        [1, 2, 3, 4, 0, 0, 0, 0],
        [0, 0, 0, 0, 6, 8, 12, -12],
        [-1, 0, 0, 0, 0, 0, 0, -2],
        [0, 0, 1, 1, 2, 2, 0, 0],
    ]


@PRECISIONS
@pytest.mark.parametrize("activation", [{}, SITU], ids=["silu", "situ"])
def test_the_bounds_are_tight(quantize, activation):
    low, high = (each.float() for each in Case("cpu", 100, quantize=quantize, **activation).bounds())
    assert 0.1 < low.std() < 10
    assert (high - low).mean() < 2**-8 * low.std()


@PRECISIONS
def test_one_wrong_weight_is_noticed(quantize):
    case = Case("cpu", 100, quantize=quantize)
    right = case.bounds()
    case.state["2.up_proj.weight_sparse_packed"][70, 33] ^= 0x07
    with pytest.raises(AssertionError, match="are wrong"):
        reference.check(case.bounds().low, right)
