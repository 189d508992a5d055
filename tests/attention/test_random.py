"""Seeded random problems, with every feature drawn independently."""

import random

import pytest
import torch

from attention.harness import DTYPES_AND_SIZES, INTERVAL_FORMS, Data, random_bounds, random_lengths
from attention.test_layouts import LAYOUTS
from tilesieve import masks


def draw_length(rng):
    near_an_edge = rng.choice([64, 80, 128, 192]) * rng.randint(1, 3) + rng.randint(-1, 1)
    return rng.choice([rng.randint(1, 40), rng.randint(1, 700), near_an_edge])


def draw_divisor(rng, number):
    return rng.choice([each for each in range(1, number + 1) if number % each == 0])


@pytest.mark.parametrize("seed", range(80))
def test_random_problem(device, seed):
    rng = random.Random(seed)
    kind = rng.choice(["dense", "causal", "intervals", "intervals", "documents"])
    batch, heads, queries = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 6]), draw_length(rng)
    keys = queries if kind == "documents" or rng.random() < 0.3 else draw_length(rng)
    dtype, size = rng.choice(DTYPES_AND_SIZES)
    shape = {"dtype": dtype, "size": size}
    if device == "cpu":
        dtype = rng.choice([torch.float64, torch.float32, torch.float32, dtype])
        shape = {"dtype": dtype, "size": rng.randint(1, 130), "value_size": rng.randint(1, 130)}
    data = Data(
        device, queries, keys, batch=batch, heads=heads, kv_heads=draw_divisor(rng, heads), seed=seed, **shape
    )

    if rng.random() < 0.4:
        data.with_sink()
    if rng.random() < 0.4:
        data.with_d_lse()
    for name in rng.sample(["q", "k", "v", "d_out"], rng.randint(0, 2)):
        setattr(data, name, rng.choice(list(LAYOUTS.values()))(getattr(data, name)))
    options = {
        "scale": rng.choice([None, None, None, 0.02, 0.5, -0.1]),
        "softcap": rng.choice([None] * 3 + [3.0, 30.0]),
    }

    mask_batch = rng.choice([1, batch])
    if kind == "intervals":
        causal, columns = rng.choice(INTERVAL_FORMS)
        mask_shape = mask_batch, draw_divisor(rng, heads), queries, keys
        bounds = random_bounds(
            data.generator, *mask_shape, causal, columns, run=rng.choice([1, 30, 128, 300])
        )
        data.check_intervals(bounds, causal=causal, **options)
    elif kind == "documents":
        lengths = random_lengths(data.generator, mask_batch, rng.choice([keys, keys // 2]), rng.randint(1, 8))
        data.check(masks.documents(lengths, tokens=keys, causal=rng.random() < 0.5, device=device), **options)
    else:
        data.check(causal=kind == "causal", **options)
