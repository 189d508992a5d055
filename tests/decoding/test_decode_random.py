"""Seeded random caches. On a GPU they keep to the listed kernels, and one for misaligned rows."""

import random

import torch

import tilesieve
from attention import reference
from attention.harness import INTERVAL_FORMS, random_bounds, visible_under
from attention.test_layouts import ALIGNED_LAYOUTS, LAYOUTS
from attention.test_random import HALVES, draw_length
from decoding.caches import Cache, guarded_decode
from seeds import seeds

# (size, value size, fewest rows, most rows, may be masked). Rows are queries times heads per KV head.
SHAPES = [
    *((size, size, 1, 16, True) for size in (64, 40, 128, 128, 128, 80, 256)),
    (128, 104, 1, 16, True),
    (128, 128, 33, 96, False),
    (192, 128, 1, 16, False),
    (576, 512, 33, 48, False),
]
# These would give the keys that hold NaN to other sequences, or two heads the same keys.
EXPANDING = "expanded_batch", "expanded_heads"


def draw_cache(rng, device, seed):
    size, value_size, fewest, most, maskable = rng.choice(SHAPES)
    group, queries = rng.choice(
        [
            (g, q)
            for g in (1, 2, 3, 4, 7, 8, 16, 40)
            for q in (1, 1, 1, 2, 3, 5, 12)
            if fewest <= g * q <= most
        ]
    )
    kv_heads = 1 if most > 16 else rng.randint(1, 3)
    lengths = [rng.choice([0, 1, 1, 1, 1]) * draw_length(rng, 4) for _ in range(rng.randint(1, 3))]
    cache = Cache(
        device,
        lengths,
        queries,
        capacity=max(lengths) + rng.choice([1, 70]),
        page_size=rng.choice([None, None, 1, 16, 16, 24, 64, 256]),
        heads=group * kv_heads,
        kv_heads=kv_heads,
        size=size,
        value_size=value_size,
        dtype=rng.choice(HALVES + [torch.float32, torch.float64] * (device == "cpu")),
        seed=seed,
    )
    return cache.sharing_kv() if size > 512 else cache, maskable


@seeds(cpu=20, cuda=400)
def test_random_cache(backend, seed):
    rng = random.Random(seed)
    cache, maskable = draw_cache(rng, backend, seed)
    (batch, queries, heads, size), capacity = cache.q.shape, cache.k.shape[1]
    if rng.random() < 0.4:
        cache.with_sink()
    reach = {"causal": rng.random() < 0.6, "window": rng.choice([None, None, rng.randint(1, 300), (90, 2)])}
    scale, mask, visible = rng.choice([None, None, 0.02, 0.5]), None, cache.visible(**reach).cpu()
    if maskable and rng.random() < 0.4:
        causal, columns = rng.choice(INTERVAL_FORMS)
        planes = rng.choice([1, batch]), rng.choice([1, cache.k.shape[2], heads])
        bounds = random_bounds(
            cache.generator, *planes, queries, capacity, causal, columns, rng.choice([1, 150])
        )
        mask = tilesieve.masks.intervals(bounds.to(backend), causal=causal, query_length=queries)
        visible = visible & visible_under(bounds, queries, causal)

    arguments = cache.arguments(mask, scale=scale, **reach)
    usual = (cache.dtype, size, mask) == (torch.bfloat16, 128, None) and heads * queries <= 16
    layouts = LAYOUTS if backend == "cpu" or usual else ALIGNED_LAYOUTS
    for name in ["q"] if cache.shared else rng.sample(["q", "k", "v"], rng.randint(0, 3)):
        arguments[name] = layouts[rng.choice([each for each in layouts if each not in EXPANDING])](
            arguments[name]
        )
    out, lse = guarded_decode(arguments)
    q, k, v, sink = (None if x is None else x.cpu() for x in (cache.q, cache.k, cache.v, cache.sink))
    reference.check({"out": out.cpu(), "lse": lse.cpu()}, q, k, v, visible, sink=sink, scale=scale)
