"""Attention under block masks."""

import math

import pytest
import torch

import tilesieve
from attention import reference
from attention.harness import (
    PAIRS,
    Data,
    attention_with,
    deterministic_algorithms,
    random_bounds,
    visible_under,
)
from attention.test_errors import raises
from attention.test_torch import BACKWARD, FORWARD
from masks import predicates
from tilesieve import masks


def random_keep(data, batch=1, heads=1):
    shape = batch, heads, -(-data.q.shape[1] // 128), -(-data.k.shape[1] // 128)
    return (torch.rand(shape, generator=data.generator) < 0.6).to(data.device)


def plain(data, keep, causal=False):
    """The mask, and what it shows."""
    queries, keys = data.q.shape[1], data.k.shape[1]
    visible = predicates.blocks(keep, queries, keys) & predicates.band(queries, keys, causal).to(data.device)
    return masks.blocks(keep, tokens=keys, query_length=queries, causal=causal), visible


@PAIRS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (129, 129), (640, 640), (600, 270)])
def test_lengths(backend, queries, keys, causal, dtype, size):
    data = Data(backend, queries, keys, batch=2, heads=2, size=size, dtype=dtype)
    data.check(*plain(data, random_keep(data, 2, 2), causal))


@pytest.mark.parametrize(
    ("block_shape", "bounds_shape"), [((2, 6), (1, 1)), ((1, 3), (2, 2)), ((1, 1), (2, 6))], ids=str
)
def test_beside_intervals(backend, block_shape, bounds_shape):
    """Query heads that share a KV head may differ in their blocks, their intervals or both."""
    data = Data(backend, 400, 520, batch=2, heads=6, kv_heads=2).with_sink().with_d_lse()
    keep = random_keep(data, *block_shape)
    bounds = random_bounds(data.generator, *bounds_shape, 400, 520, False, 4, run=100).to(backend)
    parts = predicates.blocks(keep, 400, 520), visible_under(bounds, 400, False)
    visible = torch.logical_and(*(x.repeat_interleave(6 // x.shape[1], dim=1) for x in parts))
    data.check(masks.blocks(keep, masks.intervals(bounds, query_length=400)), visible)


def test_wide_heads(device):
    data = Data(device, 300, 400, heads=2, kv_heads=1, size=256)
    data.check(*plain(data, random_keep(data, heads=2)))


def test_flags_with_any_strides(backend):
    data = Data(backend, 500, batch=2, heads=2)
    data.check(*plain(data, random_keep(data, 2, 4)[:, ::2].mT))


def test_rows_and_columns_with_nothing_kept(backend):
    data = Data(backend, 500, heads=2, kv_heads=1)
    keep = torch.ones(1, 2, 4, 4, dtype=torch.bool, device=backend)
    keep[:, 0, [0, 3]] = keep[:, :, :, 2] = False
    results = data.check(*plain(data, keep))
    assert (results["lse"][0, 0, :128] == -math.inf).all()
    assert not results["d_k"][:, 256:384].any()
    assert not any(x.any() for name, x in data.check(*plain(data, keep & False)).items() if name != "lse")


def test_a_deterministic_backward_repeats_its_bits(device):
    data = Data(device, 900, heads=4, kv_heads=2)
    mask, visible = plain(data, random_keep(data, heads=4), causal=True)
    with deterministic_algorithms():
        first, *others = (data.differentiate(attention_with(mask)) for _ in range(3))
    torch.testing.assert_close(others, 2 * [first], rtol=0, atol=0)
    data.compare(first, visible)


def test_flags_changed_before_the_backward_pass_are_noticed(device):
    data = Data(device, 200)
    keep = random_keep(data)
    out = tilesieve.attention(data.q.requires_grad_(), data.k, data.v, masks.blocks(keep, tokens=200))
    keep.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(data.d_out)


def test_opcheck(device):
    data = Data(device, 150, heads=2)
    mask, _ = plain(data, torch.eye(2, dtype=torch.bool, device=device)[None, None])
    inputs = (
        data.q,
        data.k,
        data.v,
        None,
        mask._storage,
        mask._blocks,
        *[None] * 3,
        150,
        150,
        False,
        None,
        None,
        None,
    )
    torch.library.opcheck(BACKWARD, (*FORWARD(*inputs)[:2], data.d_out, None, False, *inputs))
    data.q.requires_grad_()
    torch.library.opcheck(FORWARD, inputs)


@pytest.mark.parametrize("built_inside", [False, True])
def test_one_compiled_graph_serves_every_length(device, built_inside):
    def function(q, k, v, given):
        mask = masks.blocks(given, tokens=k.shape[1], causal=True) if built_inside else given
        return tilesieve.attention(q, k, v, mask, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate([600, 300, 256]):
        data = Data(device, tokens, batch=3, heads=4, kv_heads=2)
        keep = random_keep(data, 3, 4)
        mask, visible = plain(data, keep, causal=True)
        given = keep.int() if built_inside else mask
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = data.differentiate(lambda q, k, v, _, given=given: compiled(q, k, v, given))
        data.compare(results, visible)


def test_flags_that_do_not_fit_the_call_are_refused(device):
    data = Data(device, 200, batch=2, heads=4)
    storage = plain(data, random_keep(data))[0]._storage
    for message, keep in {
        "blocks have batch size 3, but must have 1 or 2": random_keep(data, batch=3),
        "blocks have 3 heads, which must divide 4": random_keep(data, heads=3),
        "blocks are bool [1, 1, 2, 1], but must be bool [batch, heads, 2, 2]": random_keep(data)[..., :1],
        "blocks are int32": random_keep(data).int(),
    }.items():
        with raises(message):
            tilesieve.attention(data.q, data.k, data.v, masks.Mask(storage, 200, 200, keep))


@pytest.mark.gpu
def test_a_graph_reads_the_flags_anew():
    data = Data("cuda", 600, heads=2)
    keep = random_keep(data, heads=2)
    mask, _ = plain(data, keep)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tilesieve.attention(data.q, data.k, data.v, mask)
    keep.logical_not_()
    graph.replay()
    reference.check({"out": out}, data.q, data.k, data.v, predicates.blocks(keep, 600, 600))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_under_the_sanitizer(gpu_backend):
    data = Data(gpu_backend, 200, 385, heads=2, kv_heads=1)
    mask, visible = plain(data, random_keep(data, heads=2), causal=True)
    assert torch.equal(mask.to_dense(), visible)
    data.compare_on_the_cpu(data.differentiate(attention_with(mask)), visible.cpu())
