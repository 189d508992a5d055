"""Outputs and gradients against float64, at the lengths where a GPU schedules its work differently."""

import pytest
import torch

from attention.harness import Data, attention_with, deterministic_algorithms
from tilesieve import masks

pytestmark = pytest.mark.gpu


class TestPairedBlocks:
    """From 4096 queries on, two blocks share a tile of 256 queries, if heads are of size 128.

    In the last tile, the lengths give the two blocks 128 and 128 queries, 1 and 0, 128 and 1, and 48 and 0.
    There are more tiles than pairs of SMs, so that a pair goes on from one to the next.
    """

    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(("queries", "keys"), [(4096, 128), (4097, 1), (4225, 300), (4400, 641)])
    def test_few_keys_shared_heads_and_a_sink(self, queries, keys, causal):
        data = Data("cuda", queries, keys, batch=2, heads=6, kv_heads=2).with_sink().with_d_lse()
        data.check(causal=causal)

    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(("queries", "keys"), [(4096, 4096), (4097, 4097), (4225, 4600), (4400, 4400)])
    def test_at_least_as_many_keys(self, queries, keys, causal):
        Data("cuda", queries, keys, heads=5).check(causal=causal)

    def test_softcap(self):
        Data("cuda", 4225, 2000, heads=5).with_sink().check(causal=True, softcap=5.0, scale=0.3)


@pytest.mark.parametrize(("global_tokens", "causal"), [(16, False), (200, False), (16, True)])
def test_global_tokens_in_more_heads_than_fit_in_l2(global_tokens, causal):
    """The last 12 heads have early tickets for two tiles each, which only a tile of global tokens takes."""
    mask = masks.sliding_window(4300, 60, causal=causal, global_tokens=global_tokens, device="cuda")
    Data("cuda", 4300, heads=15).check(mask)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kind", ["dense", "causal", "key_padding"])
@pytest.mark.parametrize(("queries", "keys"), [(12001, 5), (5000, 260)])
def test_many_more_queries_than_keys(queries, keys, kind, size):
    """Most blocks of the backward pass get no key tile, and only finish dQ for the others."""
    data = Data("cuda", queries, keys, batch=2, heads=2, kv_heads=1, size=size)
    mask = None
    if kind == "key_padding":
        mask = masks.key_padding(lengths=[keys, keys // 3], query_length=queries, device="cuda")
    data.check(mask, causal=kind == "causal")


class TestChoiceOnTheDevice:
    """Once the sums of dQ outgrow L2, the device picks the backward kernels that suit an interval mask."""

    @staticmethod
    def data(kv_heads, size=128):
        return Data("cuda", 1100, batch=8, heads=32, kv_heads=kv_heads, size=size).with_sink().with_d_lse()

    @pytest.mark.parametrize(("kv_heads", "size"), [(32, 128), (1, 128), (8, 96)])
    def test_short_documents_get_the_kernels_with_one_owner(self, kv_heads, size):
        data, mask = self.data(kv_heads, size), masks.documents([300, 7, 250, 143, 400], device="cuda")
        results = data.check(mask)
        with deterministic_algorithms():
            repeated = data.differentiate(attention_with(mask))
        assert all(map(torch.equal, results.values(), repeated.values()))

    @pytest.mark.parametrize("kv_heads", [32, 1])
    def test_a_long_mask(self, kv_heads):
        self.data(kv_heads).check(masks.documents([1000, 100], causal=False, device="cuda"))
