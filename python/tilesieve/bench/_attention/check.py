"""A float64 check of attention's results that stays cheap at any length.

Outputs, LSE and dQ are recomputed for a sample of queries in every head. dK and dV of a sample of
keys need the LSE and output of every query; they take the ones under test, which the first sample
vouches for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tilesieve.bench._attention.cases import Inputs
from tilesieve.bench._attention.patterns import Predicate
from tilesieve.bench._measure import worst_row_error

# Rounding to bfloat16 leaves about 0.004 in the worst row; one lost tile of 32K keys leaves 0.06.
# An FP8 kernel rounds each of the softmax's weights by up to 2^-4, which leaves about 0.03.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float8_e4m3fn: 2**-4}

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


# These take [heads of one group, tokens, size], and yield names with actual and expected rows.
_Comparisons = Iterator[tuple[str, Tensor, Tensor]]
_Compare = Callable[[Sequence[Tensor], Sequence[Tensor], Predicate, Tensor], _Comparisons]


def _softmax(q: Tensor, k: Tensor, visible: Predicate, sample: Tensor) -> tuple[Tensor, Tensor]:
    scores = (q.shape[-1] ** -0.5 * q[:, sample]) @ k.mT
    scores.masked_fill_(~visible(sample[:, None], torch.arange(k.shape[1], device=k.device)), -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    return scores.sub_(lse).exp_(), lse


def _compare_results(outputs: Sequence[Tensor], sample: Tensor, out: Tensor, lse: Tensor) -> _Comparisons:
    yield "out", outputs[0][:, sample], out
    # An absolute error in the LSE is a relative one in the softmax's denominator.
    yield "lse", (outputs[1][:, sample] - lse).exp(), torch.ones_like(lse)


def _compare_forward(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], visible: Predicate, sample: Tensor
) -> _Comparisons:
    q, k, v = inputs
    weights, lse = _softmax(q, k, visible, sample)
    return _compare_results(outputs, sample, weights @ v, lse)


def _compare_both_passes(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], visible: Predicate, sample: Tensor
) -> _Comparisons:
    (q, k, v, d_out), actual = inputs, Outputs(*outputs)
    scale = q.shape[-1] ** -0.5
    delta = (d_out * actual.out).sum(-1, keepdim=True)

    weights, lse = _softmax(q, k, visible, sample)
    d_scores = (d_out[:, sample] @ v.mT).sub_(delta[:, sample]).mul_(weights)
    yield from _compare_results(outputs, sample, weights @ v, lse)
    yield "d_q", actual.d_q[:, sample], scale * (d_scores @ k)

    scores = (scale * k[:, sample]) @ q.mT
    scores.masked_fill_(~visible(torch.arange(q.shape[1], device=q.device), sample[:, None]), -torch.inf)
    weights = scores.sub_(actual.lse.mT).exp_()
    d_scores = (v[:, sample] @ d_out.mT).sub_(delta.mT).mul_(weights)
    yield "d_k", actual.d_k[:, sample], scale * (d_scores @ q).sum(0, keepdim=True)
    yield "d_v", actual.d_v[:, sample], (weights @ d_out).sum(0, keepdim=True)


def _group(tensor: Tensor, entry: int, kv_head: int, kv_heads: int) -> Tensor:
    return tensor[entry].chunk(kv_heads, dim=1)[kv_head].transpose(0, 1)


@torch.no_grad()
def _worst_rows(
    compare: _Compare, inputs: Sequence[Tensor], outputs: Mapping[str, Tensor], visible: Predicate
) -> dict[str, float]:
    k = inputs[1]
    batch, tokens, kv_heads, _ = k.shape
    samples = _samples(batch, kv_heads, tokens).to(k.device)
    actual, expected = defaultdict(list), defaultdict(list)
    for entry, head in product(range(batch), range(kv_heads)):
        head_inputs = [_group(tensor, entry, head, kv_heads).double() for tensor in inputs]
        head_outputs = [_group(tensor, entry, head, kv_heads) for tensor in outputs.values()]
        compared = compare(head_inputs, head_outputs, visible, samples[entry, head])
        for name, actual_rows, expected_rows in compared:
            actual[name].append(actual_rows)
            expected[name].append(expected_rows)
    return {
        name: worst_row_error(torch.cat(actual[name]), torch.cat(expected[name]))
        if tensor.isfinite().all()
        else torch.inf
        for name, tensor in outputs.items()
    }


def errors_against_float64(inputs: Inputs, outputs: Outputs, visible: Predicate) -> dict[str, float]:
    """Return each result's worst sampled row; infinity if any element at all is not finite."""
    return _worst_rows(_compare_both_passes, inputs, outputs._asdict(), visible)


def forward_errors_against_float64(
    qkv: Sequence[Tensor], out: Tensor, lse: Tensor, visible: Predicate
) -> dict[str, float]:
    """The same, for a call that has no gradients."""
    return _worst_rows(_compare_forward, qkv, {"out": out, "lse": lse}, visible)
