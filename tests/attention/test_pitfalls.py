"""Faults that users have met in other attention kernels."""

import math

import pytest
import torch

from attention import reference
from attention.harness import PAIRS, Data, attention_with
from attention.test_blocks import plain, random_keep
from tilesieve import masks


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("queries", [76, 34, 146])
def test_more_queries_than_keys_gives_no_nan(device, queries, size):
    data = Data(device, queries, 1, size=size, dtype=torch.float16)
    data.q, data.k, data.v, data.d_out = 3 * data.q, 3 * data.k, 3 * data.v, torch.ones_like(data.d_out)
    results = data.check(causal=True)
    assert not results["out"][0, :-1].any()
    assert (results["lse"][0, 0, :-1] == -math.inf).all()
    assert torch.equal(results["out"][0, -1], data.v[0, 0])
    assert torch.equal(results["d_v"][0, 0], data.d_out[0, -1])
    assert results["d_q"].abs().max() < 1e-3
    assert results["d_k"].abs().max() < 1e-3


@pytest.mark.parametrize("hidden_rows", [14, 128])
def test_hidden_rows_at_the_start_hold_only_the_sink(backend, hidden_rows):
    data = Data(backend, 128, size=512, dtype=torch.bfloat16)
    data.sink = torch.tensor([0.5], device=backend)
    results = data.check_intervals(torch.tensor([128, hidden_rows]).repeat(1, 1, 128, 1))
    assert all(each.isfinite().all() for each in results.values())
    assert not results["out"][0, :hidden_rows].any()
    assert not results["d_q"][0, :hidden_rows].any()
    assert (results["lse"][0, 0, :hidden_rows] - 0.5).abs().max() < 1e-6


def check_unseen_keys_have_no_effect(data, mask, keep, **options):
    k, v = data.k, data.v
    data.k, data.v = (x.masked_fill(~keep[:, :, None, None], math.nan) for x in (k, v))
    data.k[..., ::2] = data.k[..., ::2].nan_to_num(math.inf)
    results = data.run(mask, **options)
    data.k, data.v = k, v
    data.compare(results, mask.to_dense(), **options)
    assert not results["d_k"][~keep].any()
    assert not results["d_v"][~keep].any()


def test_nan_in_unused_cache_slots_has_no_effect(device):
    lengths = torch.tensor([32, 64, 96, 48], device=device)
    mask = masks.key_padding(lengths=lengths, tokens=128, query_length=1)
    keep = torch.arange(128, device=device) < lengths[:, None]
    check_unseen_keys_have_no_effect(Data(device, 1, 128, batch=4, heads=8, size=64), mask, keep)


@PAIRS
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_padded_keys_has_no_effect(device, causal, softcap, dtype, size):
    data = Data(device, 600, batch=4, heads=4, kv_heads=2, size=size, dtype=dtype)
    token = torch.arange(600)
    scattered = torch.rand(600, generator=data.generator) < 0.7
    keep = torch.stack([token < 333, token >= 150, scattered, token != 255]).to(device)
    check_unseen_keys_have_no_effect(data, masks.key_padding(keep, causal=causal), keep, softcap=softcap)


def test_nan_past_the_last_document_has_no_effect(device):
    keep = torch.arange(400, device=device)[None] < 200
    mask = masks.documents([120, 80], tokens=400, device=device)
    check_unseen_keys_have_no_effect(Data(device, 400, heads=2), mask, keep)


@pytest.mark.parametrize("tokens", [1, 100, 128, 129])
def test_each_query_sees_only_itself(device, tokens):
    data = Data(device, tokens, batch=2, heads=2, dtype=torch.bfloat16)
    bounds = torch.arange(1, tokens + 1).view(1, 1, tokens, 1).repeat(2, 2, 1, 1)
    out = data.check_intervals(bounds, causal=True)["out"]
    torch.testing.assert_close(out, data.v, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 100, 128, 129])
def test_a_ragged_last_tile_is_not_read_past_its_end(tokens):
    """Without guard bytes, so that the sanitizer sees where each tensor ends."""
    data = Data("cuda", tokens, batch=2, heads=2)
    bounds = torch.arange(1, tokens + 1, device="cuda").view(1, 1, tokens, 1).repeat(2, 2, 1, 1)
    out = data.differentiate(attention_with(masks.intervals(bounds, causal=True)))["out"]
    torch.testing.assert_close(out, data.v, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


def test_a_block_mask_one_key_past_128_blocks(backend):
    data = Data(backend, 130, 16385)
    keep = random_keep(data)
    keep[0, 0, :, -1] = torch.tensor([False, True])
    assert data.check(*plain(data, keep))["d_v"][0, -1].any()


def test_scores_in_the_hundreds_one_past_a_tile(device):
    data = Data(device, 1025, size=64, dtype=torch.bfloat16)
    data.q, data.k = 10 * data.q, 10 * data.k
    assert data.check(causal=True)["lse"].max() > 300


def test_gradient_of_the_lse_alone(device):
    data = Data(device, 1, 2, dtype=torch.bfloat16)
    data.q, data.d_out, data.d_lse = torch.zeros_like(data.q), None, torch.ones(1, 1, 1, device=device)
    results = data.check()
    assert results["lse"].item() == pytest.approx(math.log(2), abs=1e-6)
    mean_key = data.k.float().mean(1, keepdim=True)
    torch.testing.assert_close(results["d_q"], (mean_key / math.sqrt(128)).bfloat16())
    assert not results["d_k"].any()
    assert not results["d_v"].any()


def test_a_shared_prompt_equals_a_call_for_each_answer(device):
    def separately(q, k, v, _):
        tokens = [0, 1, 2, 3], [0, 1, 4, 5]
        visible = reference.causal(4, 4, device)
        first, second = (reference.attention(q[:, t], k[:, t], v[:, t], visible) for t in tokens)
        return torch.cat([first[0], second[0][:, 2:]], 1), torch.cat([first[1], second[1][..., 2:]], 2)

    data = Data(device, 6)
    results = data.check_intervals(torch.tensor([6, 6, 4, 4, 6, 6]).view(1, 1, 6, 1), causal=True)
    tolerance = 16 * torch.finfo(data.dtype).eps
    for name, expected in data.differentiate(separately).items():
        assert (results[name] - expected).abs().max() < tolerance * expected.abs().max(), name


@pytest.mark.parametrize("padded", [False, True])
def test_a_batch_of_ten_thousand(device, padded):
    data = Data(device, 2, 3, batch=10_001, size=64)
    lengths = torch.randint(4, (10_001,), generator=data.generator)
    mask = masks.key_padding(lengths=lengths, tokens=3, query_length=2, device=device) if padded else None
    data.check(mask, causal=not padded)


def on_gpu(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def check_parts(mask, q, k, v, d_out, parts, visible=None):
    """Runs a problem too large for the reference, and checks some (batch, tokens) that stand alone."""
    results = reference.differentiate(attention_with(mask), q, k, v, d_out=d_out)
    for batch, tokens in parts:
        part = {
            name: x[batch, :, tokens] if name == "lse" else x[batch, tokens] for name, x in results.items()
        }
        reference.check(part, *(x[batch, tokens] for x in (q, k, v)), visible, d_out=d_out[batch, tokens])


@pytest.mark.gpu
@pytest.mark.usefixtures("most_of_the_gpu")
class TestLarge:
    @pytest.fixture(autouse=True)
    def _seed(self):
        torch.manual_seed(0)

    def test_a_batch_past_the_limit_of_a_grid_axis(self):
        q, k, v, d_out = on_gpu(4, 70_000, 3, 1, 64)
        check_parts(None, q, k, v, d_out, [(slice(None), slice(None))])

    def test_keys_past_2_to_the_31_elements(self):
        k, v = (on_gpu(24_000, 704, 1, 128).transpose(0, 1) for _ in range(2))
        q, d_out = on_gpu(2, 704, 256, 1, 128)
        check_parts(None, q, k, v, d_out, [(slice(0, 1), slice(None)), (slice(703, 704), slice(None))])

    def test_queries_past_2_to_the_31_elements(self):
        q, d_out = (on_gpu(1030, 2048, 8, 128) for _ in range(2))
        k, v = on_gpu(2, 1030, 100, 2, 128)
        check_parts(None, q, k, v, d_out, [(slice(0, 1), slice(None)), (slice(1029, 1030), slice(None))])

    def test_a_million_packed_tokens_take_linear_memory(self):
        q, k, v, d_out = (on_gpu(1, 1_000_000, 4, 128) for _ in range(4))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mask = masks.documents([1000] * 1000, device="cuda")
        parts = [(slice(None), slice(start, start + 1000)) for start in (0, 523_000, 999_000)]
        check_parts(mask, q, k, v, d_out, parts, reference.causal(1000, 1000, "cuda"))
        # The output, three gradients, and dQ's sums in float32.
        assert torch.cuda.max_memory_allocated() - before < 6.5 * q.nbytes
