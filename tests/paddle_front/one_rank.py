"""One of three ranks of paddle.distributed, without PyTorch. It checks its part against one device."""

import sys
from unittest import mock

import numpy as np
import pytest

from paddle_front.without_pytorch import NoPyTorch

sys.meta_path.insert(0, NoPyTorch)

import paddle  # noqa: E402

import tilesieve.paddle as ts  # noqa: E402
from compat.flashmask_over_ranks import SCENARIOS  # noqa: E402
from tilesieve._parallel import routes  # noqa: E402
from tilesieve.paddle.distributed import BalancedMask  # noqa: E402

TOKENS = 900


def attention_equals_one_device(group, mask, rows, *, dtype="float64", shared=False, **options):
    """`rows` are this rank's tokens."""

    def results(tokens, mask, **more):
        random = np.random.default_rng(0)
        arrays = [random.normal(size=(2, TOKENS, heads, 8))[:, tokens] for heads in (2, 1, 1, 2)]
        q, k, v, d_out = (paddle.to_tensor(x).astype(dtype) for x in arrays)
        sink = paddle.to_tensor([0.5, -1.0], "float64")
        leaves = [q, k, sink] if shared else [q, k, v, sink]
        for x in leaves:
            x.stop_gradient = False
        out, lse = ts.attention(q, k, k[..., :4] if shared else v, mask, sink=sink, return_lse=True, **more)
        paddle.autograd.backward([out, lse], [d_out[..., : out.shape[3]], paddle.ones_like(lse)])
        return out, lse.transpose([0, 2, 1]), *(x.grad for x in leaves)

    whole_mask = mask._balanced.mask if isinstance(mask, BalancedMask) else mask
    *expected, expected_sink = results(slice(None), whole_mask, **options)
    *got, d_sink = results(rows, mask, group=group, **options)
    if group.nranks > 1:
        paddle.distributed.all_reduce(d_sink, group=group)
    tolerance = 1e-9 if dtype == "float64" else 0.05
    np.testing.assert_allclose(d_sink.numpy(), expected_sink.numpy(), rtol=tolerance)
    for own, whole in zip(got, expected, strict=True):
        assert own.dtype == whole.dtype
        own, whole = (x.astype("float64").numpy() for x in (own, whole))
        np.testing.assert_allclose(own, whole[:, rows], atol=tolerance, rtol=tolerance)


def attention_over(group, rank):
    documents = ts.masks.documents([[500, 100, 300], [850]])
    balanced = BalancedMask(documents, group)
    for dtype in "float64", "bfloat16", "float16":
        attention_equals_one_device(group, balanced, balanced.positions.numpy(), dtype=dtype, softcap=9.0)
    edges = {1: [0, TOKENS], 2: [0, 333, TOKENS], 3: [0, 600, 600, TOKENS]}[group.nranks]
    own = np.arange(*edges[rank : rank + 2])
    attention_equals_one_device(group, documents, own)
    attention_equals_one_device(group, None, own, causal=True, shared=True)
    blocks = BalancedMask(ts.masks.blocks(paddle.ones([1, 1, 8, 8]).triu(-2).bool(), documents), group)
    attention_equals_one_device(group, blocks, blocks.positions.numpy())


def moving_over(group, rank):
    mask = BalancedMask(ts.masks.documents([TOKENS]), group)
    own = np.array_split(np.arange(TOKENS), group.nranks)[rank]
    for dtype in "int64", "int16", "float16":
        ids = paddle.to_tensor(own, dtype)
        assert mask.scatter(ids, 0).tolist() == mask.positions.tolist()
        assert mask.gather(mask.take(paddle.arange(TOKENS).astype(dtype), 0), 0).tolist() == own.tolist()
    x = paddle.ones([2, 3, len(own)])
    x.stop_gradient = False
    (mask.scatter(x, -1) * mask.positions.astype("float32")).sum().backward()
    assert x.grad[1, 2].tolist() == own.tolist()


def faults_over(group, rank):
    x = paddle.ones([1, 4, 1, 8])
    with pytest.raises(ValueError, match="ranks disagree on the dtype"):
        ts.attention(*[x.astype("float64" if rank else "float32")] * 3, group=group)
    with pytest.raises((TypeError, ValueError), match="v is a NoneType"):
        ts.attention(x, x, None if rank == 1 else x, group=group)
    with pytest.raises(NotImplementedError, match="does not take block_maxima"):
        ts.attention(x, x, x, block_maxima=16, group=group)


def main():
    world = paddle.distributed.init_parallel_env()
    pair, alone = paddle.distributed.new_group([1, 2]), paddle.distributed.new_group([0])
    if world.rank == 0:
        with pytest.raises(ValueError, match="but not this one"):
            ts.attention(*[paddle.ones([1, 4, 1, 8])] * 3, group=pair)
    with mock.patch.object(routes, "FEWEST_ROUND_BLOCKS", 1):  # so that there are several rounds
        for group in world, pair if world.rank else alone:
            attention_over(group, max(group.rank, 0))
            moving_over(group, max(group.rank, 0))
    faults_over(world, world.rank)
    for scenario in SCENARIOS:
        scenario(paddle, world, world.rank, world.nranks)
    paddle.distributed.barrier()


main()
