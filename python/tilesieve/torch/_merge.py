"""Joins attentions over disjoint sets of keys."""

from collections.abc import Sequence

from torch import Tensor

from tilesieve._common.merge import merge_weights
from tilesieve.torch._dialect import TORCH


def merge_attentions(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (out, lse) of one softmax over the keys of several attentions with the same queries.

    Both are differentiable. A part whose lse is -inf adds nothing; where all are, the result is 0 and -inf.

    Args:
        outs: Each [batch, *tokens, heads, size]. The result has the dtype of the first.
        lses: Each [batch, heads, *tokens].
    """
    weights, lse = merge_weights(TORCH, outs, lses)
    merged = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:], strict=True):
        merged = merged.addcmul(out, weight)
    return merged.to(outs[0].dtype), lse
