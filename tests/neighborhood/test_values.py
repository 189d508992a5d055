"""Outputs and gradients against float64, under the small windows that the warp-level kernels take."""

import math

import pytest
import torch

import tilesieve
from attention import reference
from attention.test_layouts import LAYOUTS
from neighborhood.harness import GridData
from neighborhood.windows import Grid

IMAGE = Grid((13, 19), 5, dilation=(2, 1))
GRIDS = [
    Grid((1,), 1),
    Grid((257,), 7, dilation=9),
    Grid((200,), 32, stride=5, causal=True),
    Grid((28, 28), 7),
    Grid((15, 16), 7, dilation=2),
    Grid((17, 11), (4, 6), stride=(3, 2)),
    Grid((9, 20), (1, 8), stride=(1, 8), dilation=(9, 1)),
    Grid((30, 1), (5, 1), causal=True),
    Grid((6, 9, 10), 3, causal=(True, False, False)),
    Grid((5, 7, 9), (2, 3, 4), stride=(2, 1, 3), dilation=2),
    Grid((4, 1, 33), (4, 1, 5)),
]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_windows(device, grid):
    GridData(device, grid, batch=2, heads=2).check()


@pytest.mark.parametrize("grid", GRIDS[1:], ids=str)
def test_bias_and_its_gradient(device, grid):
    GridData(device, grid, batch=2, heads=2, kv_heads=1).with_bias().check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_bias_in_its_own_dtype_and_layout(device, dtype):
    data = GridData(device, IMAGE, heads=3).with_bias(dtype)
    data.bias = data.bias.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    data.check(scale=0.05)


def test_a_bias_of_minus_infinity_hides_its_offset(device):
    data = GridData(device, IMAGE, heads=2).with_bias()
    data.bias[0, :, ::2] = data.bias[1] = -math.inf
    results = data.check()
    assert not results["d_bias"][data.bias == -math.inf].any()


def test_a_bias_too_large_for_shared_memory(device):
    GridData(device, Grid((10, 11, 13), (10, 11, 12)), size=32).with_bias().check()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("count", [0, 1, 32, 129])
def test_extra_keys(device, count, masked):
    data = GridData(device, IMAGE, batch=2, heads=4, kv_heads=2).with_extra_keys(count, masked=masked)
    data.with_bias().with_d_lse().check()


@pytest.mark.parametrize("present", [0, 0.03, 0.9])
def test_missing_keys_may_hold_nan(device, present):
    data = GridData(device, IMAGE, batch=2, heads=2).with_key_mask(present).with_d_lse()
    results = data.check()
    keyless = ~((IMAGE.entries().to(device) >= 0) & data.key_mask[:, None]).any(-1)
    assert keyless.any() == (present < 0.5)
    assert (results["lse"].mT[keyless] == -math.inf).all()
    assert not results["out"][keyless].any()
    assert not results["d_q"][keyless].any()


def test_masks_with_any_strides(device):
    data = GridData(device, IMAGE, batch=3).with_key_mask().with_extra_keys(9, masked=True)
    data.key_mask, data.extra_mask = data.key_mask.T.contiguous().T, data.extra_mask[:1].expand(3, -1)
    data.check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2)])
def test_query_heads_share_kv_heads(device, heads, kv_heads):
    GridData(device, IMAGE, batch=2, heads=heads, kv_heads=kv_heads).check()


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(torch.float16, 3, 50), (torch.float32, 12, 12), (torch.bfloat16, 80, 80), (torch.bfloat16, 320, 16)],
    ids=str,
)
def test_odd_sizes(device, dtype, size, value_size):
    GridData(device, IMAGE, heads=2, size=size, value_size=value_size, dtype=dtype).with_extra_keys(5).check()


def test_gradient_of_the_lse_alone(device):
    data = GridData(device, IMAGE, heads=2).with_bias().with_d_lse()
    data.d_out = None
    data.check()


def test_scores_in_the_hundreds(device):
    data = GridData(device, IMAGE, heads=2)
    data.q, data.k = 10 * data.q, 10 * data.k
    assert data.check()["lse"].max() > 300


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_operand_in_one_layout(device, layout):
    data = GridData(device, IMAGE, batch=2, heads=4, kv_heads=2).with_extra_keys(7)
    for name in "q", "k", "v", "extra_k", "extra_v", "d_out":
        setattr(data, name, LAYOUTS[layout](getattr(data, name)))
    data.check()


def test_a_grid_that_cannot_be_flattened_in_place(device):
    def with_axes_swapped_in_memory(q, k, v, key_mask, **options):
        q, k, v, key_mask = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, key_mask))
        return tilesieve.neighborhood_attention(q, k, v, key_mask=key_mask, **options)

    data = GridData(device, IMAGE, batch=2, heads=2).with_key_mask()
    data.compare(data.differentiate(data.attention(with_axes_swapped_in_memory)))


def test_an_empty_batch(device):
    results = GridData(device, IMAGE, batch=0, heads=2).with_bias().with_extra_keys(3).run()
    assert results["out"].shape == (0, IMAGE.tokens, 2, 32)
    assert torch.equal(results["d_bias"], torch.zeros(2, 9, 9, device=device))


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_as_long_as_its_axis_is_plain_attention(device, causal):
    data = GridData(device, Grid((150,), 150, causal=causal), heads=2)
    visible = reference.causal(150, 150, device) if causal else None
    reference.check(data.run(), data.q, data.k, data.v, visible, d_out=data.d_out)


@pytest.mark.parametrize("name", ["out", "lse", "d_q", "d_k", "d_v", "d_bias", "d_extra_v"])
def test_the_comparison_notices_one_wrong_row(name):
    data = GridData("cpu", IMAGE, heads=2, dtype=torch.bfloat16).with_bias().with_extra_keys(3)
    results = data.run()
    wrong = results[name].flatten(0, -2)
    wrong[wrong.norm(dim=-1).argmax()] *= 1.1
    with pytest.raises(AssertionError, match=name.replace("extra_", "")):
        data.compare(results)
