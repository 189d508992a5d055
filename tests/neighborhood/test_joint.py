"""Merged attentions, and visual and text tokens together."""

import math

import pytest
import torch

import tilesieve
from attention import reference
from attention.harness import Data
from neighborhood.harness import JointData, assert_rows_close
from neighborhood.windows import Grid

VIDEO = Grid((4, 9, 10), (3, 8, 9), stride=(1, 2, 3))


@pytest.mark.parametrize("cuts", [[], [130], [0, 1, 200]], ids=str)
def test_parts_of_the_keys_merge_into_one_attention(device, cuts):
    def merged(q, k, v, _):
        pieces = zip(k.tensor_split(cuts, 1), v.tensor_split(cuts, 1), strict=True)
        parts = [tilesieve.attention(q, *piece, return_lse=True) for piece in pieces]
        return tilesieve.merge_attentions(*zip(*parts, strict=True))

    data = Data(device, 50, 260, batch=2, heads=3).with_d_lse()
    results = data.differentiate(merged)
    assert (results["out"].dtype, results["lse"].dtype) == (data.dtype, torch.float32)
    seeds = {"d_out": data.d_out, "d_lse": data.d_lse}
    assert_rows_close(results, reference.evaluate(data.q, data.k, data.v, **seeds, dtype=torch.float64))


def test_merging_over_a_grid_has_first_and_second_derivatives():
    generator = torch.Generator().manual_seed(0)
    outs, lses = (
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in [(3, 1, 2, 3, 2, 2), (3, 1, 2, 2, 3)]
    )

    def merge(outs, lses):
        return tilesieve.merge_attentions(outs.unbind(), (lses + 900).unbind())

    torch.testing.assert_close(
        merge(outs, lses)[0], torch.einsum("pbyxhd,pbhyx->byxhd", outs, lses.softmax(0))
    )
    assert torch.autograd.gradcheck(merge, (outs, lses))
    assert torch.autograd.gradgradcheck(merge, (outs, lses))


def test_parts_with_no_keys_add_nothing_and_get_no_gradient(device):
    """The first query has keys in the second part only, and the second query has none."""
    outs = torch.tensor([[0.0, 0], [5, 0]], device=device).view(2, 1, 2, 1, 1).requires_grad_()
    lses = torch.full((2, 1, 1, 2), -math.inf, device=device)
    lses[1, 0, 0, 0] = -200
    out, lse = tilesieve.merge_attentions(outs.unbind(), lses.requires_grad_().unbind())
    assert out.flatten().tolist() == [5, 0]
    assert lse.flatten().tolist() == [-200, -math.inf]
    for gradient in torch.autograd.grad(
        (out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse))
    ):
        assert gradient.flatten().tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("lengths", [None, [40, 7, 0]], ids=str)
def test_joint_attention_is_one_softmax_over_all_tokens(backend, lengths):
    data = JointData(backend, VIDEO, 40, lengths, batch=3, heads=4, kv_heads=2)
    data.compare(data.differentiate(data.attention(scale=0.1)), scale=0.1)


@pytest.mark.parametrize("text", [0, 1, 33])
def test_joint_attention_in_bfloat16_over_a_small_window(device, text):
    grid = Grid((9, 12), 3, dilation=2, causal=(True, False))
    data = JointData(device, grid, text, [text, text // 2], batch=2, heads=2, size=32, dtype=torch.bfloat16)
    data.compare(data.differentiate(data.attention()))
