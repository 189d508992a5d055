"""The benchmark's float64 check must pass right results and catch wrong ones."""

import pytest
import torch

from tilesieve.bench._attention.cases import Case
from tilesieve.bench._attention.check import TOLERANCES, Outputs, errors_against_float64

TOKENS = 700


def problem(mask="causal_document", dtype=torch.bfloat16):
    """Inputs, results worked out by autograd and rounded to `dtype`, and the mask's predicate."""
    case = Case("test", "", mask, TOKENS, 2, heads=4, kv_heads=2, head_size=32, dtype=dtype, device="cpu")
    inputs, visible, index = case.inputs(), case.pattern().visible, torch.arange(TOKENS)
    q, k, v = (x.double().repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in inputs[:3])
    scores = (q @ k.mT / 32**0.5).masked_fill(~visible(index[:, None], index), -torch.inf)
    out = (scores.softmax(-1) @ v).transpose(1, 2).to(dtype)
    lse = scores.logsumexp(-1, keepdim=True).transpose(1, 2).float()
    gradients = torch.autograd.grad(out, inputs[:3], inputs.d_out)
    return inputs, Outputs(out.detach(), lse.detach(), *gradients), visible


@pytest.mark.parametrize("mask", ["full", "prefix_lm_document", "random_eviction"])
def test_right_results_pass(mask):
    errors = errors_against_float64(*problem(mask, torch.float32))
    assert list(errors) == ["out", "lse", "d_q", "d_k", "d_v"]
    assert max(errors.values()) < 2e-6


@pytest.mark.parametrize("name", Outputs._fields)
def test_sixteen_rows_of_one_head_that_are_a_tenth_off_fail(name):
    inputs, outputs, visible = problem()
    getattr(outputs, name)[1, 272:288, -1] *= 1.1
    assert errors_against_float64(inputs, outputs, visible)[name] > TOLERANCES[torch.bfloat16]


def test_a_mask_that_is_off_by_one_fails():
    inputs, outputs, _ = problem("causal")
    errors = errors_against_float64(inputs, outputs, lambda q, k: q + 1 >= k)
    assert min(errors.values()) > TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("name", Outputs._fields)
def test_one_nan_anywhere_fails(name):
    inputs, outputs, visible = problem()
    getattr(outputs, name)[0, 333, 1, 0] = torch.nan
    assert errors_against_float64(inputs, outputs, visible)[name] == torch.inf
