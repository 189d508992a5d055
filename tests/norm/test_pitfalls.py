"""Cases that other implementations have got wrong."""

import pytest
import torch

import tilesieve as ts


def assert_near(result, expected):
    torch.testing.assert_close(result.cpu(), torch.tensor(expected), rtol=0, atol=1e-5)


def test_a_transposed_input(device):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device).T
    assert_near(ts.rms_norm(x), [[0.44721, 1.34164], [0.63246, 1.26491]])


def test_leading_axes_with_unrelated_strides(device):
    x = torch.randn(4, 3, 8, device=device)[:, :2]
    assert torch.equal(ts.rms_norm(x), ts.rms_norm(x.contiguous()))


def test_squares_do_not_overflow_float16(device):
    x = torch.full((1, 8), 300, dtype=torch.float16, device=device)
    assert (ts.rms_norm(x) == 1).all()


def test_sixth_powers_do_not_overflow_float16(device):
    x = torch.full((1, 8), 8, dtype=torch.float16, device=device)
    assert (ts.nn.PolyNorm(device=device)(x) == 1).all()


@pytest.mark.parametrize("width", [3584, 16384])
def test_widths_that_upset_shared_memory(device, width):
    ones = torch.ones(1, width, dtype=torch.float16, device=device)
    out, total = ts.add_rms_norm(ones, ones, ones[0])
    assert (out == 1).all()
    assert (total == 2).all()


def test_the_sums_gradient_is_added_after_the_norms(device):
    x, residual, d_out, d_sum = (
        torch.tensor(row, device=device) for row in ([1.0, 2.0], [2.0, 2.0], [1.0, 0.0], [1.0, 1.0])
    )
    out, total = ts.add_rms_norm(x.requires_grad_(), residual.requires_grad_())
    assert_near(out, [0.84853, 1.13137])
    assert_near(total, [3.0, 4.0])
    for gradient in torch.autograd.grad((out, total), (x, residual), (d_out, d_sum)):
        assert_near(gradient, [1.18102, 0.86424])
