import inspect

import pytest
import torch

from paddle_front.twins import assert_same, assert_twins, normal, ours, paddle, to_paddle
from tilesieve.compat import flashmask
from tilesieve.compat.flashmask import cp_balance, utils
from tilesieve.compat.flashmask.cute import interface
from tilesieve.compat.flashmask.frontend.paddle import flashmask_attention


def qkv(tokens=140, dtype=torch.bfloat16):
    return [normal(2, tokens, heads, 16, dtype=dtype) for heads in (4, 2, 2)]


def indices(bounds, heads=2, tokens=140):
    return torch.randint(tokens + 2, (2, heads, tokens, bounds), dtype=torch.int32)


def dispatched(ts, *tensors, **options):
    lse = {"return_softmax_lse" if ts is ours else "return_lse": True}
    return flashmask.flashmask_attention(*tensors, **lse, **options)


def test_the_signature_is_flashmasks():
    parameters = inspect.signature(flashmask_attention).parameters.values()
    assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == (
        "(query, key, value, startend_row_indices=None, *, dropout=0.0, causal=False, window_size=None, "
        "return_softmax_lse=False, return_seed_offset=False, fixed_seed_offset=None, rng_name='', "
        "training=True, name=None, softmax_scale=None, block_mask=None, learnable_sink=None, group=None)"
    )


@pytest.mark.parametrize(("causal", "bounds"), [(True, 1), (True, 2), (False, 2), (False, 4), (True, None)])
def test_every_encoding(causal, bounds):
    def code(ts, sink, *tensors):
        return dispatched(ts, *tensors, causal=causal, softmax_scale=0.2, learnable_sink=sink)

    assert_twins(code, normal(4, dtype=torch.float16), *qkv(), bounds and indices(bounds))


def test_a_window_and_a_block_mask():
    def code(ts, blocks, *tensors):
        return dispatched(ts, *tensors, window_size=(50, 3), block_mask=blocks)

    assert_twins(code, torch.tensor([[[[1, 1], [0, 1]]]] * 2).int(), *qkv())


def test_the_lse_comes_in_a_list():
    inputs = [to_paddle(x) for x in qkv(5)]
    assert type(flashmask_attention(*inputs, return_softmax_lse=True)) is list
    assert isinstance(interface.flashmask_attention(*inputs), paddle.Tensor)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 0.1}, AssertionError, "dropout"),
        ({"return_seed_offset": True}, AssertionError, "return_seed_offset"),
        ({"fixed_seed_offset": torch.zeros(2)}, AssertionError, "fixed_seed_offset"),
        ({"rng_name": "local"}, AssertionError, "rng_name"),
        ({"training": False}, AssertionError, "training"),
        ({"name": "attention"}, AssertionError, "name"),
        ({"startend_row_indices": indices(1, tokens=5)}, ValueError, "2 or 4 bounds"),
        ({"startend_row_indices": indices(2, tokens=6)}, AssertionError, r"got \[2, 2, 6, 2\]"),
        ({"startend_row_indices": indices(2, tokens=5).long()}, AssertionError, "int32"),
        ({"startend_row_indices": [1]}, AssertionError, "must be a paddle.Tensor, got list"),
        ({"learnable_sink": normal(3)}, AssertionError, "sink"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        flashmask_attention(*map(to_paddle, qkv(5)), **{name: to_paddle(x) for name, x in options.items()})


@pytest.mark.parametrize("size", [16, 512])
def test_the_low_level_passes(size):
    def code(_, q, k, sink, bounds, out, logits):
        options = {"causal": True, "learnable_sink": sink}
        given = {"out": out[:, 1:], "block_logit": logits, "block_size": 16}
        _, lse = interface._flash_attn_fwd(q, k, k, startend_row_indices=bounds, **given, **options)
        return out, lse, logits, *interface._flash_attn_bwd(q, k, k, out[:, 1:], q, lse, bounds, **options)

    q, k, out = (normal(2, *shape, size, dtype=torch.bfloat16) for shape in ((20, 2), (20, 1), (21, 2)))
    sink, logits = normal(2, dtype=torch.float16), torch.zeros(2, 2, 20, 3)
    assert_twins(code, q, k, sink, indices(1, 1, 20), out, logits, frozen=(4, 5))


def test_the_low_level_pass_over_a_cache():
    def code(_, q, k, v, used, bounds):
        limits = {"max_batch": 2, "max_seqlen_q": 1, "max_seqlen_k": 140, "num_vecs": 1}
        workspace = interface.FwdWorkspace(q, num_heads=4, num_heads_kv=2, head_dim=16, **limits)
        options = {"seqlen_meta": interface.SeqlenMeta(used), "workspace": workspace, "causal": True}
        return interface._flash_attn_fwd(q[:, :1], k, v, startend_row_indices=bounds, **options)

    assert_twins(code, *qkv(), torch.tensor([100, 3]).int(), indices(1) % 3)


def test_combining():
    def code(_, parts, part_lse, out, lse):
        interface._flash_attn_fwd_combine(parts, part_lse, out, lse)
        return out, lse

    parts, part_lse = normal(3, 1, 4, 2, 8).float(), normal(3, 1, 4, 2).float()
    part_lse[0] = part_lse[:, :, 0] = -torch.inf
    parts[0] = torch.nan
    assert_twins(
        code, parts, part_lse, parts[1].clone(), part_lse[1].clone(), frozen=range(4), tolerance=1e-6
    )


EITHER = pytest.mark.parametrize("convert", [to_paddle, torch.clone])


@EITHER
@pytest.mark.parametrize(("start", "length"), [(1, 3), (0, 5), (5, 0)])
def test_slices_are_contiguous_copies(convert, start, length):
    originals = qkv(5)[1:]
    sources = [convert(x) for x in originals]
    copies = utils.bshd_slice_contiguous_kv(*sources, start, length)
    for copy, source, original in zip(copies, sources, originals, strict=True):
        source.zero_()
        assert copy.is_contiguous()
        assert_same(to_paddle(copy), original[:, start : start + length])


@EITHER
def test_zeroing_rows_and_planes(convert):
    dk, dv = convert(torch.ones(2, 3, 5 * 4)), convert(torch.ones(2, 3, 2 * 5 * 2))
    utils.accum_zero_axis1_kv(dk, dv, 1, 2, 4, 2, False, True)
    kept = torch.tensor([1.0, 0, 0, 1, 1])[:, None]
    assert_same(to_paddle(dk), kept.expand(2, 3, 5, 4).flatten(2))
    assert_same(to_paddle(dv), kept.expand(2, 3, 2, 5, 2).flatten(2))


def test_the_helpers_refuse_before_they_write():
    dk, k = paddle.ones([1, 1, 20]), paddle.ones([1, 5, 1, 4])
    with pytest.raises(ValueError, match="the 2 tokens of dv_accum"):
        utils.accum_zero_axis1_kv(dk, dk, 1, 2, 4, 5, False, True)
    with pytest.raises(ValueError, match="dv_accum's last axis"):
        utils.accum_zero_axis1_kv(dk, dk, 1, 2, 4, 3, False, False)
    assert dk.sum() == 20
    with pytest.raises(ValueError, match="the 5 tokens of key"):
        utils.bshd_slice_contiguous_kv(k, k, 4, 2)
    with pytest.raises(ValueError, match="value must be"):
        utils.bshd_slice_contiguous_kv(k, k[:, :4], 0, 2)


def test_balancing():
    def code(_, bounds):
        local, _ = cp_balance.balance_flashmask_input(bounds, 3, 1, 128)
        return local, cp_balance.get_q_workload(bounds, 256, 128, 128)

    bounds = indices(4, tokens=1024).sort(2).values
    bounds[0, 0, 5] = torch.tensor([9, 2**31 - 1, -(2**31), 3])
    assert_twins(code, bounds)
