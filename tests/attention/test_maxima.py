"""The largest visible score in each block of keys."""

import math

import pytest
import torch
from torch.nn.functional import pad

import tilesieve
from attention import reference
from attention.fp8 import E4M3
from attention.harness import Data, poisoned_allocations, random_bounds, visible_under
from attention.test_blocks import plain, random_keep
from attention.test_errors import raises
from attention.test_torch import FORWARD
from tilesieve import masks


def compare(maxima, q, k, visible, block, scale=None, softcap=None, tolerance=1e-4):
    scores = reference.masked_scores(q.double(), k.double(), visible, scale, softcap)
    exact = pad(scores, (0, -k.shape[1] % block), value=-math.inf).unflatten(-1, (-1, block)).amax(-1)
    assert maxima.dtype == (torch.float64 if q.dtype == torch.float64 else torch.float32)
    if softcap is not None and maxima.is_cuda:
        tolerance = softcap * 2.0**-10  # a GPU's tanh
    torch.testing.assert_close(maxima.double(), exact, rtol=0, atol=tolerance)


def check(data, block, mask=None, visible=None, *, causal=False, **options):
    """The other results and the gradients too."""
    kept = []

    def function(q, k, v, sink):
        out, lse, maxima = tilesieve.attention(
            q, k, v, mask, causal=causal, sink=sink, return_lse=True, block_maxima=block, **options
        )
        kept.append(maxima)
        return out, lse

    results = data.guarded(function)
    if causal:
        visible = reference.causal(data.q.shape[1], data.k.shape[1], data.device)
    data.compare(results, visible, **options)
    assert not kept[0].requires_grad
    compare(kept[0], data.q, data.k, visible, block, **options)


@pytest.mark.parametrize("block", [16, 32, 64, 128, 512, 2**30])
@pytest.mark.parametrize("causal", [False, True])
def test_block_sizes(backend, causal, block):
    data = Data(backend, 300, 650, batch=2, heads=2, kv_heads=1)
    with poisoned_allocations():
        out, maxima = tilesieve.attention(data.q, data.k, data.v, causal=causal, block_maxima=block)
    visible = reference.causal(300, 650, backend) if causal else None
    data.compare({"out": out}, visible)
    compare(maxima, data.q, data.k, visible, min(block, 650))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (129, 129), (600, 130)])
def test_lengths(backend, queries, keys):
    check(Data(backend, queries, keys, heads=4, kv_heads=2), 32, causal=True)


@pytest.mark.parametrize("run", [1, 200])
def test_intervals_and_a_sink_that_does_not_count(backend, run):
    data = Data(backend, 400, 520, batch=2, heads=4, kv_heads=2).with_sink().with_d_lse()
    bounds = random_bounds(data.generator, 2, 2, 400, 520, False, 2, run).to(backend)
    check(data, 16, masks.intervals(bounds, query_length=400), visible_under(bounds, 400, False))


def test_hidden_blocks(backend):
    data = Data(backend, 400, 520, heads=2)
    check(data, 256, *plain(data, random_keep(data, heads=2)))


@pytest.mark.parametrize(
    "options", [{"softcap": 4.0, "scale": 0.3}, {"scale": -0.1}, {"scale": 0.0}], ids=str
)
def test_score_options(device, options):
    check(Data(device, 150, 200), 64, causal=True, **options)


def test_negative_scores_in_blocks_that_span_tiles(backend):
    data = Data(backend, 130, 700)
    data.q, data.k = data.q.abs(), -data.k.abs()
    check(data, 512)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(torch.float16, 64, 64), (torch.float32, 12, 12), (torch.bfloat16, 576, 512)],
    ids=str,
)
def test_other_dtypes_and_sizes(device, dtype, size, value_size):
    data = Data(device, 200, 300, heads=2, size=size, value_size=value_size, dtype=dtype)
    _, maxima = tilesieve.attention(data.q, data.k, data.v, block_maxima=64)
    compare(maxima, data.q, data.k, None, 64)


def test_float64():
    data = Data("cpu", 70, 200, dtype=torch.float64)
    _, maxima = tilesieve.attention(data.q, data.k, data.v, causal=True, block_maxima=16)
    compare(maxima, data.q, data.k, reference.causal(70, 200), 16, tolerance=1e-12)


def test_fp8_scores_are_descaled(device):
    data = Data(device, 150, 300, heads=2)
    q, k, v = (x.to(E4M3) for x in (data.q, data.k, data.v))
    _, maxima = tilesieve.attention(q, k, v, descale=(0.5, 4.0, 8.0), block_maxima=64)
    compare(maxima, q.float() / 2, k.float() * 4, None, 64, tolerance=0.02)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_tensors(device, batch, queries, keys):
    data = Data(device, queries, keys, batch=batch)
    _, maxima = tilesieve.attention(data.q, data.k, data.v, block_maxima=16)
    assert maxima.shape == (batch, 1, queries, min(keys, 1))


@pytest.mark.parametrize("block", [0, -16, 8, 48, 2**31])
def test_a_bad_block_is_refused(block):
    data = Data("cpu", 5)
    with raises(f"block_maxima is {block}, but must be a power of two from 16"):
        tilesieve.attention(data.q, data.k, data.v, block_maxima=block)


def test_opcheck(device):
    data = Data(device, 70, heads=2)
    inputs = data.q.requires_grad_(), data.k, data.v, *[None] * 6, 0, 0, False, None, None, 32
    torch.library.opcheck(FORWARD, inputs)


def test_selecting_blocks_in_one_compiled_graph(device):
    def function(q, k, v):
        _, maxima = tilesieve.attention(q, k, v, block_maxima=128)
        best = maxima.unflatten(2, (-1, 128)).amax(3)
        keep = best >= best.topk(2).values[..., -1:]
        return tilesieve.attention(q, k, v, masks.blocks(keep, tokens=k.shape[1])), keep

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate([640, 384]):
        data = Data(device, tokens, heads=2)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out, keep = compiled(data.q.requires_grad_(), data.k, data.v)
        assert torch.equal(keep, function(data.q, data.k, data.v)[1])
        (d_q,) = torch.autograd.grad(out, data.q, data.d_out)
        data.compare({"out": out, "d_q": d_q}, plain(data, keep)[1])


@pytest.mark.gpu
def test_a_graph_starts_afresh_in_each_replay(gpu_backend):
    data = Data(gpu_backend, 200, 300)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, maxima = tilesieve.attention(data.q, data.k, data.v, block_maxima=64)
    for _ in range(2):
        data.q /= 2
        graph.replay()
        compare(maxima, data.q, data.k, None, 64)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_under_the_sanitizer(gpu_backend):
    data = Data(gpu_backend, 130, 145, heads=2)
    _, maxima = tilesieve.attention(data.q, data.k, data.v, causal=True, block_maxima=16)
    compare(maxima.cpu(), data.q.cpu(), data.k.cpu(), reference.causal(130, 145), 16)
