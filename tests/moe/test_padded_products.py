"""compress, the two matrix products, and the layer that five operators make."""

import pytest
import torch

from moe import harness, padded, reference
from moe.padded import Product, assert_equal, live, ops
from tilesieve.compat import paired_nvfp4_kernels
from tilesieve.compat.paired_nvfp4_kernels import _weights


@pytest.mark.parametrize(
    ("counts", "features", "k"),
    [
        pytest.param([3, 0, 9], 72, 96, marks=pytest.mark.sanitize, id="tiny"),
        pytest.param([1], 8, 32, id="least"),
        pytest.param([0, 1, 255, 256, 257, 0, 64], 512, 256, id="tile edges"),
        pytest.param([0, 2, 0, 0], 256, 4096, id="one long expert"),
        pytest.param([e * e % 3 for e in range(300)], 64, 64, id="many experts"),
    ],
)
def test_live_rows_match_float64_and_the_others_are_untouched(backend, counts, features, k):
    product = Product(backend, counts, features, k)
    out = product.run()
    product.check(out)
    assert_equal(product.run(), out)


@pytest.mark.parametrize("activation", [{}, harness.SITU], ids=["silu", "situ"])
@pytest.mark.parametrize(
    ("counts", "features", "k"),
    [
        pytest.param([3, 0, 9], 128, 96, marks=pytest.mark.sanitize, id="tiny"),
        pytest.param([200, 0, 37], 640, 544, id="partial tiles"),
        pytest.param([0, 2], 256, 4096, id="one long expert"),
    ],
)
def test_fused_equals_unfused_byte_for_byte(backend, counts, features, k, activation):
    product = Product(backend, counts, features, k)
    with harness.poisoned_allocations():
        fused = product.run_fused(**activation)
    is_live = live(product.counts, product.cap)
    assert (fused[0][~is_live] == harness.POISON).all()
    unfused = ops.silu_mul_quant_act(product.run(), product.gscale, product.counts, 0, True, **activation)
    padded.assert_same_rows(fused, unfused, is_live)

    order = paired_nvfp4_kernels.interleave_gate_up_rows(features // 2, backend).argsort()
    product.weights = ops.compress(product.w_packed[:, order], product.w_blockscale[:, order], k)
    in_halves = ops.silu_mul_quant_act(product.run(), product.gscale, product.counts, 0, **activation)
    padded.assert_same_rows(fused, in_halves, is_live)


def test_every_tactic_gives_the_same_bytes(device):
    product = Product(device, [2, 1], k=1024)
    out, fused = product.run(), product.run_fused()
    for tactic in paired_nvfp4_kernels.all_tactics():
        assert_equal(product.run(*tactic), out)
    for tactic in paired_nvfp4_kernels.fused_swiglu_tactics():
        padded.assert_same_rows(product.run_fused(*tactic), fused, live(product.counts, 2))


def test_negative_zeros_do_not_count_as_survivors(device):
    product = Product(device, [4, 4])
    zeros = product.w_packed & 0x77 == 0
    signs = torch.tensor([0x80, 0x08, 0x88], dtype=torch.uint8, device=device).repeat(22)[:64]
    scales = product.w_blockscale.view(torch.float8_e4m3fn)
    product.weights = ops.compress(torch.where(zeros, signs, product.w_packed), scales, product.k)
    product.check(product.run())


def test_compress_in_batches_gives_the_same_bytes(device, monkeypatch):
    w_packed, w_blockscale, _ = padded.dense_weights(device, 5, 24, 96)
    whole = ops.compress(w_packed, w_blockscale, 96)
    monkeypatch.setattr(_weights, "_BATCH_BYTES", 2 * w_packed[0].numel())
    assert all(map(harness.same, ops.compress(w_packed, w_blockscale, 96), whole))


def test_compressed_weights_take_2_75_bits(device):
    w_packed, w_blockscale, _ = padded.dense_weights(device, 2, 256, 512)
    a_comp, e_meta, sfa = packed = ops.compress(w_packed, w_blockscale, 512)
    assert (a_comp.ndim, len(a_comp), e_meta.ndim, len(e_meta), sfa.ndim) == (3, 2, 3, 2, 1)
    assert 2 * a_comp.nbytes == w_packed.nbytes
    assert 8 * sum(each.nbytes for each in packed) == 2.75 * 2 * 256 * 512


@pytest.mark.parametrize("activation", [{}, harness.SITU], ids=["silu", "situ"])
@pytest.mark.parametrize("tokens", [1, 150])
def test_five_operators_make_the_layer(backend, tokens, activation):
    case = padded.shared_scale_case(backend, tokens, experts=6, top_k=3, inner=192, **activation)
    reference.check(padded.Layer(case)(*case.inputs, cap=tokens), case.bounds())


@pytest.mark.parametrize("experts", [range(6), range(2, 5)], ids=["all", "one rank"])
def test_five_operators_equal_sparse_experts_where_the_order_of_sums_is_free(backend, experts):
    case = padded.shared_scale_case(backend, 40, experts=6, top_k=3, exact=True)
    case.state = {key: tensor for key, tensor in case.state.items() if int(key.split(".")[0]) in experts}
    expected = case.run(case.new_layer(experts=experts))
    assert expected.count_nonzero() > expected.numel() / 2
    assert_equal(padded.Layer(case, experts)(*case.inputs, cap=40), expected)
