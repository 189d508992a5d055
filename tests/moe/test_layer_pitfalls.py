"""Faults that users have met in other kernels for quantised experts."""

import pytest
import torch

from moe import reference
from moe.harness import PRECISIONS, Case, fp4_under_test, same, tiled_case


@PRECISIONS
def test_tokens_of_nan_and_infinity_touch_no_others(tile, quantize):
    case = tiled_case(*tile, hidden=288, inner=96, quantize=quantize)
    clean = case.run()
    case.x[1::4] = torch.nan
    case.x[3::4] = torch.inf
    assert same(case.run()[::2], clean[::2])


@pytest.mark.parametrize("quantize", [False], ids=["w4a16"])
def test_a_nan_reaches_its_own_token_in_bfloat16(backend, quantize):
    case = Case(backend, 3, quantize=quantize)
    case.x[1] = torch.nan
    assert case.run().isnan().all(dim=1).tolist() == [False, True, False]


def test_empty_experts_around_a_live_one(backend):
    Case(backend, 0).route_counts([0, 5, 0, 0]).check()


def test_blocks_of_zeros_and_blocks_too_small_for_a_scale_add_exactly_nothing(backend):
    case = Case(backend, 6)
    for key in case.state:
        if key.endswith("input_global_scale"):
            case.state[key].fill_(1)
    case.layer = case.new_layer()
    case.x[:, :64] = 0
    case.x[0] = 0
    without = case.check()
    case.x[:, 32:64] = 0.001
    assert same(case.run(), without)
    assert not without[0].any()


@pytest.mark.parametrize("scale", [2.0**-56, 2.0**56])
def test_a_dead_experts_extreme_scales_spread_no_nan(backend, scale):
    case = Case(backend, 0, experts=2).route_counts([3, 2])
    before = case.run()
    for key in case.state:
        if key.startswith("1.") and key.endswith("input_global_scale"):
            case.state[key].fill_(scale)
    out = case.run(case.new_layer())
    healthy = case.ids[:, 0] == 0
    assert same(out[healthy], before[healthy])
    assert out.isfinite().all()


@PRECISIONS
@pytest.mark.parametrize(("hidden", "inner"), [(2880, 192), (160, 224), (544, 160)])
def test_experts_after_the_first_at_ragged_widths(backend, quantize, hidden, inner):
    Case(backend, 0, experts=3, hidden=hidden, inner=inner, quantize=quantize).route_counts(
        [1, 37, 129]
    ).check()


def test_weights_beyond_2_to_the_31_bytes(gpu_backend):
    case = Case(gpu_backend, 0, experts=2800, live=[0, 2799], hidden=2048, inner=768)
    assert max(buffer.nbytes for buffer in case.layer.buffers()) > 2**31
    case.route([[2799, 1400], [0, 2799], [2799, -1]]).check()


def test_tokens_beyond_2_to_the_31_elements(gpu_backend):
    case = Case(gpu_backend, 3)
    case.x = case.x.new_empty(2**31 + 512).as_strided((3, 256), (2**30 + 64, 1)).copy_(case.x)
    case.check()


@pytest.mark.parametrize(("hidden", "inner", "repeats"), [(7168, 32, 68), (32, 7168, 135)])
def test_scratch_beyond_2_to_the_32_bytes(gpu_backend, hidden, inner, repeats):
    """The tokens repeat, so that a few rows of the reference check them all."""
    if fp4_under_test():
        pytest.skip("tokens in FP4 stay under the limit")
    case = Case(gpu_backend, 0, hidden=hidden, inner=inner)
    case.route(torch.randint(4, (61, 37), generator=case.generator))
    bounds = case.bounds()
    out = case.layer(*(each.repeat(repeats, 1) for each in case.inputs))
    assert case.ids.numel() * repeats * (2 * hidden + inner) * 2 > 2**32
    reference.check(out, bounds.map(lambda each: each.repeat(repeats, 1)))
