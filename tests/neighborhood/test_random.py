"""Seeded random problems, with every feature drawn independently."""

import random

import pytest
import torch

from attention.test_layouts import LAYOUTS
from attention.test_random import draw_divisor
from neighborhood.harness import GridData
from neighborhood.windows import random_grid

LONGEST = {1: 400, 2: 26, 3: 9}

# Each compiles kernels of its own: (axes, dtype, size, value size, bias, masks).
GPU_VARIANTS = [
    (1, torch.bfloat16, 64, 64, False, False),
    (1, torch.float32, 12, 12, True, True),
    (2, torch.bfloat16, 32, 32, False, False),
    (2, torch.bfloat16, 32, 32, True, False),
    (2, torch.float16, 64, 64, False, True),
    (2, torch.float32, 32, 32, True, True),
    (3, torch.bfloat16, 128, 128, False, False),
    (3, torch.float16, 72, 40, True, True),
]


def random_data(rng, device, axes, dtype, size, value_size, bias, masks):
    heads = rng.choice([1, 2, 3, 4])
    data = GridData(
        device,
        random_grid(rng, axes, LONGEST[axes]),
        batch=rng.randint(1, 2),
        heads=heads,
        kv_heads=draw_divisor(rng, heads),
        size=size,
        value_size=value_size,
        dtype=dtype,
        seed=rng.getrandbits(32),
    )
    if bias:
        data.with_bias(rng.choice([None, dtype]))
    if masks:
        data.with_key_mask(rng.choice([0.1, 0.8]))
    if rng.random() < 0.4:
        data.with_extra_keys(rng.choice([1, 7, 64, 130]), masked=masks)
    if rng.random() < 0.4:
        data.with_d_lse()
    return data


def draw_scale(rng):
    return rng.choice([None, None, None, 0.02, 0.5, -0.1, 0.0])


@pytest.mark.parametrize("seed", range(120))
def test_random_problem_on_the_cpu(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16])
    sizes = rng.randint(1, 70), rng.randint(1, 70)
    data = random_data(rng, "cpu", rng.randint(1, 3), dtype, *sizes, rng.random() < 0.5, rng.random() < 0.3)
    for name in rng.sample(["q", "k", "v", "d_out", "extra_k", "extra_v"], rng.randint(0, 3)):
        if getattr(data, name) is not None:
            setattr(data, name, rng.choice(list(LAYOUTS.values()))(getattr(data, name)))
    data.check(scale=draw_scale(rng))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("variant", range(len(GPU_VARIANTS)))
def test_random_problem_on_the_gpu(variant, seed):
    rng = random.Random(100 * variant + seed)
    random_data(rng, "cuda", *GPU_VARIANTS[variant]).check(scale=draw_scale(rng))
