"""Each part's share when attentions over disjoint sets of keys are joined."""

import math
from collections.abc import Sequence

from tilesieve._common.dialect import Dialect, Tensor


def merge_weights(
    dialect: Dialect, outs: Sequence[Tensor], lses: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """Return what each of `outs` is to be multiplied by, and the lse of the whole."""
    _check(dialect, outs, lses)
    parts = dialect.module.stack([lse.to(dialect.wide_dtype(outs[0])) for lse in lses])
    # logsumexp and softmax would give NaN gradients in a row with no keys.
    largest = parts.detach().amax(0)
    keyless = largest == -math.inf
    sums = (parts - largest.masked_fill(keyless, 0)).exp()
    total = sums.sum(0).masked_fill(keyless, 1)
    weights = dialect.module.moveaxis(sums / total, 2, -1).unsqueeze(-1).unbind()
    return weights, largest + total.log()


def _check(dialect: Dialect, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs has {len(outs)} tensors and lses has {len(lses)}, but both need one for each part"
        )
    dialect.require_tensor("outs[0]", outs[0])
    if outs[0].ndim < 4:
        raise ValueError(
            f"outs[0] has shape {list(outs[0].shape)}, but must be [batch, *tokens, heads, size]"
        )
    batch, *tokens, heads, _ = outs[0].shape
    for name, parts, shape in ("outs", outs, outs[0].shape), ("lses", lses, (batch, heads, *tokens)):
        for index, part in enumerate(parts):
            dialect.require_tensor(f"{name}[{index}]", part)
            if part.shape != shape:
                raise ValueError(f"{name}[{index}] has shape {list(part.shape)}, but must be {list(shape)}")
            if not part.is_floating_point():
                raise ValueError(f"{name}[{index}] has dtype {part.dtype}, but must have a floating one")
