"""Faults and gaps that users have met in other neighborhood attention kernels."""

import math

import pytest
import torch

import tilesieve
from neighborhood.harness import GridData
from neighborhood.windows import Grid


def positions(length, size, device):
    """[1, length, 1, size], with a token's position in every channel."""
    return torch.arange(float(length), device=device).view(1, -1, 1, 1).repeat(1, 1, 1, size)


def assert_rows(actual, rows):
    """Every channel of token i holds rows[i]."""
    torch.testing.assert_close(actual, actual.new_tensor(rows).view(1, -1, 1, 1).expand_as(actual))


@pytest.mark.gpu
@pytest.mark.usefixtures("most_of_the_gpu")
def test_values_past_2_to_the_31_elements():
    q = torch.zeros(1, 1216, 1216, 4, 32, device="cuda")
    v = torch.arange(1216.0, device="cuda").view(1, -1, 1, 1, 1).repeat(1, 1, 1216, 4, 384)
    out = tilesieve.neighborhood_attention(q, q, v, 15, dilation=16)
    for row, mean in (0, 112), (600, 600), (1215, 1103):
        torch.testing.assert_close(out[0, row], torch.full_like(out[0, row], mean), rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("window", [5, 15])
def test_gradients_past_2_to_the_31_elements(window):
    data = GridData("cuda", Grid((32, 32), window), heads=4, size=128)
    large = GridData("cuda", data.grid, heads=4, size=128)
    for name in "q", "k", "v", "d_out":
        setattr(large, name, data.q.new_zeros(4100, 1024, 4, 128))
        getattr(large, name)[-1:] = getattr(data, name)
    data.compare({name: x[-1:] for name, x in large.differentiate(large.attention()).items()})


def test_strides_past_2_to_the_31_elements(device):
    """Only the elements in use are touched, so the CPU commits little of the 4 GB."""
    data = GridData(device, Grid((10, 13), 5), batch=3, dtype=torch.bfloat16)
    storage = torch.empty(2**31 + 2**20, dtype=data.dtype, device=device)
    for index, name in enumerate(["q", "k", "v", "d_out"]):
        x = getattr(data, name)
        strides = (2**30 + 64, 32, 32, 1) if index % 2 else (32, (2**31 // 129 // 1024 + 1) * 1024, 32, 1)
        setattr(data, name, storage.as_strided(x.shape, strides, [0, 2**15, 512, 2**16][index]).copy_(x))
    data.check()


@pytest.mark.parametrize("merged", [False, True])
def test_the_gradient_reaches_the_weight_of_extra_keys(device, merged):
    q = torch.zeros(1, 4, 1, 8, device=device, requires_grad=True)
    zeros, ones = torch.zeros_like(q), torch.ones(1, 2, 1, 8, device=device)
    options = {"scale": 1, "return_lse": True}
    if merged:
        near = tilesieve.neighborhood_attention(q, zeros, zeros, 2, **options)
        far = tilesieve.attention(q, ones, ones, **options)
        out, lse = tilesieve.merge_attentions(*zip(near, far, strict=True))
    else:
        out, lse = tilesieve.neighborhood_attention(q, zeros, zeros, 2, extra_k=ones, extra_v=ones, **options)
    out.sum().backward()
    assert_rows(out, [0.5] * 4)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(4)))
    assert_rows(q.grad, [2] * 4)


def test_unfused_scores_carry_the_bias_of_their_offset(device):
    zeros = torch.zeros(1, 3, 3, 1, 8, device=device)
    bias = torch.arange(25.0, device=device).view(1, 5, 5)
    scores = tilesieve.neighborhood_scores(zeros, zeros, 3, bias=bias)
    assert [scores[0, at, at, 0].tolist() for at in range(3)] == [
        [12, 13, 14, 17, 18, 19, 22, 23, 24],
        [6, 7, 8, 11, 12, 13, 16, 17, 18],
        [0, 1, 2, 5, 6, 7, 10, 11, 12],
    ]


def test_raw_scores_and_weights_of_ones_own(device):
    k = positions(5, 2, device)
    scores = tilesieve.neighborhood_scores(torch.ones_like(k), k, 3)
    assert scores[0, :, 0].tolist() == [[0, 2, 4], [0, 2, 4], [2, 4, 6], [4, 6, 8], [4, 6, 8]]
    assert_rows(tilesieve.neighborhood_sum(torch.ones_like(scores), k[..., :1], 3), [3, 3, 6, 9, 9])


def test_the_fused_bias_is_trainable(device):
    v = positions(3, 12, device)
    bias = torch.tensor([[1.0, 1, 1, 2, 3]], device=device).log().requires_grad_()
    out = tilesieve.neighborhood_attention(0 * v, 0 * v, v, 3, bias=bias)
    assert_rows(out, [4 / 3, 5 / 4, 1])
    out.sum().backward()
    sums_to_zero = bias.new_tensor([[-4, -15 / 4, 7 / 12, 19 / 6, 4]])
    torch.testing.assert_close(bias.grad, sums_to_zero, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [16, 12])
def test_small_heads(device, size):
    v = positions(8, size, device)
    assert_rows(tilesieve.neighborhood_attention(0 * v, 0 * v, v, 3), [1, 1, 2, 3, 4, 5, 6, 6])


def test_gradcheck_passes_and_a_second_derivative_raises():
    data = GridData("cpu", Grid((3, 3), 3), batch=2, size=4, dtype=torch.float64)
    leaves = [data.on_grid(x).requires_grad_() for x in (data.q, data.k, data.v)]

    def function(q, k, v):
        return tilesieve.neighborhood_attention(q, k, v, 3, scale=1)

    assert torch.autograd.gradcheck(function, leaves)
    with pytest.raises(NotImplementedError, match="neighborhood_attention has no second derivative"):
        torch.autograd.gradgradcheck(function, leaves)


def test_padded_positions_can_be_masked(device):
    v = positions(6, 12, device).requires_grad_()
    q, k = torch.ones_like(v), torch.zeros_like(v, requires_grad=True)
    key_mask = torch.tensor([[0, 1, 1, 1, 1, 0]], device=device).bool()
    out = tilesieve.neighborhood_attention(q, k, v, 3, key_mask=key_mask)
    assert_rows(out, [1.5, 1.5, 2, 3, 3.5, 3.5])
    for gradient in torch.autograd.grad(out.sum(), (k, v)):
        assert gradient[key_mask].any()
        assert not gradient[~key_mask].any()
