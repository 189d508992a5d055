"""Which keys a query sees.

natten_windows.jsonl holds the answers of NATTEN 0.21.7 (https://github.com/SHI-Labs/NATTEN, MIT licence) for
45 grids. Bit j of the hexadecimal `rows[i]` says that query i sees key j, with tokens in row-major order.
"""

import json
from pathlib import Path

import pytest
import torch

import tilesieve
from neighborhood.windows import Grid


def recorded_cases():
    for line in Path(__file__).with_name("natten_windows.jsonl").read_text().splitlines():
        case = json.loads(line)
        grid = Grid(
            *(tuple(case[name]) for name in ("shape", "kernel_size", "stride", "dilation", "is_causal"))
        )
        yield pytest.param(grid, case["rows"], id=str(grid))


RECORDED = pytest.mark.parametrize(("grid", "rows"), list(recorded_cases()))


def as_matrix(rows):
    return torch.tensor([[int(row, 16) >> key & 1 for key in range(len(rows))] for row in rows]).bool()


@RECORDED
def test_the_reference_matches_natten(grid, rows):
    assert torch.equal(grid.entries() >= 0, as_matrix(rows))


@RECORDED
def test_both_passes_match_natten(device, grid, rows):
    """Each token has a channel of its own, spread over heads, so outputs and gradients spell out the mask."""
    size, tokens = 32, grid.tokens
    heads = -(-tokens // size)
    v = torch.eye(tokens, heads * size, dtype=torch.bfloat16, device=device).view(1, *grid.shape, heads, size)
    zeros = torch.zeros_like(v)
    out = tilesieve.neighborhood_attention(zeros, zeros, v.requires_grad_(), **grid.options)
    (d_v,) = torch.autograd.grad(out, v, v.detach())
    for visible in out.view(tokens, -1)[:, :tokens], d_v.view(tokens, -1)[:, :tokens].T:
        assert torch.equal(visible.cpu() > 0, as_matrix(rows))


@pytest.mark.parametrize(
    ("axis", "keys"),
    [
        ((8, 3, 1, 1, False), "012 012 123 234 345 456 567 567"),
        ((8, 4, 1, 1, False), "0123 0123 0123 1234 2345 3456 4567 4567"),
        ((10, 4, 3, 1, False), "0123 0123 0123 2345 2345 2345 5678 5678 5678 6789"),
        ((7, 3, 1, 2, False), "024 135 024 135 246 135 246"),
        ((8, 4, 3, 1, True), "0 01 012 23 234 2345 456 4567"),
        ((7, 2, 1, 2, True), "0 1 02 13 24 35 46"),
        ((4, 1, 1, 3, False), "0 1 2 3"),
    ],
)
def test_slots_hold_these_keys_in_order(axis, keys):
    length, window, stride, dilation, causal = axis
    k = torch.arange(float(length)).view(1, -1, 1, 1)
    scores = tilesieve.neighborhood_scores(
        torch.ones_like(k), k, window, stride=stride, dilation=dilation, causal=causal
    )
    assert ["".join(str(int(key)) for key in row if key >= 0) for row in scores[0, :, 0]] == keys.split()
