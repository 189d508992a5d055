"""The quantisers give exactly the format's bytes, and sfb is compared whole."""

import math

import pytest
import torch

from moe import harness, padded, reference
from moe.padded import assert_equal, assert_quantizes, int32, live, ops

ALL_BFLOAT16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
TIES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])


def neighbours(x, steps):
    """The bfloat16 numbers that many places further from zero."""
    return (x.bfloat16().view(torch.int16) + steps).short().view(torch.bfloat16)


def quantize_block(device, values, gscale=1.0):
    x = torch.tensor([[values + [0] * (32 - len(values))]], dtype=torch.bfloat16, device=device)
    b_act, sfb = ops.quant_act(x, torch.tensor([gscale], device=device), int32([1], device), 0)
    return int(sfb[0]), padded.unpack(b_act).flatten().tolist()[: len(values)]


@pytest.mark.parametrize(
    ("values", "gscale", "scale", "codes"),
    [
        pytest.param([6, *TIES.tolist()], 1, 0x38, [7, 0, 2, 2, 4, 4, 6, 6], id="ties go to even"),
        pytest.param([-6, *(-TIES).tolist()], 1, 0x38, [15, 8, 10, 10, 12, 12, 14, 14], id="negative ties"),
        pytest.param([6, -0.0, -0.1, 0.0], 1, 0x38, [7, 8, 8, 0], id="zero keeps its sign"),
        pytest.param([0.0] * 32, 1, 0x38, [0] * 32, id="a block of zeros"),
        pytest.param([0.0, -0.0], 3, 0x44, [0, 8], id="zeros store the global scale"),
        pytest.param([0.001] * 32, 1, 0, [0] * 32, id="a zero scale"),
        pytest.param([6 * 2**-10, -(2**-10)], 1, 0, [0, 8], id="the largest zero scale"),
        pytest.param([6.03125 * 2**-10], 1, 1, [5], id="the smallest scale"),
        pytest.param([18 * 2**-9, 3 * 2**-9], 1, 3, [7, 2], id="a subnormal scale"),
        pytest.param([6.375, 1], 1, 0x38, [7, 2], id="a scale ties down"),
        pytest.param([7.125, 1.25], 1, 0x3A, [7, 2], id="a scale ties up"),
        pytest.param([1e6, -3000, 448], 1, 0x7E, [7, 15, 2], id="saturation"),
        pytest.param([math.inf, -math.inf, 448], 1, 0x7E, [7, 15, 2], id="infinity"),
        pytest.param([math.nan, -math.nan, 3, -1], 1, 0x30, [7, 7, 7, 12], id="NaN is no peak"),
        pytest.param([math.nan] * 32, 1, 0x38, [7] * 32, id="only NaN"),
    ],
)
def test_blocks_worked_out_from_the_definition(device, values, gscale, scale, codes):
    assert quantize_block(device, values, float(gscale)) == (scale, codes)


@pytest.mark.parametrize("gscale", [1, 1 / 3, 2688 / 7.3, 1e-30, 1e36, math.inf])
def test_every_value_as_a_peak_and_beside_others(device, gscale):
    peaks = torch.where(torch.eye(32, dtype=torch.bool), ALL_BFLOAT16[: 2**15].view(-1, 32, 1), 0)
    shuffled = ALL_BFLOAT16[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    x = torch.cat([peaks.flatten(), ALL_BFLOAT16, shuffled]).view(1, -1, 512).to(device)
    gscale, counts = torch.tensor([float(gscale)], device=device), int32([x.shape[1]], device)
    assert_quantizes(ops.quant_act(x, gscale, counts, 0), x, gscale, live(counts, x.shape[1]))


def test_values_beside_each_tie_under_odd_global_scales(device):
    """Dividing by the scale, or any other order of the operations, would change some of these codes."""
    gscale = 0.5 + torch.rand(512, generator=torch.Generator().manual_seed(0))
    # Such a global scale brings some bfloat16 number within a float32 place of each tie.
    gscale = 1.75 * torch.tensor(reference.E4M3[0x38:0x40]).repeat(64) / gscale.bfloat16().float()
    scales = torch.tensor(reference.E4M3[0x30:0x48])
    centres = TIES * scales[:, None] / gscale[:, None, None]
    around = neighbours(centres[..., None], torch.arange(-2, 2)).flatten(-2)
    peaks = (6 * scales / gscale[:, None])[..., None].expand(-1, -1, 4).bfloat16()
    x, gscale = torch.cat([around, peaks], -1).to(device), gscale.to(device)
    counts = int32([len(scales)] * len(gscale), device)
    assert_quantizes(ops.quant_act(x, gscale, counts, 0), x, gscale, live(counts, len(scales)))


SHAPES = [
    pytest.param([2, 0, 3], 3, 96, marks=pytest.mark.sanitize, id="tiny"),
    pytest.param([0, 200, 129, 1, 0], 200, 544, id="two atoms of rows"),
    pytest.param([1, 0, 2], 2, 7168 + 32, id="long rows"),
    pytest.param([e * e % 3 for e in range(4096)], 2, 32, id="most experts"),
    pytest.param([e % 5 * 6 for e in range(300)], 24, 64, id="more rows than warps"),
    pytest.param([0, 0], 5, 64, id="no live row"),
    pytest.param([0, 0], 0, 64, id="no row"),
]


@pytest.mark.parametrize(("counts", "cap", "columns"), SHAPES)
def test_only_live_rows_are_read_or_written(device, counts, cap, columns):
    x, counts = padded.randn(device, len(counts), cap, columns), int32(counts, device)
    gscale, is_live = padded.distinct_scales(len(counts), device), live(counts, cap)
    x[~is_live] = torch.nan
    with harness.poisoned_allocations():
        b_act, sfb = ops.quant_act(x, gscale, counts, 0)
    assert_quantizes((b_act, sfb), x, gscale, is_live)
    assert (b_act[~is_live] == harness.POISON).all()


def test_a_scale_lies_where_the_formula_says(device):
    x = torch.zeros(3, 200, 544, dtype=torch.bfloat16, device=device)
    expert, row, block = 2, 167, 14
    x[expert, row, 32 * block] = 12
    _, sfb = ops.quant_act(x, torch.ones(1, device=device), int32([200] * 3, device), 0)
    at = (
        512 * ((expert * 2 + row // 128) * 5 + block // 4) + 16 * (row % 32) + 4 * (row // 32 % 4) + block % 4
    )
    assert (len(sfb), (sfb != 0x38).nonzero().tolist(), sfb[at]) == (3 * 2 * 5 * 512, [[at]], 0x40)


@pytest.mark.parametrize(
    ("tokens", "columns"), [pytest.param(3, 96, marks=pytest.mark.sanitize), (0, 64), (131, 2880)]
)
def test_rows_are_quantised_with_the_first_global_scale(device, tokens, columns):
    x, gscale = padded.randn(device, tokens, columns), padded.distinct_scales(3, device)
    with harness.poisoned_allocations():
        results = ops.quant_rows(x, gscale)
    for actual, expected in zip(results, padded.quantize(x[None], gscale[:1]), strict=True):
        assert_equal(actual, expected[0])


def silu(gate):
    return (gate.float() / (1 + (-gate.float()).exp())).bfloat16()


def activate(gate, up, gscale, counts, **options):
    return ops.silu_mul_quant_act(torch.cat([gate, up], -1), gscale, counts, 0, **options)


@pytest.mark.parametrize(("counts", "cap", "columns"), SHAPES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_are_found_in_both_orders(device, counts, cap, columns, interleaved):
    gate, up = (padded.randn(device, len(counts), cap, columns, seed=seed) for seed in (1, 2))
    counts, gscale = int32(counts, device), padded.distinct_scales(len(counts), device)
    halves = [each.unflatten(-1, (-1, 32 if interleaved else columns)) for each in (gate, up)]
    with harness.poisoned_allocations():
        actual = ops.silu_mul_quant_act(torch.cat(halves, -1).flatten(-2), gscale, counts, 0, interleaved)
    assert_quantizes(actual, silu(gate) * up, gscale, live(counts, cap))


def test_silu_of_every_gate_is_right_to_the_last_bit(device):
    """Each gate has a block, whose ups bring its products to either side of every tie."""
    gates = ALL_BFLOAT16.to(device)[:, None]
    centres = (TIES.to(device).double() / silu(gates).double()).nan_to_num(1).clamp(-3e38, 3e38)
    ups = neighbours(centres[..., None], torch.arange(-1, 3, device=device)).flatten(-2)
    # The last four products are 32 * 0.1875 = 6, which holds the scale at 1.
    gate = torch.cat([gates.expand(-1, 28), gates.new_full((2**16, 4), 32)], -1).view(1, -1, 512)
    up = torch.cat([ups, gates.new_full((2**16, 4), 0.1875)], -1).view(1, -1, 512)
    gscale, counts = torch.ones(1, device=device), int32([gate.shape[1]], device)
    assert_quantizes(activate(gate, up, gscale, counts), silu(gate) * up, gscale, live(counts, gate.shape[1]))

    def codes(results):
        return reference.nearest((results * ups).abs().double(), reference.E2M1)

    reachable = (silu(gates).abs() >= 2**-126) & (gates < 2.0**124)  # by ups of full precision
    for step in (-1, 1):
        assert (codes(neighbours(silu(gates), step)) != codes(silu(gates))).any(-1)[reachable[:, 0]].all()


@pytest.mark.parametrize(("beta", "linear_beta"), [(4.0, 25.0), (0.7, -1.0), (3.0, 0.0)])
def test_situ(device, beta, linear_beta):
    """Where the last bits of tanh cannot tip a rounding, the bytes are exact."""
    gate, up = (padded.randn(device, 2, 64, 512, seed=seed) for seed in (1, 2))
    gate, up = gate.clamp(min=-4), 8 * up
    gscale, counts = padded.distinct_scales(2, device), int32([64, 64], device)
    b_act, sfb = activate(gate, up, gscale, counts, activation="situ", beta=beta, linear_beta=linear_beta)

    ends = reference.situ_times(gate.double(), up.double(), beta, max(linear_beta, 0))
    (codes, scales), (other_codes, other_scales) = (padded.quantize(end, gscale) for end in ends)
    certain = (scales == other_scales) & (codes == other_codes).unflatten(-1, (-1, 16)).all(-1)
    assert certain.float().mean() > 0.99
    assert_equal(*(each.unflatten(-1, (-1, 16))[certain] for each in (b_act, codes)))
    swizzled = [padded.swizzle(each, live(counts, 64)) for each in (scales, other_scales)]
    assert ((sfb == swizzled[0]) | (sfb == swizzled[1])).all()


def test_situ_rounds_only_its_product(device):
    """Large gates give exactly beta, which bfloat16 does not hold."""
    gate = torch.full((1, 1, 32), 1000, dtype=torch.bfloat16, device=device)
    up = torch.tensor([4.78125, 1.9921875, 0.6015625, 0.59765625] * 8).bfloat16().to(device).view(1, 1, 32)
    gscale, counts = torch.ones(1, device=device), int32([1], device)
    beta = 1.2535
    exact, early = (up.float() * beta).bfloat16(), up * torch.tensor(beta).bfloat16()
    assert not torch.equal(padded.quantize(exact, gscale)[0], padded.quantize(early, gscale)[0])
    assert_quantizes(
        activate(gate, up, gscale, counts, activation="situ", beta=beta), exact, gscale, live(counts, 1)
    )
