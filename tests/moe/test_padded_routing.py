"""The plan, the scatters and the combination."""

import pytest
import torch

from moe import harness, padded
from moe.padded import assert_equal, assert_quantizes, int32, live, ops


class Routing:
    """Random ids, with duplicates, -1 and other ranks' experts among them, and their plan."""

    def __init__(self, device, tokens, top_k, first, experts, cap, dtype=torch.int32):
        generator = torch.Generator().manual_seed(tokens)
        self.ids = torch.randint(-1, first + experts + 2, (tokens, top_k), generator=generator).to(
            device, dtype
        )
        self.weights = torch.randn(tokens, top_k, generator=generator).to(device)
        self.first, self.experts, self.cap = first, experts, cap
        with harness.poisoned_allocations():
            plan = ops.dispatch_plan(self.ids, first, experts, cap)
        self.counts, self.route_dest, self.src_tok, self.src_route = plan
        self.gscale, self.is_live = padded.distinct_scales(experts, device), live(self.counts, cap)
        self.kept = (self.route_dest.flatten() >= 0).nonzero().flatten()
        self.rows = self.route_dest.flatten()[self.kept].long()
        self.flat_tok = torch.arange(tokens, device=device).repeat_interleave(top_k)
        self.dest_global = torch.where(self.route_dest < 0, experts * cap, self.route_dest).flatten().long()

    def scattered(self, routed):
        """[E, cap, K] from [T, top_k, K]; NaN in the padding."""
        rows = routed.new_full((self.experts * self.cap, routed.shape[-1]), torch.nan)
        rows[self.rows] = routed.flatten(0, 1)[self.kept]
        return rows.unflatten(0, (self.experts, self.cap))


ROUTINGS = pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((5, 2, 1, 3, 2), marks=pytest.mark.sanitize, id="tiny"),
        pytest.param((1, 8, 0, 128, 1), id="one token"),
        pytest.param((150, 6, 40, 8, 150), id="one rank of several"),
        pytest.param((1100, 8, 0, 16, 140), id="over capacity"),
        pytest.param((300, 3, 0, 4096, 1), id="most experts"),
        pytest.param((0, 2, 0, 4, 3), id="no tokens"),
        pytest.param((0, 2, 0, 4, 0), id="no tokens and no capacity"),
    ],
)


@ROUTINGS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_routes_get_their_rows_in_order(device, sizes, dtype):
    routing = Routing(device, *sizes, dtype)
    counts, route_dest = padded.plan(routing.ids, *sizes[2:])
    assert_equal(routing.counts, counts)
    assert_equal(routing.route_dest, route_dest)
    assert_equal(routing.src_route[routing.rows], routing.kept.int())
    assert_equal(routing.src_tok[routing.rows], routing.flat_tok[routing.kept].int())


def test_ids_beyond_32_bits_name_no_expert(device):
    ids = torch.tensor([[2**32, 1], [1 - 2**32, 2**62]], device=device)
    assert ops.dispatch_plan(ids, 0, 2, 2)[1].tolist() == [[-1, 2], [-1, -1]]


@ROUTINGS
@pytest.mark.parametrize("weighted", [False, True])
def test_both_scatters_quantise_each_kept_route(device, sizes, weighted):
    routing = Routing(device, *sizes)
    a1 = padded.randn(device, sizes[0], 160)
    factors = routing.weights if weighted else torch.ones_like(routing.weights)
    expected = routing.scattered(a1[:, None] * factors.bfloat16()[..., None])
    others = routing.weights.flatten() if weighted else None, routing.gscale, routing.counts, routing.cap
    for operator, lists in [
        (ops.scatter_quant_act_planned, (routing.src_tok, routing.src_route)),
        (ops.scatter_quant_act, (routing.flat_tok, routing.dest_global)),
    ]:
        with harness.poisoned_allocations():
            actual = operator(a1, *lists, *others)
        assert_quantizes(actual, expected, routing.gscale, routing.is_live)


def test_the_listed_scatter_takes_only_its_length_from_the_counts(device):
    a1, gscale = padded.randn(device, 2, 64), padded.distinct_scales(2, device)
    flat_tok, dest_global = torch.tensor([[1, 0, 99], [5, 1, 6]], device=device)
    actual = ops.scatter_quant_act(a1, flat_tok, dest_global, None, gscale, int32([0, 0], device), 3)
    is_live = torch.tensor([[False, True, False], [False, False, True]], device=device)
    assert_quantizes(actual, a1[:, None].expand(2, 3, 64), gscale, is_live)


@ROUTINGS
@pytest.mark.parametrize("columns", [96, 4096 + 64])
def test_codes_are_scattered_as_they_are(device, sizes, columns):
    routing = Routing(device, *sizes)
    if columns > 96 and routing.experts > 16:
        routing = Routing(device, *sizes[:3], 5, sizes[4])  # sfb has 128 rows for each expert
    a1, gscale = padded.randn(device, sizes[0], columns), torch.tensor([1.7], device=device)
    plan = routing.counts, routing.cap
    quantised = ops.quant_rows(a1, gscale)
    with harness.poisoned_allocations():
        actual = ops.scatter_fp4_planned(*quantised, routing.src_tok, *plan)
    expected = ops.scatter_quant_act_planned(a1, routing.src_tok, routing.src_route, None, gscale, *plan)
    padded.assert_same_rows(actual, expected, routing.is_live)


@ROUTINGS
@pytest.mark.parametrize("weighted", [False, True])
def test_finalize_adds_rounded_products_in_order(device, sizes, weighted):
    routing = Routing(device, *sizes)
    routed = padded.randn(device, *sizes[:2], 288)[..., :264]
    fused = routing.scattered(routed)
    out = routed.new_full((sizes[0], 264), torch.nan)
    weights = routing.weights if weighted else None
    ops.moe_finalize(out, fused if weighted else fused.flatten(0, 1), routing.route_dest, weights)

    terms = routed * routing.weights.bfloat16()[..., None] if weighted else routed
    total = torch.zeros_like(out, dtype=torch.float32)
    for term in torch.where(routing.route_dest[..., None] >= 0, terms, 0).unbind(1):
        total += term
    assert harness.same(out, total.bfloat16())


WILD = [-1, 3, 2**31 - 1, -(2**31)]  # for three tokens or weights


@pytest.mark.sanitize
@pytest.mark.parametrize("debug_switch", [False], indirect=True)
def test_wild_values_skip_their_rows(device, debug_switch):
    a1, gscale = padded.randn(device, 3, 64), torch.ones(1, device=device)
    wild, tame, counts = int32([*WILD, 1], device), int32([1] * 5, device), int32([5], device)
    is_live, ones = (wild == 1)[None], torch.ones(5, device=device)
    rows = torch.tensor([-1, 6, 2**32, -(2**63), 4], device=device)
    results = [
        ops.scatter_quant_act_planned(a1, wild, tame, None, gscale, counts, 5),
        ops.scatter_quant_act_planned(a1, tame, wild, ones[:3], gscale, counts, 5),
        ops.scatter_fp4_planned(*ops.quant_rows(a1, gscale), wild, counts, 5),
        ops.scatter_quant_act(a1, wild.long(), torch.arange(5, device=device), ones, gscale, counts, 5),
        ops.scatter_quant_act(a1, tame.long(), rows, ones, gscale, counts, 5),
    ]
    for result in results:
        assert_quantizes(result, a1[1].expand(1, 5, 64), gscale, is_live)
    out = torch.empty_like(a1[:1])
    ops.moe_finalize(out, a1, wild[None], None)
    assert_equal(out[0], a1[1])


@pytest.mark.sanitize
@pytest.mark.parametrize("debug_switch", [False], indirect=True)
def test_wild_counts_are_clamped(backend, debug_switch):
    product = padded.Product(backend, [0, 3, 3, 0])
    expected, is_live = product.run(), live(product.counts, 3)
    product.counts = int32([-1, 4, 2**31 - 1, -(2**31)], backend)
    assert_quantizes(
        ops.quant_act(product.x, product.gscale, product.counts, 0), product.x, product.gscale, is_live
    )
    assert_equal(product.run(), expected)


def test_the_debug_switch_names_wild_values(device, debug_switch):
    a1, gscale = padded.randn(device, 3, 64), torch.ones(1, device=device)
    wild, tame, weights = int32([0, 99, 0, 7], device), int32([0, 1, 2, 3], device) % 3, gscale.repeat(4)
    counts = int32([1, 2], device)  # so entry 1 is never read
    skipping = torch.tensor([0, 4, 2, 3], device=device)
    calls = {
        r"expert_num_tokens\[1\] is 2, but must be from 0 to 1": lambda: ops.quant_act(
            a1[:2, None], gscale, counts, 0
        ),
        r"src_tok\[3\] is 7, but must be from 0 to 2": lambda: ops.scatter_fp4_planned(
            *ops.quant_rows(a1, gscale), wild, counts, 2
        ),
        r"src_route\[3\] is 7, but must be from 0 to 3": lambda: ops.scatter_quant_act_planned(
            a1, tame, wild, weights, gscale, counts, 2
        ),
        r"flat_tok\[3\] is 7, but must be from 0 to 2": lambda: ops.scatter_quant_act(
            a1, wild.long(), skipping, None, gscale, counts, 2
        ),
        r"dest_global\[1\] is 99, but must be from 0 to 4": lambda: ops.scatter_quant_act(
            a1, tame.long(), wild.long(), None, gscale, counts, 2
        ),
        r"route_dest\[1\] is 99, but must be from -1 to 2": lambda: ops.moe_finalize(
            torch.empty_like(a1[:1]), a1, wild[None], None
        ),
    }
    for message, call in calls.items():
        with pytest.raises(RuntimeError, match=message):
            call()
