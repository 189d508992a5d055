"""Joins attentions over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilesieve.torch._operands import require_tensor, wide_dtype


def merge_attentions(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (out, lse) of one softmax over the keys of several attentions with the same queries.

    Both are differentiable. A part whose lse is -inf adds nothing; where all are, the result is 0 and -inf.

    Args:
        outs: Each [batch, *tokens, heads, size]. The result has the dtype of the first.
        lses: Each [batch, heads, *tokens].
    """
    _check(outs, lses)
    parts = torch.stack([lse.to(wide_dtype(outs[0])) for lse in lses])
    # logsumexp and softmax would give NaN gradients in a row with no keys.
    largest = parts.detach().amax(0)
    keyless = largest == -math.inf
    sums = (parts - largest.masked_fill(keyless, 0)).exp()
    total = sums.sum(0).masked_fill(keyless, 1)
    weights = (sums / total).movedim(2, -1).unsqueeze(-1).unbind()

    merged = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:], strict=True):
        merged = merged.addcmul(out, weight)
    return merged.to(outs[0].dtype), largest + total.log()


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs has {len(outs)} tensors and lses has {len(lses)}, but both need one for each part"
        )
    require_tensor("outs[0]", outs[0])
    if outs[0].ndim < 4:
        raise ValueError(
            f"outs[0] has shape {list(outs[0].shape)}, but must be [batch, *tokens, heads, size]"
        )
    batch, *tokens, heads, _ = outs[0].shape
    for name, parts, shape in ("outs", outs, outs[0].shape), ("lses", lses, (batch, heads, *tokens)):
        for index, part in enumerate(parts):
            require_tensor(f"{name}[{index}]", part)
            if part.shape != shape:
                raise ValueError(f"{name}[{index}] has shape {list(part.shape)}, but must be {list(shape)}")
            if not part.is_floating_point():
                raise ValueError(f"{name}[{index}] has dtype {part.dtype}, but must have a floating one")
