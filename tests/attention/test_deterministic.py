"""The GPU's backward pass under `torch.use_deterministic_algorithms`."""

import math

import pytest
import torch

from attention.harness import PAIRS, Data, attention_with, deterministic_algorithms, random_bounds
from tilesieve import masks

pytestmark = pytest.mark.gpu

TOKENS = 1500
LENGTHS = [700, 1, 290, 509]
MASKS = {
    "dense": dict,
    "causal": lambda: {"causal": True},
    "documents": lambda: {"mask": masks.documents(LENGTHS, device="cuda")},
    "global_window": lambda: {
        "mask": masks.sliding_window(TOKENS, 100, causal=False, global_tokens=16, device="cuda")
    },
    "per_head_intervals": lambda: {
        "mask": masks.intervals(
            random_bounds(torch.Generator().manual_seed(0), 2, 8, TOKENS, TOKENS, False, 4, 90).cuda()
        )
    },
}


@pytest.fixture(autouse=True)
def _deterministic():
    with deterministic_algorithms():
        yield


def assert_repeats_its_bits(data, first, function):
    """Products on another stream shift which block takes which item, and when."""
    side, matrix = torch.cuda.Stream(), data.randn(1024, 1024)
    torch.cuda.synchronize()
    changed = []
    for run in range(100):
        with torch.cuda.stream(side):
            for _ in range(run % 4):
                matrix @ matrix
        changed += [(x != first[name]).any() for name, x in data.differentiate(function).items()]
    torch.cuda.synchronize()
    assert not torch.stack(changed).any()


@PAIRS
@pytest.mark.parametrize("kind", MASKS)
def test_a_hundred_runs_under_shared_heads(kind, dtype, size):
    data = Data("cuda", TOKENS, batch=2, heads=8, kv_heads=2, size=size, dtype=dtype).with_sink().with_d_lse()
    options = MASKS[kind]()
    assert_repeats_its_bits(data, data.check(**options), attention_with(**options))


@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (256, 256), (576, 512)])
def test_a_hundred_runs_of_wide_heads(size, value_size):
    data = Data("cuda", TOKENS, heads=4, kv_heads=1, size=size, value_size=value_size)
    options = MASKS["documents"]()
    assert_repeats_its_bits(data, data.check(**options), attention_with(**options))


def test_a_hundred_runs_where_one_item_takes_all_its_query_heads():
    data = Data("cuda", TOKENS, batch=5, heads=16, kv_heads=8)
    assert_repeats_its_bits(data, data.check(causal=True), attention_with(causal=True))


@pytest.mark.parametrize(("queries", "keys"), [(4097, 4097), (4400, 300), (130, 4225)])
def test_long_and_uneven_lengths(queries, keys):
    Data("cuda", queries, keys, heads=6, kv_heads=3).check(causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (76, 1), (63, 129), (5, 0), (0, 5)])
def test_few_tokens(queries, keys):
    Data("cuda", queries, keys, batch=2, heads=2).with_sink().check(causal=True)


@pytest.mark.parametrize("options", [{"softcap": 5.0, "scale": 0.3}, {"scale": -0.1}], ids=str)
def test_other_forms_of_score(options):
    Data("cuda", 400, heads=2).check(masks.documents([300, 100], device="cuda"), **options)


def test_padding_may_hold_nan():
    data = Data("cuda", 400, batch=3, heads=2)
    keep = (torch.rand(3, 400, generator=data.generator) < torch.tensor([[0.8], [0.02], [0]])).cuda()
    mask = masks.key_padding(keep)
    clean = data.check(mask)
    data.k[~keep] = data.v[~keep] = math.nan
    torch.testing.assert_close(data.run(mask), clean, rtol=0, atol=0)


def test_a_packed_sequence_gets_what_it_would_alone():
    packed = Data("cuda", TOKENS, heads=4, kv_heads=2)
    results = packed.run(masks.documents(LENGTHS, device="cuda"))
    for rows in torch.arange(TOKENS, device="cuda").split(LENGTHS):
        alone = Data("cuda", len(rows), heads=4, kv_heads=2)
        vars(alone).update({name: x[:, rows] for name, x in packed.tensors().items()})
        alone.compare(
            {name: x[..., rows] if name == "lse" else x[:, rows] for name, x in results.items()}, causal=True
        )


@pytest.mark.sanitize
def test_under_the_sanitizer():
    data = Data("cuda", 200, heads=2, kv_heads=1)
    mask = masks.key_padding(lengths=[131], tokens=200, causal=True, device="cuda")
    data.compare_on_the_cpu(data.differentiate(attention_with(mask)), mask.to_dense().cpu())
