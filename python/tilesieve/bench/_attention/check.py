"""A float64 check of attention's results that stays cheap at any length.

Outputs, LSE and dQ are recomputed for a sample of queries in every head. dK and dV of a sample of
keys need the LSE and output of every query; they take the ones under test, which the first sample
vouches for.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve.bench._attention.cases import Inputs
from tilesieve.bench._attention.patterns import Predicate
from tilesieve.bench._measure import worst_row_error

# Rounding to bfloat16 leaves about 0.004 in the worst row; one lost tile of 32K keys leaves 0.06.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}

# One token from each of this many equal stretches: every 128-token tile, up to 32K tokens.
_STRETCHES = 256


class Outputs(NamedTuple):
    """Each is [batch, tokens, heads, size], the LSE with a size of 1."""

    out: Tensor
    lse: Tensor
    d_q: Tensor
    d_k: Tensor
    d_v: Tensor


def _samples(batch: int, heads: int, tokens: int) -> Tensor:
    """Choose tokens for each head, the first and the last among them."""
    within = torch.rand(batch, heads, _STRETCHES, generator=torch.Generator().manual_seed(0))
    spread = ((torch.arange(_STRETCHES) + within.double()) * (tokens / _STRETCHES)).long()
    return torch.cat([spread, torch.tensor([0, tokens - 1]).expand(batch, heads, 2)], -1)


def _compare_head(
    inputs: Inputs, outputs: Outputs, visible: Predicate, sample: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield names with actual and expected rows; tensors are [heads of one group, tokens, size]."""
    q, k, v, d_out = (tensor.double() for tensor in inputs)
    scale = q.shape[-1] ** -0.5
    every = torch.arange(q.shape[1], device=q.device)
    delta = (d_out * outputs.out).sum(-1, keepdim=True)

    scores = (scale * q[:, sample]) @ k.mT
    scores.masked_fill_(~visible(sample[:, None], every), -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse).exp_()
    d_scores = (d_out[:, sample] @ v.mT).sub_(delta[:, sample]).mul_(weights)
    yield "out", outputs.out[:, sample], weights @ v
    # An absolute error in the LSE is a relative one in the softmax's denominator.
    yield "lse", (outputs.lse[:, sample] - lse).exp(), torch.ones_like(lse)
    yield "d_q", outputs.d_q[:, sample], scale * (d_scores @ k)

    scores = (scale * k[:, sample]) @ q.mT
    scores.masked_fill_(~visible(every, sample[:, None]), -torch.inf)
    weights = scores.sub_(outputs.lse.mT).exp_()
    d_scores = (v[:, sample] @ d_out.mT).sub_(delta.mT).mul_(weights)
    yield "d_k", outputs.d_k[:, sample], scale * (d_scores @ q).sum(0, keepdim=True)
    yield "d_v", outputs.d_v[:, sample], (weights @ d_out).sum(0, keepdim=True)


def _group(tensor: Tensor, entry: int, kv_head: int, kv_heads: int) -> Tensor:
    return tensor[entry].chunk(kv_heads, dim=1)[kv_head].transpose(0, 1)


@torch.no_grad()
def errors_against_float64(inputs: Inputs, outputs: Outputs, visible: Predicate) -> dict[str, float]:
    """Return each result's worst sampled row; infinity if any element at all is not finite."""
    batch, tokens, kv_heads, _ = inputs.k.shape
    samples = _samples(batch, kv_heads, tokens).to(inputs.k.device)
    actual, expected = defaultdict(list), defaultdict(list)
    for entry, head in product(range(batch), range(kv_heads)):
        head_inputs = Inputs(*(_group(tensor, entry, head, kv_heads) for tensor in inputs))
        head_outputs = Outputs(*(_group(tensor, entry, head, kv_heads) for tensor in outputs))
        compared = _compare_head(head_inputs, head_outputs, visible, samples[entry, head])
        for name, actual_rows, expected_rows in compared:
            actual[name].append(actual_rows)
            expected[name].append(expected_rows)
    return {
        name: worst_row_error(torch.cat(actual[name]), torch.cat(expected[name]))
        if tensor.isfinite().all()
        else torch.inf
        for name, tensor in outputs._asdict().items()
    }
