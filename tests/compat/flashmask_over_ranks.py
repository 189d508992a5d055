"""FlashMask's context parallelism as its users write it, for one rank of either framework."""

import numpy as np
import pytest

from tilesieve.compat.flashmask import cp_balance, flashmask_attention
from tilesieve.compat.flashmask.cute.interface import _flash_attn_bwd, _flash_attn_fwd

CHUNK = 128


def causal_documents(lengths):
    """[1, 1, tokens, 2], with the causality in the bounds."""
    ends = np.repeat(np.cumsum(lengths), lengths)
    return np.stack([ends, np.arange(len(ends))], -1)[None, None].astype(np.int32)


def assert_close(got, expected):
    np.testing.assert_allclose(got.detach().numpy(), expected.detach().numpy(), atol=1e-10)


def with_gradients(framework, function, arrays, d_out):
    leaves = [framework.tensor(x, requires_grad=True) for x in arrays]
    out = function(*leaves)
    out.backward(framework.tensor(d_out))
    return out, *(x.grad for x in leaves)


def balanced_attention_equals_one_device(framework, group, rank, size):
    held = 4 * CHUNK  # not `size` chunks
    own = slice(rank * held, (rank + 1) * held)
    *qkv, d_out = np.random.default_rng(0).normal(size=(4, 1, size * held, 2, 8))
    indices = framework.tensor(causal_documents([size * held - 300, 100, 200]))
    local, buckets = cp_balance.balance_flashmask_input(indices, size, rank, CHUNK, use_ipo=True)
    maps = cp_balance.get_send_dict(buckets, size, rank), cp_balance.get_recv_dict(buckets[rank], size)
    assert [chunk for _, chunk in buckets[rank]] != list(range(4 * rank, 4 * rank + 4))

    def moved(x, order=1):
        return cp_balance.balance_alltoall(x, size, group, CHUNK, *maps[::order])

    def over_group(*inputs):
        return moved(flashmask_attention(*map(moved, inputs), local, softmax_scale=0.2, group=group), -1)

    expected = with_gradients(
        framework, lambda *x: flashmask_attention(*x, indices, softmax_scale=0.2), qkv, d_out
    )
    got = with_gradients(framework, over_group, [x[:, own] for x in qkv], d_out[:, own])
    for one, whole in zip(got, expected, strict=True):
        assert_close(one, whole[:, own])

    q, k, v, d_own = (moved(framework.tensor(x[:, own])) for x in (*qkv, d_out))
    out, lse = _flash_attn_fwd(q, k, v, 0.2, startend_row_indices=local, group=group)
    *gradients, _ = _flash_attn_bwd(q, k, v, out, d_own, lse, local, 0.2, deterministic=True, group=group)
    for one, whole in zip((out, *gradients), expected, strict=True):
        assert_close(moved(one, -1), whole[:, own])


def causal_alone_spans_the_ranks(framework, group, rank, size):
    x = framework.tensor(np.random.default_rng(0).normal(size=(1, size * 50, 2, 8)))
    options = {"causal": True, "learnable_sink": x[0, 0, :, 0]}
    own = slice(rank * 50, (rank + 1) * 50)
    got = flashmask_attention(*[x[:, own]] * 3, group=group, **options)
    assert_close(got, flashmask_attention(x, x, x, **options)[:, own])


def one_ranks_fault_reaches_all(framework, group, rank, size):
    x = framework.zeros([1, 4, 1, 8])
    indices = framework.zeros([1, 1, 4 * size, 2], dtype=framework.int32)
    with pytest.raises(ValueError, match="causal be False"):
        flashmask_attention(x, x, x, indices, causal=rank == 1, group=group)
    with pytest.raises(ValueError, match="2 or 4 bounds"):
        flashmask_attention(x, x, x, indices[..., : 1 + (rank != 0)], group=group)
    with pytest.raises(ValueError, match="but the ranks hold"):
        flashmask_attention(x, x, x, indices[:, :, :4], group=group)
    with pytest.raises(ValueError, match="lse must"):
        _flash_attn_bwd(x, x, x, x, x, framework.zeros([1, 1, 4 + (rank == 0)]), indices, group=group)
    with pytest.raises(NotImplementedError, match="window_size"):
        flashmask_attention(x, x, x, window_size=2, group=group)
    with pytest.raises(ValueError, match="send_dict must name"):
        cp_balance.balance_alltoall(x, size, group, 2, {rank: [0, int(rank != 0)]}, {rank: [0, 1]})
    with pytest.raises(ValueError, match="its recv_dict differs"):
        cp_balance.balance_alltoall(x, size, group, 2, {rank: [0, 1]}, {0: [0, 1]})


SCENARIOS = balanced_attention_equals_one_device, causal_alone_spans_the_ranks, one_ranks_fault_reaches_all
