"""`flashmask.cute.interface`."""

import pytest
import torch

from attention import reference
from compat.test_flashmask import BATCH, HEADS, KV_HEADS, SIZE, hidden_pairs, inputs, outside_window
from tilesieve._native import library
from tilesieve.compat.flashmask.cute.interface import (
    FwdWorkspace,
    SeqlenMeta,
    _flash_attn_bwd,
    _flash_attn_fwd,
    _flash_attn_fwd_combine,
)
from tilesieve.torch._dialect import TORCH

PAGE, CAPACITY, USED = 16, 160, (149, 37)
FORMS = [(False, None), (True, None), (True, 1), (True, 2), (False, 2), (False, 4)]


def qkv(*lengths, **options):
    return [x.detach() for x in inputs(*lengths, **options)]


def random_indices(n, queries, keys):
    return n and torch.randint(0, queries + 2, (BATCH, KV_HEADS, keys, n), dtype=torch.int32)


def check(results, q, k, v, hidden, **problem):
    names = "out", "lse", "d_q", "d_k", "d_v", "d_sink"
    reference.check(dict(zip(names, results, strict=False)), q, k, v, ~hidden.to(q.device), **problem)


def workspace_for(q, **changes):
    sizes = {"num_heads": HEADS, "num_heads_kv": KV_HEADS, "head_dim": SIZE}
    limits = {"max_batch": BATCH, "max_seqlen_q": q.shape[1], "max_seqlen_k": CAPACITY}
    return FwdWorkspace(q, **sizes | limits | changes)


def paged(k, v):
    """Shuffled pages and their table, with NaN beyond each used length."""
    order = torch.randperm(BATCH * CAPACITY // PAGE, device=k.device)
    unused = (torch.arange(CAPACITY) >= torch.tensor(USED)[:, None]).to(k.device)
    pools = (x.masked_fill(unused[..., None, None], torch.nan).view(-1, PAGE, *x.shape[2:]) for x in (k, v))
    return *(pool[order] for pool in pools), order.argsort().int().view(BATCH, -1)


def check_each_sequence(results, q, k, v, hidden):
    """`hidden(entry, keys)` is the mask of one sequence over its keys in use."""
    for entry, keys in enumerate(USED):
        own = slice(entry, entry + 1)
        check([x[own] for x in results], q[own], k[own, :keys], v[own, :keys], hidden(own, keys))


@pytest.mark.parametrize(("causal", "n"), FORMS)
def test_both_passes_with_positional_arguments_in_flashmasks_order(device, causal, n):
    q, k, v = qkv(70, 150, device)
    sink, d_out = torch.randn(HEADS).to(device), torch.randn(q.shape).to(q)
    indices = random_indices(n, 70, 150)
    hidden, indices = hidden_pairs(indices, causal, 70, 150), n and indices.to(device)
    out, lse = _flash_attn_fwd(q, k, v, 0.2, causal, None, None, sink, startend_row_indices=indices)
    gradients = _flash_attn_bwd(q, k, v, out, d_out, lse, indices, 0.2, causal, learnable_sink=sink)
    check((out, lse, *gradients), q, k, v, hidden, scale=0.2, sink=sink, d_out=d_out)


def test_no_pass_records_for_autograd_and_the_sinks_gradient_has_its_dtype():
    q, k, v = inputs()
    sink = torch.zeros(HEADS, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        out, lse = _flash_attn_fwd(q, k, v, learnable_sink=sink)
    gradients = _flash_attn_bwd(q, k, v, out, out, lse, learnable_sink=sink)
    assert not any(x.requires_grad for x in (out, lse, *gradients))
    assert (out.dtype, gradients[3].dtype) == (torch.bfloat16, torch.float16)
    assert _flash_attn_bwd(q, k, v, out, out, lse)[3] is None


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_library_is_told_whether_to_be_deterministic(monkeypatch, deterministic):
    told = []

    class Spy:
        attention_backward_workspace = staticmethod(library().attention_backward_workspace)
        attention_backward = staticmethod(lambda *arguments: told.append(arguments[-2]))

    q, k, v = qkv()
    out, lse = _flash_attn_fwd(q, k, v)
    monkeypatch.setattr(TORCH, "library_for", lambda _: Spy)
    _flash_attn_bwd(q, k, v, out, out, lse, deterministic=deterministic)
    assert told == [deterministic]


@pytest.mark.parametrize("size", [512, 576])
def test_a_shared_buffers_whole_gradient_is_dk(device, size):
    q, k = (torch.randn(1, 40, heads, size).to(device, torch.bfloat16) for heads in (2, 1))
    out, lse = _flash_attn_fwd(q, k, k[..., :512])
    _, dk, dv, _ = _flash_attn_bwd(q, k, k[..., :512].clone(), out, out, lse)
    _, both, zeros, _ = _flash_attn_bwd(q, k, k[..., :512], out, out, lse)
    torch.testing.assert_close(both, dk + torch.nn.functional.pad(dv, (0, size - 512)))
    assert dv.any()
    assert not zeros.any()


def test_other_sizes_are_never_taken_as_shared():
    q, k, _ = qkv()
    out, lse = _flash_attn_fwd(q, k, k)
    assert _flash_attn_bwd(q, k, k, out, out, lse)[2].any()


@pytest.mark.parametrize(
    ("causal", "left", "right"), [(False, 9, 4), (False, None, 0), (False, 0, None), (True, 20, 5)]
)
def test_a_window_includes_both_ends_and_counts_from_the_last_key(device, causal, left, right):
    q, k, v = qkv(70, 150, device)
    results = _flash_attn_fwd(q, k, v, causal=causal, window_size_left=left, window_size_right=right)
    check(results, q, k, v, outside_window(70, 150, left, 0 if causal else right))


def test_preallocated_results_are_filled_and_returned():
    expected = _flash_attn_fwd(*qkv())
    out, lse = (torch.full_like(x, torch.nan) for x in expected)
    returned = _flash_attn_fwd(*qkv(), out=out, lse=lse, num_splits=4, pack_gqa=True, m_block_size=64)
    assert [id(x) for x in returned] == [id(out), id(lse)]
    assert all(map(torch.equal, returned, expected))


@pytest.mark.parametrize("block_size", [None, 16, 128])
def test_block_logit_gets_each_blocks_largest_visible_score(device, block_size):
    q, k, v = qkv(140, 200, device)
    size, options = block_size or 64, {"block_size": block_size} if block_size else {}
    count = -(-200 // size)
    block_logit = torch.full((BATCH, HEADS, 140, count + 2), 7.0, device=device)
    _flash_attn_fwd(q, k, v, 0.2, True, block_logit=block_logit, **options)
    scores = reference.masked_scores(q.float(), k.float(), reference.causal(140, 200, device), 0.2, None)
    expected = torch.stack([block.amax(-1) for block in scores.split(size, -1)], -1)
    torch.testing.assert_close(block_logit[..., :count], expected, atol=1e-3, rtol=1e-3)
    assert block_logit[..., count:].eq(7).all()


@pytest.mark.parametrize("pages", [False, True])
@pytest.mark.parametrize(("causal", "n"), FORMS)
def test_causality_counts_from_the_used_length_and_the_bounds_from_row_0(device, causal, n, pages):
    q, k, v = qkv(5, CAPACITY, device)
    indices = random_indices(n, 5, CAPACITY)
    *cache, table = paged(k, v) if pages else (k, v, None)
    meta = SeqlenMeta(torch.tensor(USED, dtype=torch.int32, device=device), table)
    results = _flash_attn_fwd(
        q, *cache, causal=causal, startend_row_indices=n and indices.to(device), seqlen_meta=meta
    )
    check_each_sequence(
        results, q, k, v, lambda own, keys: hidden_pairs(n and indices[own, :, :keys], causal, 5, keys)
    )


def test_a_window_over_a_cache_with_a_workspace(device):
    q, k, v = qkv(3, CAPACITY, device)
    *cache, table = paged(k, v)
    used, workspace = torch.tensor(USED, dtype=torch.int32, device=device), workspace_for(q, max_splits=8)
    splits = workspace.plan(used)
    assert (splits.shape, splits.dtype, workspace_for(q).plan(used)) == ((BATCH,), torch.int32, None)
    meta = SeqlenMeta(used, table, splits)
    results = _flash_attn_fwd(q, *cache, None, False, 30, 1, seqlen_meta=meta, workspace=workspace)
    check_each_sequence(results, q, k, v, lambda _, keys: outside_window(3, keys, 30, 1))


@pytest.mark.gpu
def test_a_captured_step_sees_new_lengths():
    q, k, v = qkv(1, CAPACITY, "cuda")
    used, workspace = torch.ones(BATCH, dtype=torch.int32, device="cuda"), workspace_for(q)
    out, lse = _flash_attn_fwd(q, k, v, seqlen_meta=SeqlenMeta(used), workspace=workspace)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _flash_attn_fwd(q, k, v, out=out, lse=lse, seqlen_meta=SeqlenMeta(used), workspace=workspace)
    used.copy_(torch.tensor(USED))
    graph.replay()
    check_each_sequence((out, lse), q, k, v, lambda _, keys: outside_window(1, keys, None, None))


def test_combine_gives_attention_over_all_splits_whatever_an_empty_one_holds():
    q, k, v = qkv(9, 60, dtype=torch.float32)
    parts = [_flash_attn_fwd(q, k[:, first : first + 25], v[:, first : first + 25]) for first in (0, 25, 50)]
    outs, lses = zip(*parts, strict=True)
    out_partial = torch.stack([*outs, torch.full_like(q, torch.nan)])
    lse_partial = torch.stack([*lses, torch.full_like(lses[0], -torch.inf)]).mT
    lse_partial[:, 0, 0] = -torch.inf
    expected_out, expected_lse = _flash_attn_fwd(q, k, v)
    expected_out[0, 0], expected_lse[0, :, 0] = 0, -torch.inf
    out, lse = torch.empty_like(q), torch.empty_like(expected_lse)
    assert _flash_attn_fwd_combine(out_partial, lse_partial, out, lse.mT) is None
    torch.testing.assert_close((out, lse), (expected_out, expected_lse))


LOGITS = torch.zeros(BATCH, HEADS, 6, 1)
INDICES = torch.zeros(BATCH, 1, 6, 2, dtype=torch.int32)
META = SeqlenMeta(torch.ones(BATCH, dtype=torch.int32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_sparse_tensors": ()}, "block_sparse_tensors"),
        ({"block_bos": LOGITS}, "block_bos"),
        ({"block_list": LOGITS}, "block_list"),
        ({"block_logit": LOGITS, "block_size": 8}, "block_size"),
        ({"block_logit": LOGITS, "seqlen_meta": META}, "block_logit .* seqlen_meta"),
        ({"startend_row_indices": INDICES, "window_size_right": 0}, "startend_row_indices .* window"),
    ],
)
def test_what_is_not_served_is_refused_by_name(options, message):
    with pytest.raises(NotImplementedError, match=message):
        _flash_attn_fwd(*qkv(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": torch.zeros(BATCH, 6, HEADS, SIZE)}, r"out must be torch\.bfloat16"),
        ({"lse": torch.zeros(BATCH, 6, HEADS)}, r"lse must be .* \[2, 4, 6\]"),
        ({"block_logit": LOGITS[..., :0]}, r"block_logit must be .* \[2, 4, 6, 1\]"),
        ({"block_logit": LOGITS, "block_size": 48}, "block_size"),
        ({"window_size_left": -1}, "window_size_left"),
        ({"seqlen_meta": (None, None)}, "must be a SeqlenMeta"),
        ({"seqlen_meta": SeqlenMeta(torch.ones(BATCH))}, "seqused_k must be int32"),
        ({"seqlen_meta": SeqlenMeta(page_table=META.seqused_k)}, "page_table must have 2 axes"),
        ({"seqlen_meta": META, "startend_row_indices": INDICES[:, :, :5]}, "startend_row_indices"),
        ({"workspace": object()}, "must be a FwdWorkspace"),
        ({"workspace": workspace_for(qkv()[0], max_seqlen_k=5)}, "max_seqlen_k=5, but the call needs 6"),
        ({"workspace": workspace_for(qkv()[0], head_dim=128)}, "head_dim=128"),
        ({"workspace": workspace_for(qkv()[0]), "startend_row_indices": INDICES}, "num_vecs=None"),
    ],
)
def test_invalid_input_raises_assertion_error(options, message):
    with pytest.raises(AssertionError, match=message):
        _flash_attn_fwd(*qkv(), **options)


def test_the_other_calls_refuse_bad_input_too():
    q, k, v = qkv()
    out, lse = _flash_attn_fwd(q, k, v)
    with pytest.raises(AssertionError, match="lse must be"):
        _flash_attn_bwd(q, k, v, out, out, lse.mT)
    with pytest.raises(AssertionError, match=r"flashmask_info must be a torch\.Tensor"):
        _flash_attn_bwd(q, k, v, out, out, lse, object())
    with pytest.raises(AssertionError, match=r"lse_partial must be .* \[1, 2, 6, 4\]"):
        _flash_attn_fwd_combine(out[None], lse[None], out)
    with pytest.raises(NotImplementedError, match="num_splits_dynamic_ptr"):
        _flash_attn_fwd_combine(out[None], lse.mT[None], out, None, META.seqused_k)
