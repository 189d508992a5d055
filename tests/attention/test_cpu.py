"""The CPU back end: every dtype and size, exact rounding, and the same bits from any number of threads."""

import contextlib

import pytest
import torch

import tilesieve
from attention.harness import Data, attention_with, random_bounds, same
from tilesieve import masks
from tilesieve._native import library

HALVES = [torch.bfloat16, torch.float16]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (3, 50), (12, 12), (33, 7), (80, 80), (192, 128), (576, 512)]
)
def test_any_dtype_and_size(dtype, size, value_size):
    data = Data("cpu", 140, 150, heads=2, kv_heads=1, size=size, value_size=value_size, dtype=dtype)
    data.with_sink(dtype).with_d_lse()
    data.check_intervals(random_bounds(data.generator, 1, 2, 140, 150, False, 2, run=20), softcap=8.0)


@pytest.mark.parametrize("softcap", [None, 0.7])
def test_gradcheck(softcap):
    data = Data("cpu", 5, 7, heads=2, kv_heads=1, size=3, value_size=2, dtype=torch.float64).with_sink(
        torch.float64
    )
    mask = masks.sliding_window(7, 3, query_length=5, device="cpu")
    leaves = [x.requires_grad_() for x in (data.q, data.k, data.v, data.sink)]
    assert torch.autograd.gradcheck(attention_with(mask, softcap=softcap), leaves)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_huge_softcap_loses_no_accuracy(dtype):
    Data("cpu", 100, dtype=dtype).check(softcap=1e9)


@pytest.mark.parametrize("kv_heads", [1, 3, 6])
def test_any_number_of_threads_gives_the_same_bits(kv_heads):
    data = Data("cpu", 400, heads=6, kv_heads=kv_heads, size=32).with_sink().with_d_lse()
    mask = masks.intervals(random_bounds(data.generator, 1, 2, 400, 400, False, 4, run=90))
    with threads(1):
        expected = data.check(mask)
    for count in 2, 3, 16:
        with threads(count):
            torch.testing.assert_close(data.run(mask), expected, rtol=0, atol=0)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_value_passes_through(dtype):
    v = every_value(dtype).view(1, 1, 1, -1)
    zero = torch.zeros(1, 1, 1, 1, dtype=dtype)
    assert same(tilesieve.attention(zero, zero, v), v)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("neighbours", [1, 2, 3])
def test_results_round_to_nearest_even(dtype, neighbours):
    """The mean of four values lies a quarter, a half or three quarters of the way from one to the next."""
    values = every_value(dtype)
    v = torch.stack([values[1:]] * neighbours + [values[:-1]] * (4 - neighbours))
    v = v[:, v.float().sum(0).isfinite()][None, :, None]
    zeros = torch.zeros(1, 4, 1, 1, dtype=dtype)
    assert torch.equal(
        tilesieve.attention(zeros[:, :1], zeros, v), v.double().mean(1, keepdim=True).to(dtype)
    )


def test_a_gradient_beyond_float16_becomes_infinite():
    """Loss scaling relies on it."""
    data = Data("cpu", 2, 1, size=2, dtype=torch.float16)
    data.d_out[:] = torch.tensor([40_000, -40_000])
    assert data.run()["d_v"].flatten().tolist() == [torch.inf, -torch.inf]


@pytest.mark.parametrize("workers", [1, 64])
def test_scratch_for_a_million_tokens_is_linear(workers):
    x = torch.empty(1, 2**20, 4, 128)  # never touched
    inputs = x, x, x, *[None] * 6, 0, 0, True, None, None, None
    library().set_worker_count(workers)
    assert library().attention_forward_workspace(*inputs) < workers * 2**20
    outputs = x, torch.empty(1, 4, 2**20), x, None, x, x, x, None
    assert library().attention_backward_workspace(*inputs, *outputs, False) < x.nbytes
