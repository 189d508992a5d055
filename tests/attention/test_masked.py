"""Outputs and gradients against float64, under interval masks."""

import math

import pytest
import torch

from attention.harness import INTERVAL_FORMS, PAIRS, SIZES, Data, random_bounds, random_lengths
from tilesieve import masks

TILE = 128


@SIZES
@pytest.mark.parametrize("run", [1, 50, 256])
@pytest.mark.parametrize(("queries", "keys"), [(520, 520), (200, 650), (650, 200)])
@pytest.mark.parametrize(("causal", "columns"), INTERVAL_FORMS)
def test_interval_forms(device, causal, columns, queries, keys, run, size):
    data = Data(device, queries, keys, batch=2, heads=2, size=size)
    data.check_intervals(
        random_bounds(data.generator, 2, 2, queries, keys, causal, columns, run), causal=causal
    )


@SIZES
@pytest.mark.parametrize("mask_batch", [1, 2])
@pytest.mark.parametrize(("kv_heads", "mask_heads"), [(2, 1), (2, 2), (2, 6), (2, 3), (1, 2), (6, 2)])
def test_mask_heads_and_batch(device, kv_heads, mask_heads, mask_batch, size):
    data = Data(device, 270, batch=2, heads=6, kv_heads=kv_heads, size=size)
    data.check_intervals(random_bounds(data.generator, mask_batch, mask_heads, 270, 270, False, 2, run=100))


BUILDERS = {
    "causal_documents": lambda **to: masks.documents([[300, 1, 0, 399], [128, 192, 64, 316]], **to),
    "documents": lambda **to: masks.documents([256, 80, 364], causal=False, **to),
    "documents_then_padding": lambda **to: masks.documents([100, 150], tokens=700, **to),
    "windowed_documents": lambda **to: masks.documents([500, 200], window=150, **to),
    "sliding_window": lambda **to: masks.sliding_window(700, 100, **to),
    "global_tokens": lambda **to: masks.sliding_window(700, 60, causal=False, global_tokens=16, **to),
    "prefix_lm": lambda **to: masks.prefix_lm([200, 30], [450, 250], **to),
    "shared_prompt": lambda **to: masks.shared_prompt([[130, 260, 110], [50, 75, 75]], **to),
    "key_padding": lambda **to: masks.key_padding(lengths=[700, 133], causal=True, **to),
}


@SIZES
@pytest.mark.parametrize("builder", BUILDERS)
def test_builders(device, builder, size):
    Data(device, 700, batch=2, heads=2, kv_heads=1, size=size).check(BUILDERS[builder](device=device))


@PAIRS
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 4.0, "scale": 0.3}, {"scale": -0.1}, {"scale": 0.0}], ids=str
)
def test_every_feature_at_once(device, options, dtype, size):
    data = (
        Data(device, 330, 400, batch=2, heads=4, kv_heads=2, size=size, dtype=dtype).with_sink().with_d_lse()
    )
    data.check_intervals(random_bounds(data.generator, 2, 2, 330, 400, False, 2, run=70), **options)


@SIZES
@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 80, 127, 128, 129, 191, 192, 193, 257])
def test_documents_that_end_around_tile_edges(device, tokens, size):
    Data(device, 2 * tokens, heads=2, size=size).check(masks.documents([tokens, tokens], device=device))


@SIZES
@pytest.mark.parametrize("sink", [False, True])
def test_wholly_hidden_query_and_key_tiles(device, sink, size):
    data = Data(device, 1200, 900, heads=2, size=size)
    bounds = torch.tensor([0, 384, 576, 960]).repeat(1, 1, 900, 1)
    for tile in 0, 3, 4, 7:
        bounds[:, :, tile * TILE : (tile + 1) * TILE, 1] = 1200
    results = (data.with_sink() if sink else data).check_intervals(bounds)
    assert not results["out"][:, :384].any()
    assert not results["d_q"][:, 576:960].any()
    assert not results["d_k"][:, 3 * TILE : 5 * TILE].any()
    assert not results["d_v"][:, 7 * TILE :].any()


@SIZES
def test_everything_hidden(device, size):
    data = Data(device, 300, batch=2, heads=2, kv_heads=1, size=size).with_d_lse()
    results = data.run(masks.key_padding(lengths=[0, 0], tokens=300, device=device))
    assert (results.pop("lse") == -math.inf).all()
    assert not any(each.any() for each in results.values())


@SIZES
def test_long_rows_of_key_tiles_with_holes(device, size):
    """Hidden, partial and full tiles in turn, with one hole longer than the 32 that a warp scans at once."""
    tiles = 110
    data = Data(device, 260, tiles * TILE - 9, heads=2, size=size)
    hidden_rows = torch.tensor([[0, 260], [0, 0], [0, 0], [70, 150], [0, 192], [128, 260]])
    kinds = torch.randint(len(hidden_rows), (1, 2, tiles), generator=data.generator)
    kinds[:, 0, 30:100] = 0
    bounds = torch.nn.functional.pad(hidden_rows[kinds], (0, 2))
    data.check_intervals(bounds.repeat_interleave(TILE, dim=2)[:, :, :-9])


@SIZES
def test_long_columns_of_query_tiles_with_holes(device, size):
    data = Data(device, 9000, 380, heads=2, kv_heads=1, size=size)
    hidden_rows = torch.tensor([[300, 900, 2000, 7000], [0, 100, 8000, 9000], [64, 5000, 5200, 8800]])
    data.check_intervals(hidden_rows.repeat_interleave(TILE, dim=0)[None, None, :380])


@SIZES
@pytest.mark.parametrize("kind", ["dense", "causal", "documents", "mostly_hidden"])
def test_many_uneven_work_items(device, kind, size):
    """On a GPU, over a thousand tiles in each pass, so that every SM takes many in turn."""
    batch, heads = (1, 2) if device == "cpu" else (10, 24)
    data = Data(device, 1100, batch=batch, heads=heads, kv_heads=heads // 2, size=size).with_sink()
    lengths = random_lengths(data.generator, batch, 1100, 5)
    mask = None
    if kind == "documents":
        mask = masks.documents(lengths, tokens=1100, device=device)
    elif kind == "mostly_hidden":
        mask = masks.documents(lengths // 4, tokens=1100, causal=False, device=device)
    data.check(mask, causal=kind == "causal")


@SIZES
@pytest.mark.parametrize("mask_heads", [1, 3, 4, 24])
def test_many_work_items_in_large_groups_of_heads(device, mask_heads, size):
    """With this much work, a GPU sums dK and dV over several query heads at once, if they share a mask."""
    batch, keys = (1, 200) if device == "cpu" else (10, 1100)
    data = Data(device, 200, keys, batch=batch, heads=24, kv_heads=3, size=size)
    data.check_intervals(random_bounds(data.generator, batch, mask_heads, 200, keys, False, 2, run=150))


def test_a_packed_document_gets_what_it_would_alone(device):
    """Documents start at tile edges here, so NaN in the neighbours shows that hidden tiles are skipped."""
    packed = Data(device, 1152, heads=2)
    own = slice(384, 768)
    alone = Data(device, 384, heads=2)
    for name in "q", "k", "v", "d_out":
        getattr(packed, name).fill_(math.nan)[:, own] = getattr(alone, name)
    results = packed.run(masks.documents([384] * 3, device=device))
    alone.compare(
        {name: x[..., own] if name == "lse" else x[:, own] for name, x in results.items()}, causal=True
    )


def test_one_mask_serves_several_layers(device):
    mask = masks.documents([150, 250], device=device)
    for seed, (heads, size) in enumerate([(2, 128), (3, 64), (1, 128)]):
        Data(device, 400, batch=1 + seed, heads=heads, size=size, seed=seed).check(mask)
