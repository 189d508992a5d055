"""Seeded random problems, with every feature drawn independently."""

import math
import random

import pytest
import torch

from attention.test_layouts import ALIGNED_LAYOUTS, LAYOUTS
from attention.test_random import HALVES, draw_divisor, draw_layouts
from neighborhood.harness import GridData
from neighborhood.windows import Grid, random_grid
from seeds import seeds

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


OPERANDS = "q", "k", "v", "d_out", "extra_k", "extra_v"


def random_data(rng, device, grid, dtype, size, value_size, bias, masks, extra_keys=None):
    heads = rng.choice([1, 2, 3, 4])
    data = GridData(
        device,
        grid,
        batch=rng.randint(1, 2) if heads * grid.tokens < 800 else 1,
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
    if extra_keys is None:
        extra_keys = rng.choice([1, 7, 64, 130]) if rng.random() < 0.4 else 0
    if extra_keys:
        data.with_extra_keys(extra_keys, masked=masks)
    if rng.random() < 0.4:
        data.with_d_lse()
    return data


def draw_scale(rng):
    return rng.choice([None, None, None, 0.02, 0.5, -0.1, 0.0])


def on_the_cpu(rng):
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, *HALVES])
    axes, sizes = rng.randint(1, 3), (rng.randint(1, 70), rng.randint(1, 70))
    features = rng.random() < 0.5, rng.random() < 0.3
    data = random_data(rng, "cpu", random_grid(rng, axes, LONGEST[axes]), dtype, *sizes, *features)
    draw_layouts(rng, data, LAYOUTS, OPERANDS)
    return data


def small_window(rng, device):
    """For the warp-level kernels that `tilesieve precompile` lists."""
    grid = random_grid(rng, 2, 18, widest=7)
    dtype = rng.choice([*HALVES, *HALVES, torch.float32])
    biased = dtype in HALVES and rng.random() < 0.5
    size = rng.choice([32, 32, 24])
    data = random_data(rng, device, grid, dtype, size, size, biased, rng.random() < 0.3, extra_keys=0)
    draw_layouts(rng, data, ALIGNED_LAYOUTS, OPERANDS)
    return data


def large_window(rng, device):
    """For Hopper's own kernels, which need equal dilation groups and 160 keys for each query."""
    axes = rng.randint(1, 3)
    drawn = random_grid(rng, axes, {1: 330, 2: 19, 3: 7}[axes])
    shape = tuple(length - length % step for length, step in zip(drawn.shape, drawn.dilation, strict=True))
    grid = Grid(shape, **drawn.options)
    extra_keys = max(160 - math.prod(grid.window), 0) + rng.choice([0, 0, 0, 1, 70])
    dtype, size = rng.choice(
        [(torch.bfloat16, 96), *((dtype, size) for dtype in HALVES for size in (64, 128))]
    )
    data = random_data(rng, device, grid, dtype, size, size, False, rng.random() < 0.3, extra_keys)
    draw_layouts(rng, data, LAYOUTS, OPERANDS)
    return data


@seeds(cpu=100, cuda=360)
def test_random_problem(backend, seed):
    rng = random.Random(seed)
    if backend == "cpu":
        on_the_cpu(rng).check(scale=draw_scale(rng))
        return
    data, scale = rng.choice([small_window, large_window])(rng, backend), rng.choice([None, None, 0.02, 0.5])
    compare = data.compare if data.dtype == torch.float32 else data.compare_on_the_cpu
    compare(data.run(scale=scale), scale=scale)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("variant", range(len(GPU_VARIANTS)))
def test_random_problem_on_rare_kernels(variant, seed):
    rng = random.Random(100 * variant + seed)
    axes, *features = GPU_VARIANTS[variant]
    random_data(rng, "cuda", random_grid(rng, axes, LONGEST[axes]), *features).check(scale=draw_scale(rng))
