"""As much of the GPU peers as can run on a CPU."""

import inspect
from dataclasses import replace
from fnmatch import filter as matching
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from tilesieve._kernels import kernel_specs
from tilesieve.bench._attention import contenders
from tilesieve.bench._attention.ahead import compile_ahead, distinct_flex_graphs, kernel_patterns
from tilesieve.bench._attention.cases import Case, cases
from tilesieve.bench._attention.decode_cases import decode_cases
from tilesieve.bench._attention.flex import block_mask
from tilesieve.bench._attention.measure import measure
from tilesieve.bench._attention.patterns import make_pattern
from tilesieve.bench._parallel import run as parallel


def small(mask, peer):
    return Case("test", "", mask, 700, 2, 2, 2, 16, torch.float32, "cpu", (peer,))


@pytest.mark.parametrize("name", ["document", "global_sliding_window", "random_eviction"])
def test_the_block_mask_built_in_strips_is_pytorchs_own(name):
    pattern = make_pattern(name, 2300, "cpu")
    actual = block_mask(pattern, torch.device("cpu"))
    expected = create_block_mask(lambda b, h, q, k: pattern.visible(q, k), None, None, 2300, 2300, "cpu")
    torch.testing.assert_close(actual.as_tuple()[:-1], expected.as_tuple()[:-1], check_stride=True)
    index = torch.arange(2300)
    assert torch.equal(actual.mask_mod(0, 0, index[:, None], index), pattern.visible(index[:, None], index))


@pytest.mark.parametrize("mask", ["causal_document", "short_documents", "document"])
def test_varlen_gets_the_documents_in_arguments_that_this_pytorch_takes(mask, monkeypatch):
    signature = inspect.signature(contenders.varlen_attn)

    def one_document_at_a_time(*positional, **keywords):
        given = signature.bind(*positional, **keywords).arguments
        causal = given.get("is_causal") or given.get("window_size") == (-1, 0)
        offsets = given["cu_seq_q"]
        assert offsets.dtype == torch.int32
        assert given["max_q"] == given["max_k"] == offsets.diff().max()
        tensors = [given[name].transpose(0, 1) for name in ("query", "key", "value")]
        documents = [[x[:, start:end] for x in tensors] for start, end in pairwise(offsets.tolist())]
        outs = [scaled_dot_product_attention(*qkv, is_causal=causal) for qkv in documents]
        return torch.cat(outs, 1).transpose(0, 1)

    monkeypatch.setattr(contenders, "varlen_attn", one_document_at_a_time)
    row = measure(small(mask, "varlen"), ["varlen"])
    assert (list(row["timings"]), row["failures"]) == (["tilesieve", "varlen"], {})


def test_cudnn_fails_rather_than_fall_back_to_another_back_end():
    row = measure(small("causal", "cudnn"), ["cudnn"])
    assert (list(row["timings"]), list(row["failures"])) == (["tilesieve"], ["cudnn"])


def test_masks_that_share_a_predicate_are_compiled_once():
    on_cpu = [replace(case, device="cpu") for case in cases().values()]
    assert len(distinct_flex_graphs(on_cpu)) == 7 * 2 + 2 * 2  # at head sizes 128 and 256


def test_a_worker_that_fails_does_not_stop_the_run(capsys):
    compile_ahead([small("causal", "flex")], flex=True)  # FlexAttention has no backward pass on the CPU
    assert "flex in test did not compile ahead" in capsys.readouterr().err


def test_the_kernels_that_are_compiled_ahead_exist():
    names = [spec.name for spec in kernel_specs("sm_90a")]
    patterns = {pattern for case in (cases() | decode_cases()).values() for pattern in kernel_patterns(case)}
    assert [pattern for pattern in (*patterns, *parallel.KERNELS) if not matching(names, pattern)] == []


@pytest.mark.gpu
def test_a_gpu_case_is_checked_and_measured_beside_varlen():
    row = measure(Case("test", "", "causal_document", 2048, 2, 4, 4, peers=("varlen",)), ["varlen"])
    assert row["correct"]
    assert (list(row["timings"]), row["failures"]) == (["tilesieve", "varlen"], {})
    assert row["memory"]["scratch"] > 0
    assert row["memory"]["peak"] - row["memory"]["scratch"] == 8 * (2 * 2048 * 4 * 128 * 2)


def test_a_yardstick_is_timed_beside_its_case_and_is_no_peer():
    other = replace(small("full", "sdpa"), name="other")
    row = measure(replace(small("causal", "sdpa"), yardstick=other), [])
    assert list(row["timings"]) == ["tilesieve"]
    assert row["yardstick"]["case"] == "other"
    assert row["yardstick"]["flops"]["forward"] > row["flops"]["forward"]
    assert (
        row["yardstick"]["timings"]["backward"]["calls"] == row["timings"]["tilesieve"]["backward"]["calls"]
    )
