"""Faults that users have reported in other grouped FP4 kernels, through torch.ops.paired_nvfp4."""

import pytest
import torch

from moe import harness, padded, reference
from moe.padded import Product, assert_equal, int32, live, ops
from tilesieve._native import library


def poison_padding(product):
    is_live = live(product.counts, product.cap)
    b_act, sfb = product.tokens
    unused = padded.swizzle(b_act.new_zeros(*is_live.shape, product.k // 32), is_live) != 0
    return b_act.masked_fill(~is_live[..., None], 0xFF), sfb.masked_fill(unused, 0x7F)


def test_nan_in_padding_leaves_live_rows_alone(backend):
    product = Product(backend, [1] * 8, k=256, cap=64)

    def run(filling, poisoned):
        product.x[:, 1:] = filling
        product.tokens = quantised = ops.quant_act(product.x, product.gscale, product.counts, 0)
        if poisoned:
            product.tokens = poison_padding(product)
        return quantised, product.run_fused(), product.run()

    *clean, clean_out = run(0, poisoned=False)
    *dirty, dirty_out = run(torch.nan, poisoned=True)
    for actual, expected in zip(dirty, clean, strict=True):
        padded.assert_same_rows(actual, expected, live(product.counts, 64))
    assert_equal(dirty_out, clean_out)
    product.check(dirty_out)


def test_a_graph_follows_shrinking_counts(gpu_backend):
    product = Product(gpu_backend, [64] * 8, k=256)

    def run():
        product.tokens = ops.quant_act(product.x, product.gscale, product.counts, 0)
        return product.run_fused(), product.run()

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fused, out = run()
    for count in (64, 37, 8, 1, 0):
        product.counts.fill_(count)
        product.x[:, count:] = 0
        expected_fused, expected_out = run()
        product.x[:, count:] = torch.nan
        graph.replay()
        padded.assert_same_rows(fused, expected_fused, live(product.counts, 64))
        assert_equal(out, expected_out)
        product.check(out)


def test_a_graph_of_the_layer_follows_its_routes(gpu_backend):
    case = padded.shared_scale_case(gpu_backend, 40)
    layer = padded.Layer(case)
    layer(*case.inputs, cap=40)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*case.inputs, cap=40)
    for tokens in (40, 9, 0):
        case.ids[tokens:] = -1
        graph.replay()
        reference.check(out, case.bounds())


def test_expert_id_minus_one_adds_nothing(backend):
    case = padded.shared_scale_case(backend, 3).route([[0, -1], [-1, -1], [3, 7]])
    counts, route_dest, _, _ = ops.dispatch_plan(case.ids, 0, 4, 3)
    assert (counts.tolist(), route_dest.tolist()) == ([1, 0, 0, 1], [[0, -1], [-1, -1], [9, -1]])
    case.weights[route_dest < 0] = torch.nan
    out = padded.Layer(case)(*case.inputs, cap=3)
    reference.check(out, case.bounds())
    assert harness.same(out[1], torch.zeros_like(out[1]))


@pytest.mark.parametrize("cap", [0, 4])
def test_an_empty_batch_passes_through_the_layer(backend, cap):
    case = padded.shared_scale_case(backend, 0)
    assert padded.Layer(case)(*case.inputs, cap=cap).shape == (0, 256)
    assert ops.dispatch_plan(case.ids, 0, 4, cap)[0].tolist() == [0] * 4


@pytest.mark.parametrize("counts", [[0, 0, 0, 0], [0, 5, 0, 0]], ids=str)
def test_empty_experts_keep_the_sentinel(backend, counts):
    product = Product(backend, counts, cap=8)
    product.check(product.run())


def test_the_infinite_scale_of_a_dead_expert_harms_no_other(backend):
    product = Product(backend, [3, 0])
    product.gscale, product.alphas = torch.tensor([[1, torch.inf], [1, 0]], device=backend)
    product.tokens = ops.quant_act(product.x, product.gscale, product.counts, 0)
    out = product.run()
    product.check(out)
    unfused = ops.silu_mul_quant_act(out, product.gscale[:1], product.counts, 0, True)
    padded.assert_same_rows(product.run_fused(), unfused, live(product.counts, 3))


def test_blocks_of_zeros_and_of_tiny_values_contribute_exactly_zero(backend):
    product = Product(backend, [1], k=64)
    x = torch.tensor([[[0] * 32 + [0.001] * 32]], dtype=torch.bfloat16, device=backend)
    product.tokens = b_act, sfb = ops.quant_act(x, torch.ones(1, device=backend), product.counts, 0)
    assert (sfb[:2].tolist(), b_act.count_nonzero(), product.run().count_nonzero()) == ([0x38, 0], 0, 0)


@pytest.mark.parametrize(("features", "k"), [(2880, 192), (200, 160), (320, 544)])
def test_shapes_that_fit_no_tile(backend, features, k):
    product = Product(backend, [1, 37, 129], features, k)
    product.check(product.run())


def on_both_gpu_kernels(check):
    """In one test, so that only one worker holds the gigabytes."""
    before = library().warp_level_forced()
    try:
        for forced in (before, True):
            library().set_warp_level_forced(forced)
            check()
    finally:
        library().set_warp_level_forced(before)
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_activations_past_2_to_the_31_elements():
    experts, cap, hidden, count = 40, 8192, 7168, 5
    alone = Product("cuda", [count], hidden, 128)
    counts, gscale = int32([0] * (experts - 1) + [count], "cuda"), alone.gscale
    weights = ops.compress(
        *(each.expand(experts, -1, -1) for each in (alone.w_packed, alone.w_blockscale)), 128
    )
    x = alone.x.new_empty((experts, cap, 128))
    x[-1, :count] = alone.x[0]
    tokens = ops.quant_act(x, gscale, counts, 0)

    def assert_last(result, expected):
        assert_equal(result[0][-1, :count], expected[0][0])
        assert_equal(result[1].view(experts, -1)[-1, : len(expected[1])], expected[1])

    def check():
        out = x.new_empty((experts, cap, hidden))
        ops.group_mm(out, *weights, *tokens, alone.alphas.repeat(experts), counts, hidden, 128)
        rows = out[-1:, :count]
        alone.check(rows)
        for quantise in ops.quant_act, ops.silu_mul_quant_act:
            assert_last(quantise(out, gscale, counts, 0), quantise(rows, gscale, alone.counts, 0))

        sources = torch.arange(experts * cap, dtype=torch.int32, device="cuda")
        scattered = ops.scatter_quant_act_planned(
            out.view(-1, hidden), sources, sources, None, gscale, counts, cap
        )
        assert_last(scattered, ops.quant_act(rows, gscale, alone.counts, 0))
        combined = torch.empty_like(rows[0])
        ops.moe_finalize(combined, out, sources.view(experts, cap, 1)[-1, :count], None)
        assert_equal(combined, rows[0])

    on_both_gpu_kernels(check)


@pytest.mark.gpu
def test_weights_past_2_to_the_31_elements():
    experts, features, k = 80, 4096, 7168
    alone = Product("cuda", [5], features, k)
    dense = [each.new_zeros((experts, *each.shape[1:])) for each in (alone.w_packed, alone.w_blockscale)]
    dense[0][-1], dense[1][-1] = alone.w_packed[0], alone.w_blockscale[0]
    weights = ops.compress(*dense, k)
    del dense
    counts = int32([0] * (experts - 1) + [5], "cuda")
    tokens = ops.quant_act(alone.x.expand(experts, -1, -1), alone.gscale, counts, 0)

    def check():
        out = alone.x.new_empty((experts, 5, features))
        ops.group_mm(out, *weights, *tokens, alone.alphas.repeat(experts), counts, features, k)
        alone.check(out[-1:])

    on_both_gpu_kernels(check)
