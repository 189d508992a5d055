"""Neighborhood attention over float8_e4m3fn operands."""

import pytest
import torch
from torch.nn.functional import pad

import tilesieve
from attention import fp8, reference
from attention.fp8 import quantized
from attention.harness import Data, poisoned_allocations
from attention.test_errors import raises
from neighborhood.windows import Grid

GRIDS = {
    "1d": Grid((600,), 200, causal=True),
    "2d": Grid((24, 36), (12, 16), stride=(1, 4), dilation=(2, 1)),
    "3d": Grid((6, 12, 14), (4, 7, 8)),
    "narrow": Grid((13, 11), 3),
}


def split(x, grid):
    """The grid's tokens, and those that follow."""
    return x[:, : grid.tokens].unflatten(1, grid.shape), x[:, grid.tokens :]


def check(device, grid, *, extra=0, masked=False, biased=False):
    data = Data(device, grid.tokens, grid.tokens + extra, batch=2, heads=4, kv_heads=2)
    q, k, v = operands = quantized(data)
    (grid_k, extra_k), (grid_v, extra_v) = split(k.values, grid), split(v.values, grid)
    options = {"extra_k": extra_k, "extra_v": extra_v} if extra else {}
    entries = grid.entries().to(device)
    visible, bias = pad(entries >= 0, (0, extra), value=True)[None, None], {}
    if masked:
        present = data.randn(2, grid.tokens + extra) < 0.5
        options["key_mask"], options["extra_mask"] = split(present, grid)
        visible = visible & present[:, None, None]
    if biased:
        options["bias"] = data.randn(4, *grid.bias_shape, dtype=torch.float32)
        bias = {"bias": options["bias"].flatten(1), "entries": entries}

    with poisoned_allocations():
        out, lse = tilesieve.neighborhood_attention(
            split(q.values, grid)[0],
            grid_k,
            grid_v,
            **grid.options,
            **options,
            descale=(q.descale, k.descale, v.descale),
            return_lse=True,
        )
    fp8.check(out.flatten(1, -3), lse.flatten(2), *(x.exact() for x in operands), visible, **bias)


@pytest.mark.parametrize("grid", GRIDS)
def test_windows(device, grid):
    check(device, GRIDS[grid])


@pytest.mark.parametrize("masked", [False, True])
def test_extra_keys_share_the_factors(backend, masked):
    check(backend, GRIDS["2d"], extra=150, masked=masked)


def test_a_bias(device):
    check(device, GRIDS["narrow"], biased=True)


def test_joint_attention(device):
    grid, text = GRIDS["2d"], 40
    operands = quantized(Data(device, grid.tokens + text, batch=2, heads=2))
    visual, textual = zip(*(split(x.values, grid) for x in operands), strict=True)
    descale = tuple(x.descale for x in operands)
    out, text_out = tilesieve.joint_attention(*visual, *textual, **grid.options, descale=descale)

    visible = pad(grid.entries() >= 0, (0, text, 0, text), value=True)[None, None].to(device)
    exact = [x.exact() for x in operands]
    lse = reference.attention(*exact, visible)[1].float()  # the operator gives none
    fp8.check(torch.cat([out.flatten(1, -3), text_out], 1), lse, *exact, visible)


def test_what_is_refused(device):
    x = quantized(Data(device, 9, size=16))[0].values
    with raises("extra_k has dtype bfloat16, but must be float8_e4m3fn"):
        tilesieve.neighborhood_attention(x, x, x, 3, extra_k=x.bfloat16(), extra_v=x)
    with raises("descale is given, but q has dtype float32"):
        tilesieve.neighborhood_attention(*[x.float()] * 3, 3, descale=(2.0, None, None))
    with raises("q has dtype float8_e4m3fn, but must be float16"):
        tilesieve.neighborhood_scores(x, x, 3)
    out = tilesieve.neighborhood_attention(x.requires_grad_(), x, x, 3)
    with raises("float8_e4m3fn, in which attention has no gradients", NotImplementedError):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.sanitize
def test_under_the_sanitizer():
    check("cuda", Grid((14, 18), 12), extra=20, masked=True)
