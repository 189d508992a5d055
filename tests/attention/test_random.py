"""Seeded random problems. On a GPU they keep to the kernels that `tilesieve precompile` lists."""

import contextlib
import math
import random

import torch

from attention.harness import (
    INTERVAL_FORMS,
    Data,
    deterministic_algorithms,
    random_bounds,
    random_lengths,
    visible_under,
)
from attention.test_layouts import ALIGNED_LAYOUTS, LAYOUTS
from masks import predicates
from seeds import seeds
from tilesieve import masks
from tilesieve._native import library

HALVES = [torch.bfloat16, torch.float16]
SQUARE_MASKS = ["documents", "prefix_lm", "shared_prompt"]
MASKS = ["dense", "causal", "causal", "intervals", "intervals", "window", "padding", "blocks", *SQUARE_MASKS]
RARE_SIZES = [(80, 80), (96, 72), (192, 128), (136, 40), (256, 256), (200, 248), (512, 512), (576, 512)]


def draw_length(rng, tiles=3):
    near_an_edge = rng.choice([64, 80, 128, 192]) * rng.randint(1, tiles) + rng.randint(-1, 1)
    return rng.choice([rng.randint(1, 40), rng.randint(1, 200 * tiles), near_an_edge])


def draw_divisor(rng, number):
    return rng.choice([each for each in range(1, number + 1) if number % each == 0])


def draw_layouts(rng, data, layouts, names=("q", "k", "v", "d_out")):
    """Gives a few of the tensors one of `layouts`, or else makes q, k and v slices of one tensor."""
    operands = data.q, data.k, data.v
    if rng.random() < 0.3 and len({(x.shape[1], x.shape[3]) for x in operands}) == 1:
        data.q, data.k, data.v = torch.cat(operands, 2).split([x.shape[2] for x in operands], 2)
        return
    for name in rng.sample(names, rng.randint(0, 3)):
        if getattr(data, name) is not None:
            setattr(data, name, rng.choice(list(layouts.values()))(getattr(data, name)))


def draw_heads(rng, device):
    """(dtype, size, value size). A GPU pads the sizes to those of a kernel."""
    if device == "cpu":
        dtype = rng.choice([torch.float64, torch.float32, torch.float32, rng.choice(HALVES)])
        return dtype, rng.randint(1, 130), rng.randint(1, 130)
    warp_level = library().warp_level_forced()
    if not warp_level and rng.random() < 0.2:
        return torch.bfloat16, *rng.choice(RARE_SIZES)
    size = rng.choice([64, 128])
    shortfalls = [0, 0, 8] if warp_level else [0, 0, 0, 0, 8, 16, 24]
    return rng.choice(HALVES), size - rng.choice(shortfalls), size - rng.choice(shortfalls)


def draw_documents(rng, data, kind, batch):
    tokens = data.k.shape[1]
    lengths = random_lengths(data.generator, batch, rng.choice([tokens, tokens // 2]), 2 * rng.randint(1, 4))
    on_device = lengths.to(data.device)
    if kind == "documents":
        options = {"causal": rng.random() < 0.5, "window": rng.choice([None, None, rng.randint(1, 150)])}
        mask = masks.documents(on_device, tokens=tokens, **options)
        visible = [predicates.documents(row, tokens, **options) for row in lengths.tolist()]
    elif kind == "prefix_lm":
        mask = masks.prefix_lm(on_device // 3, on_device, tokens=tokens)
        visible = [predicates.prefix_lm((row // 3).tolist(), row.tolist(), tokens) for row in lengths]
    else:
        mask = masks.shared_prompt(on_device.view(batch, 2, -1), tokens=tokens)
        visible = [predicates.shared_prompt(row.view(2, -1).tolist(), tokens) for row in lengths]
    return mask, torch.stack(visible)[:, None]


def draw_mask(rng, data, kind):
    """A mask, and on the CPU what it should show, worked out without it."""
    (batch, queries, heads, _), keys, device = data.q.shape, data.k.shape[1], data.device
    batch, heads, causal = rng.choice([1, batch]), draw_divisor(rng, heads), rng.random() < 0.5
    if kind in SQUARE_MASKS:
        return draw_documents(rng, data, kind, batch)
    if kind == "intervals":
        causal, columns = rng.choice(INTERVAL_FORMS)
        run = rng.choice([1, 30, 128, 300])
        bounds = random_bounds(data.generator, batch, heads, queries, keys, causal, columns, run)
        mask = masks.intervals(bounds.to(device), causal=causal, query_length=queries)
        return mask, visible_under(bounds, queries, causal)

    options = {"causal": causal, "query_length": queries}
    if kind == "window":
        window, global_tokens = rng.randint(1, 200), rng.choice([0, rng.randint(0, min(keys, 20))])
        global_tokens *= causal or queries <= keys
        mask = masks.sliding_window(keys, window, global_tokens=global_tokens, device=device, **options)
        return mask, predicates.sliding_window(keys, window, causal, global_tokens, queries)[None, None]
    band = predicates.band(queries, keys, causal)
    if kind == "padding":
        keep = torch.rand(batch, keys, generator=data.generator) < rng.choice([0.05, 0.9])
        return masks.key_padding(keep.to(device), **options), keep[:, None, None] & band
    shape = batch, heads, math.ceil(queries / 128), math.ceil(keys / 128)
    keep = torch.rand(shape, generator=data.generator) < 0.7
    return masks.blocks(keep.to(device), tokens=keys, **options), predicates.blocks(
        keep, queries, keys
    ) & band


@seeds(cpu=60, cuda=600, warp_level=200)
def test_random_problem(backend, seed):
    rng = random.Random(seed)
    on_gpu, warp_level = backend != "cpu", library().warp_level_forced()
    dtype, size, value_size = draw_heads(rng, backend)
    kind = rng.choice([each for each in MASKS if each != "blocks" or size > 64 or not on_gpu])
    batch, heads = rng.choice([(b, h) for b in (1, 2, 3) for h in (1, 2, 3, 4, 6) if b * h <= 6])
    tiles = 1 if size > 128 else 2 if batch * heads > 2 else 3
    queries = draw_length(rng, tiles)
    keys = queries if kind in SQUARE_MASKS or rng.random() < 0.3 else draw_length(rng, tiles)
    if queries <= 16:
        keys = min(keys, 255)  # more would go to the decoding kernels, which have their own cases
    shape = {"batch": batch, "heads": heads, "kv_heads": draw_divisor(rng, heads), "value_size": value_size}
    data = Data(backend, queries, keys, size=size, dtype=dtype, seed=seed, **shape)

    if rng.random() < 0.4:
        data.with_sink()
    if rng.random() < 0.4:
        data.with_d_lse()
    draw_layouts(rng, data, ALIGNED_LAYOUTS if on_gpu and warp_level else LAYOUTS)
    options = {"scale": rng.choice([None, None, None, 0.02, 0.5])}
    deterministic = rng.random() < 0.2
    if not on_gpu or not (warp_level or deterministic or (size, value_size) in RARE_SIZES):
        options |= rng.choice([{}, {}, {}, {"scale": -0.1}, {"softcap": 3.0}, {"softcap": 30.0}])

    mask, visible = (None, None) if kind in ("dense", "causal") else draw_mask(rng, data, kind)
    with deterministic_algorithms() if deterministic else contextlib.nullcontext():
        results = data.run(mask, causal=kind == "causal", **options)
    data.compare_on_the_cpu(results, visible, causal=kind == "causal", **options)
