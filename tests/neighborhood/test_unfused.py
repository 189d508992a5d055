"""The scores and the weighted sum, as separate operators."""

import math
import random

import pytest
import torch

import tilesieve
from attention.harness import poisoned_allocations
from attention.test_layouts import LAYOUTS
from neighborhood.harness import GridData
from neighborhood.windows import Grid, random_grid

GRIDS = [
    Grid((300,), 5, dilation=7),
    Grid((150,), 70, stride=3, causal=True),
    Grid((19, 23), (7, 5), dilation=(2, 3)),
    Grid((12, 17), (4, 9), stride=(3, 2), causal=(False, True)),
    Grid((5, 9, 8), (3, 4, 1), stride=(1, 2, 1), dilation=(1, 2, 3), causal=(True, False, False)),
]
SMALL = Grid((4, 5), (3, 2), dilation=(1, 2), causal=(True, False))


def exact_scores(grid, q, k, bias=None):
    keys, entries, seen = (x.to(q.device) for x in grid.slots)
    scores = torch.einsum("bthd,btshd->bths", q, k[:, keys])
    if bias is not None:
        scores = scores + bias.flatten(1)[:, entries].transpose(0, 1)
    return scores.masked_fill(~seen[:, None], -math.inf)


def exact_sum(grid, weights, v):
    keys, _, seen = (x.to(v.device) for x in grid.slots)
    return torch.einsum("bths,btshd->bthd", weights.masked_fill(~seen[:, None], 0), v[:, keys])


def our_scores(grid, q, k, bias=None):
    q, k = (x.unflatten(1, grid.shape) for x in (q, k))
    return tilesieve.neighborhood_scores(q, k, **grid.options, bias=bias).flatten(1, -3)


def our_sum(grid, weights, v):
    weights, v = (x.unflatten(1, grid.shape) for x in (weights, v))
    return tilesieve.neighborhood_sum(weights, v, **grid.options).flatten(1, -3)


def with_gradients(function, grid, inputs, seed):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(grid, *leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, seed)


def check(ours, exact, grid, inputs, seed):
    """Each element is a sum of products. It may err by its own rounding, and a little of its terms' sizes."""
    with poisoned_allocations():
        results = with_gradients(ours, grid, inputs, seed)
    wide = [x.double() for x in inputs]
    expected = with_gradients(exact, grid, wide, seed.double())
    sizes = with_gradients(exact, grid, [x.abs() for x in wide], seed.double().abs())

    narrow = torch.finfo(seed.dtype)
    # A bias is added to rounded scores, and its gradient is rounded after the sum over the batch.
    of_terms = 2.0**-48 if narrow.bits == 64 else max(2.0**-18, narrow.eps / 2 * (len(inputs) == 3))
    for index, (result, value, size) in enumerate(zip(results, expected, sizes, strict=True)):
        assert (result.shape, result.dtype) == (value.shape, seed.dtype)
        allowed = narrow.eps * value.abs() + of_terms * size.abs() + narrow.smallest_normal
        right = torch.where(value.isfinite(), (result - value).abs() <= allowed, result == value)
        assert right.all(), f"result {index} is wrong at {(~right).nonzero()[:8].tolist()}"


def random_slots(data):
    """NaN in those that must not be read."""
    seen = data.grid.slots[2].to(data.device)
    return data.randn(*data.q.shape[:3], seen.shape[1]).masked_fill(~seen[:, None], math.nan)


def check_both(data, layout=lambda x: x):
    q, k, v, d_out, slots = map(layout, (data.q, data.k, data.v, data.d_out, random_slots(data)))
    check(our_scores, exact_scores, data.grid, [q, k] if data.bias is None else [q, k, data.bias], slots)
    check(our_sum, exact_sum, data.grid, [slots, v], d_out)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 12), (torch.bfloat16, 32)], ids=str)
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_values_and_gradients(device, grid, dtype, size):
    check_both(GridData(device, grid, batch=2, heads=3, size=size, dtype=dtype))


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_bias(device, grid):
    check_both(GridData(device, grid, batch=2, heads=3, size=12, dtype=torch.float32).with_bias())


@pytest.mark.parametrize("size", [1, 33, 200])
def test_any_size_in_float16(device, size):
    check_both(GridData(device, GRIDS[3], heads=2, size=size, dtype=torch.float16).with_bias(torch.float16))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    check_both(GridData(device, GRIDS[3], batch=2, heads=2), LAYOUTS[layout])


@pytest.mark.parametrize("seed", range(30))
def test_random_problem(seed):
    rng = random.Random(seed)
    axes = rng.randint(1, 3)
    dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16, torch.float16])
    grid = random_grid(rng, axes, [200, 18, 7][axes - 1])
    data = GridData("cpu", grid, heads=rng.randint(1, 2), size=rng.randint(1, 40), dtype=dtype, seed=seed)
    check_both(data.with_bias(dtype) if rng.random() < 0.5 else data)


@pytest.mark.parametrize("heads_first", [False, True])
def test_results_and_gradients_keep_their_inputs_memory_order(device, heads_first):
    data = GridData(device, SMALL, batch=2, heads=3).with_bias()
    layout = LAYOUTS["heads_first"] if heads_first else torch.clone
    q, k, v = (data.on_grid(layout(x)).requires_grad_() for x in (data.q, data.k, data.v))
    scores = tilesieve.neighborhood_scores(q, k, **SMALL.options, bias=data.bias)
    out = tilesieve.neighborhood_sum(scores.softmax(-1), v, **SMALL.options)
    for x in scores, out, *torch.autograd.grad(out, (q, k, v), data.on_grid(data.d_out)):
        assert (x.movedim(-2, 1) if heads_first else x).is_contiguous()


def test_the_two_steps_make_fused_attention(device):
    data = GridData(device, GRIDS[4], batch=2, heads=2, size=12, dtype=torch.float32).with_bias()

    def unfused(q, k, v, _sink, bias, **_):
        scores = our_scores(data.grid, q * 12**-0.5, k, bias)
        return our_sum(data.grid, scores.softmax(-1), v), scores.logsumexp(-1).mT

    data.compare(data.differentiate(unfused))


def test_first_and_second_derivatives():
    data = GridData("cpu", SMALL, size=2, dtype=torch.float64).with_bias()

    def function(q, k, v, bias):
        return our_sum(SMALL, our_scores(SMALL, q, k, bias).exp(), v)

    leaves = [x.requires_grad_() for x in (data.q, data.k, data.v, data.bias)]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_an_empty_batch(device):
    data = GridData(device, SMALL, batch=0, heads=2)
    scores, d_q, d_k = with_gradients(our_scores, SMALL, [data.q, data.k], random_slots(data))
    assert scores.shape == (0, 20, 2, 6)
    assert our_sum(SMALL, scores, data.v).shape == d_q.shape == d_k.shape == data.q.shape
