"""What only the CPU back end offers: float64, and the same bits from any number of threads."""

import pytest
import torch

from attention.test_cpu import threads
from neighborhood.harness import GridData
from neighborhood.windows import Grid
from tilesieve._native import library


def test_gradcheck_with_every_feature():
    grid = Grid((3, 5), 2, stride=(2, 1), dilation=(1, 2), causal=(False, True))
    data = GridData("cpu", grid, heads=2, kv_heads=1, size=2, value_size=1, dtype=torch.float64)
    data.with_bias().with_key_mask().with_extra_keys(3, masked=True).extra_mask[:, 0] = True
    q, k, v, *more = (
        x.requires_grad_() for x in (data.q, data.k, data.v, data.bias, data.extra_k, data.extra_v)
    )
    assert torch.autograd.gradcheck(data.attention(), [q, k, v, None, *more])


@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 1), (12, 3)])
def test_any_number_of_threads_gives_the_same_bits(batch, kv_heads):
    """With a large batch, the bias's gradient has several query tiles in a share."""
    data = GridData("cpu", Grid((17, 15), 5), batch=batch, heads=6, kv_heads=kv_heads, size=8)
    data.with_bias().with_key_mask().with_extra_keys(40)
    with threads(1):
        expected = data.check()
    for count in 2, 3, 32:
        with threads(count):
            results = data.differentiate(data.attention())
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_scratch_does_not_grow_with_the_window():
    x = torch.empty(1, 2**20, 4, 128)  # never touched
    inputs = x, x, x, *[None] * 8, 2 * [1024, 512, 1, 1, False], None
    library().set_worker_count(4)
    assert library().neighborhood_forward_workspace(*inputs) < 2**20
    outputs = x, torch.empty(1, 4, 2**20), x, None, x, x, x, None, None, None
    assert library().neighborhood_backward_workspace(*inputs, *outputs, False) < 3 * x.nbytes
