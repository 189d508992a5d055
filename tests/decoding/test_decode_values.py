"""Decoding against float64. Every case has NaN in the unused part of its cache."""

import math
import random

import pytest
import torch

import tilesieve
from attention.harness import INTERVAL_FORMS, PAIRS, random_bounds
from decoding.caches import Cache, guarded_decode

UNEVEN = [1, 1500, 0, 33, 257, 32]


@PAIRS
@pytest.mark.parametrize("page_size", [None, 16])
def test_uneven_lengths(device, dtype, size, page_size):
    Cache(device, UNEVEN, page_size=page_size, dtype=dtype, size=size).check()


def test_nan_in_unused_slots_does_not_reach_the_output(device):
    cache = Cache(device, [32, 64, 96, 48], capacity=128, heads=8, kv_heads=8, size=64, dtype=torch.float16)
    arguments = cache.arguments()
    assert arguments["v"][0, 32:].isnan().all()
    results = guarded_decode(arguments)
    assert results[0].isfinite().all()
    cache.compare(results)


def test_without_lengths_all_of_the_capacity_is_used(device):
    for page_size in None, 24:
        cache = Cache(device, [600, 600], 3, page_size=page_size)
        cache.compare(guarded_decode(cache.arguments(causal=True) | {"lengths": None}), causal=True)


@pytest.mark.parametrize("page_size", [1, 3, 17, 64, 200, 2048])
def test_page_sizes(device, page_size):
    Cache(device, UNEVEN, 2, page_size=page_size).check(causal=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries"),
    [(1, 1, 1), (32, 8, 1), (17, 17, 2), (14, 2, 2), (8, 2, 5), (71, 1, 1), (6, 2, 50), (3, 1, 300)],
)
def test_any_group_of_heads_and_number_of_queries(device, heads, kv_heads, queries):
    cache = Cache(device, [700, 2, 290], queries, heads=heads, kv_heads=kv_heads, page_size=16)
    cache.with_sink().check(causal=True)


@pytest.mark.parametrize(
    ("size", "value_size", "shared"),
    [
        (80, 80, False),
        (128, 72, True),
        (192, 128, False),
        (256, 256, False),
        (320, 320, True),
        (512, 512, True),
        (576, 512, False),
        (576, 512, True),
        (37, 21, False),
    ],
)
def test_head_sizes(device, size, value_size, shared):
    cache = Cache(device, [400, 45], 2, size=size, value_size=value_size, page_size=16)
    (cache.sharing_kv() if shared else cache).check(causal=True)


def test_latent_attention_with_many_heads(device):
    cache = Cache(device, [700, 45], heads=128, kv_heads=1, size=576, value_size=512, page_size=64)
    cache.sharing_kv().check(scale=192**-0.5)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        *(("cpu", dtype) for dtype in (torch.float64, torch.bfloat16, torch.float16)),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_dtypes(device, dtype):
    Cache(device, UNEVEN, 2, dtype=dtype, size=64, page_size=16).with_sink().check(causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 2, 100, (300, 2), (1, 3), (None, 2), (70, None), 2**40])
def test_causality_and_windows_count_from_the_used_length(device, causal, window):
    Cache(device, [3, 1000, 0, 130], 4, page_size=16).check(causal=causal, window=window)


@pytest.mark.parametrize("window", [5, (300, 2)])
def test_a_window_is_that_of_the_masks(device, window):
    cache = Cache(device, [700], 4)
    mask = tilesieve.masks.sliding_window(700, window, causal=False, query_length=4, device=device)
    assert torch.equal(cache.visible(window=window), mask.to_dense())
    cache.check(window=window)


@pytest.mark.parametrize(
    "options", [{"softcap": 1.5}, {"scale": -0.2}, {"scale": 0.0}, {"scale": 3.0}], ids=str
)
def test_scale_and_softcap(device, options):
    Cache(device, UNEVEN, 2).with_sink().check(causal=True, **options)


def test_a_sink_counts_once_however_a_sequence_is_split(device):
    cache = Cache(device, [6000, 0, 5]).with_sink()
    cache.sink += 8
    out, lse = cache.check()
    assert not out[1].any()
    torch.testing.assert_close(lse[1, :, 0], cache.sink)


def test_parts_with_very_different_maxima(device):
    cache = Cache(device, [4000])
    cache.k[:, 1000:1100] *= 60
    cache.k[:, 2500:] /= 60
    cache.check()


@pytest.mark.parametrize(("causal", "columns"), INTERVAL_FORMS)
@pytest.mark.parametrize(
    ("mask_heads", "queries", "run"), [(1, 1, 200), (2, 4, 1), (8, 3, 150), (1, 140, 300)]
)
def test_interval_masks(device, causal, columns, mask_heads, queries, run):
    cache = Cache(device, [1200, 530, 7], queries, page_size=24)
    bounds = random_bounds(cache.generator, 3, mask_heads, queries, 1200, causal, columns, run)
    cache.check(tilesieve.masks.intervals(bounds.to(device), causal=causal, query_length=queries))


def test_a_mask_is_narrowed_by_causality_and_a_window(device):
    cache = Cache(device, [2000, 900], 3)
    keep = (torch.rand(2, 2000, generator=cache.generator) < 0.7).to(device)
    keep[:, 1280:1700] = False
    cache.check(tilesieve.masks.key_padding(keep, query_length=3), causal=True, window=850)


@pytest.mark.parametrize(("batch", "block_heads", "queries"), [(2, 2, 1), (1, 8, 3), (2, 1, 130)])
def test_block_masks(device, batch, block_heads, queries):
    cache = Cache(device, [2000, 1100], queries, page_size=40)
    keep = torch.rand(batch, block_heads, math.ceil(queries / 128), 16, generator=cache.generator) < 0.3
    window = tilesieve.masks.sliding_window(2000, 1800, query_length=queries, device=device)
    cache.check(tilesieve.masks.blocks(keep.to(device), window), causal=True)


def test_a_mask_of_more_tiles_than_a_block_has_threads(device):
    cache = Cache(device, [140_000], heads=1, kv_heads=1, size=64, dtype=torch.float16)
    keep = torch.arange(140_000, device=device) // 128 % 37 == 5
    cache.check(tilesieve.masks.key_padding(keep, query_length=1))


def test_more_sequences_than_blocks(device):
    lengths = random.Random(0).choices([0, 1, 5, 31, 33, 64], k=1500)
    Cache(device, lengths, heads=2, kv_heads=1, size=64, dtype=torch.float16, page_size=16).check()


@pytest.mark.parametrize(("batch", "queries", "capacity"), [(0, 1, 32), (2, 0, 32), (2, 1, 0)])
@pytest.mark.parametrize("paged", [False, True])
def test_empty_tensors(device, batch, queries, capacity, paged):
    q = torch.ones(batch, queries, 4, 128, dtype=torch.bfloat16, device=device)
    k = q.new_ones((3, 16, 2, 128) if paged else (batch, capacity, 2, 128))
    table = torch.zeros(batch, capacity // 16, dtype=torch.int32, device=device) if paged else None
    out, lse = tilesieve.decode_attention(q, k, k.clone(), page_table=table, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 4, queries), -math.inf, device=device))


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def interleaved(x):
    """As when keys and values share an allocation, page by page."""
    return torch.stack([torch.full_like(x, math.nan), x], 1)[:, 1]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def spaced(x):
    return x.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("layout", [heads_first, interleaved, misaligned, spaced])
@pytest.mark.parametrize("names", [("q", "k"), ("v",)], ids="".join)
def test_any_strides(device, layout, names):
    cache = Cache(device, [300, 77, 120], 2, page_size=16).with_sink()
    arguments = cache.arguments(causal=True)
    arguments |= {name: layout(arguments[name]) for name in names}
    arguments |= {name: spaced(arguments[name]) for name in ("lengths", "page_table", "sink")}
    cache.compare(guarded_decode(arguments), causal=True)


def test_sequences_may_share_pages(device):
    cache = Cache(device, [640, 640], page_size=16)
    cache.k[1], cache.v[1] = cache.k[0], cache.v[0]
    arguments = cache.arguments()
    cache.lengths[1] = 100
    cache.compare(guarded_decode(arguments | {"page_table": arguments["page_table"][:1].expand(2, -1)}))


def test_the_cpu_gives_the_same_bits_with_any_number_of_threads():
    arguments = Cache("cpu", UNEVEN, 2, page_size=16).arguments()
    before = torch.get_num_threads()
    try:
        results = []
        for threads in 1, 3:
            torch.set_num_threads(threads)
            results.append(guarded_decode(arguments))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
