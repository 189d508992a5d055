"""The package's functions."""

from torch import Tensor

import tilesieve as ts
from tilesieve.compat.activation._namespace import ops


def clamp_or_none(hidden_clamp: float | None) -> float | None:
    return None if hidden_clamp is None or hidden_clamp <= 0 else hidden_clamp


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return ts.rms_norm(x, weight, eps)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns the norm of x + residual, and then that sum."""
    return ts.add_rms_norm(x, residual, weight, eps)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """weight[0] belongs to the cube."""
    return ts.poly_norm(x, weight, bias, eps)


def fused_mul_poly_norm(x: Tensor, mul: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    return ts.gated_poly_norm(x, mul, weight, bias, eps)


def fused_mul_grouped_poly_norm(
    x: Tensor,
    mul: Tensor,
    weight: Tensor,
    bias: Tensor,
    offsets: Tensor,
    eps: float = 1e-6,
    expert_offset: int = 0,
    scores: Tensor | None = None,
    hidden_clamp: float | None = None,
) -> Tensor:
    """For rows sorted by expert. Group g ends at offsets[g], and has the parameters g + expert_offset."""
    return ts.grouped_poly_norm(
        x,
        mul,
        weight,
        bias,
        eps,
        offsets=offsets,
        first_expert=expert_offset,
        scores=scores,
        clamp=clamp_or_none(hidden_clamp),
    )


def grouped_poly_norm_forward(
    input: Tensor,
    mul: Tensor,
    weight: Tensor,
    bias: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    top_k: int,
    eps: float = 1e-6,
    hidden_clamp: float | None = None,
) -> Tensor:
    """For serving: row t * top_k + k has the expert topk_ids[t, k]. Rows with none are left unwritten."""
    out: Tensor = ops.grouped_poly_norm_forward.default(
        input, mul, weight, bias, topk_ids, expert_map, top_k, eps, hidden_clamp
    )
    return out
