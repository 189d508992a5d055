"""Outputs and gradients against float64, without a mask object."""

import math

import pytest
import torch

import tilesieve
from attention import reference
from attention.harness import PAIRS, SIZES, Data, same

HALVES = [pytest.param(torch.bfloat16, id="bf16"), pytest.param(torch.float16, id="fp16")]


@pytest.mark.parametrize("kind", ["dense", "causal", "documents"])
@SIZES
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_error_is_at_most_twice_plain_pytorchs(device, dtype, size, kind):
    data = Data(device, 450, batch=2, heads=2, size=size, dtype=dtype)
    mask = tilesieve.masks.documents([300, 20, 130], device=device) if kind == "documents" else None
    results = data.check(mask, causal=kind == "causal")

    visible = mask.to_dense() if mask else reference.causal(450, 450, device) if kind == "causal" else None
    exact, plain = (
        reference.evaluate(data.q, data.k, data.v, visible, d_out=data.d_out, dtype=each)
        for each in (torch.float64, dtype)
    )
    for name, ours in results.items():
        assert (ours - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm(), name


@SIZES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "tokens", [1, 2, 17, 63, 64, 65, 79, 80, 81, 127, 128, 129, 191, 192, 193, 256, 384, 385]
)
def test_lengths_around_tile_edges(device, tokens, causal, size):
    Data(device, tokens, batch=2, heads=2, size=size).check(causal=causal)


@SIZES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 700), (3, 129), (128, 129), (129, 128), (80, 400), (192, 256), (700, 1), (600, 130)],
)
def test_queries_and_keys_differ_in_number(device, queries, keys, causal, size):
    Data(device, queries, keys, batch=2, heads=2, size=size).check(causal=causal)


@SIZES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2), (7, 1), (8, 4)])
def test_query_heads_share_kv_heads(device, heads, kv_heads, causal, size):
    Data(device, 200, 300, batch=2, heads=heads, kv_heads=kv_heads, size=size).check(causal=causal)


@PAIRS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.01, 1, 0.0, -0.2])
def test_scale_of_any_sign(device, scale, causal, dtype, size):
    Data(device, 300, 200, heads=2, size=size, dtype=dtype).check(causal=causal, scale=scale)


@PAIRS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("softcap", "scale"), [(0.5, None), (5.0, 0.3), (50.0, 1.0), (3.0, -0.2), (3.0, 0.0)]
)
def test_softcap(device, softcap, scale, causal, dtype, size):
    data = Data(device, 300, 200, heads=2, size=size, dtype=dtype).with_sink().with_d_lse()
    data.check(causal=causal, scale=scale, softcap=softcap)


@SIZES
@pytest.mark.parametrize("sink_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sink_and_its_gradient_in_its_own_dtype(device, sink_dtype, size):
    Data(device, 300, 200, batch=3, heads=4, kv_heads=2, size=size).with_sink(sink_dtype).check(causal=True)


def test_sinks_far_from_the_scores(device):
    data = Data(device, 300, 200, heads=5).with_d_lse()
    data.sink = torch.tensor([-math.inf, -200, 0, 20, 200], device=device)
    results = data.check(causal=True)
    assert results["d_sink"][0] == 0


@SIZES
@pytest.mark.parametrize("through_out", [False, True])
def test_gradient_through_the_lse(device, through_out, size):
    data = Data(device, 150, 260, batch=2, heads=2, kv_heads=1, size=size).with_sink().with_d_lse()
    if not through_out:
        data.d_out = None
    data.check(causal=True)


def test_two_halves_of_the_keys_merge_by_their_lse(device):
    def merged(q, k, v, _):
        halves = [
            tilesieve.attention(q, *kv, return_lse=True)
            for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        ]
        outs, lses = map(torch.stack, zip(*halves, strict=True))
        return (outs * lses.softmax(0).mT[..., None]).sum(0), lses.logsumexp(0)

    data = Data(device, 100, 300, heads=2)
    exact = reference.evaluate(data.q, data.k, data.v, d_out=data.d_out, dtype=torch.float64)
    for name, ours in data.differentiate(merged).items():
        error = (ours - exact[name]).norm(dim=-1) / exact[name].norm(dim=-1)
        assert error.max() < 16 * torch.finfo(data.dtype).eps, name


@PAIRS
@pytest.mark.parametrize("causal", [False, True])
def test_scores_that_rise_or_fall_from_tile_to_tile(device, causal, dtype, size):
    """Each query has its own slope, so neighbours rescale at different tiles: some at all, some never."""
    data = Data(device, 200, 1100, heads=2, size=size, dtype=dtype)
    slopes = torch.tensor([0, 0.3, 1, 3, 6, 15, 40, -1, -15], device=device)  # for every 128 keys
    data.q[..., 0] = slopes[torch.arange(200) % len(slopes), None]
    data.k[..., 0] = torch.arange(1100, device=device)[:, None] / 128 * math.sqrt(size)
    data.check(causal=causal)


@PAIRS
@pytest.mark.parametrize("offset", [-300, 300])
def test_all_scores_far_from_zero(device, offset, dtype, size):
    """The keys overhang a tile, whose padding has scores of 0 and so would win or overflow."""
    data = Data(device, 130, 200, size=size, dtype=dtype)
    data.q[..., 0] = offset / 8
    data.k[..., 0] = 8 * math.sqrt(size)
    data.check()


@pytest.mark.parametrize("wanted", ["q", "k", "v", "sink"])
def test_one_gradient_alone(device, wanted):
    data = Data(device, 150, heads=2).with_sink()
    leaf = getattr(data, wanted).requires_grad_()
    tilesieve.attention(data.q, data.k, data.v, sink=data.sink).backward(data.d_out)
    data.compare({f"d_{wanted}": leaf.grad})


def test_nan_in_a_query_stays_in_its_row(device):
    data = Data(device, 200, heads=2)
    expected = tilesieve.attention(data.q, data.k, data.v, causal=True)
    data.q[0, 130, 1, 5] = expected[0, 130, 1] = math.nan
    assert same(tilesieve.attention(data.q, data.k, data.v, causal=True), expected)
