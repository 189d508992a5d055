"""The raw operators. The C++ library checks the arguments, and writes straight into the caller's outputs."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tilesieve._common.norms import readable
from tilesieve.compat.activation import _functions
from tilesieve.compat.activation._namespace import composite, operator
from tilesieve.torch._library import library_for

_POLY = "Tensor weight, Tensor bias, float eps"
_NO_EXPERTS = (None, None, None, None, 0)  # scores, offsets, ids, expert_map and first_expert


def _dense(x: Tensor, mul: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> tuple[object, ...]:
    mul = None if mul is None else readable(mul)
    return readable(x), mul, weight.contiguous(), bias.contiguous(), *_NO_EXPERTS, eps, None


def _forward(out: Tensor, x: Tensor, mul: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> None:
    library_for(x).poly_norm_forward(*_dense(x, mul, weight, bias, eps), True, out)
    increment_version(out)  # so that autograd notices if it had saved the old contents


def _backward(
    d_x: Tensor,
    d_mul: Tensor | None,
    d_weight: Tensor,
    d_bias: Tensor,
    d_out: Tensor,
    x: Tensor,
    mul: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> None:
    native = library_for(x)
    workspace = x.new_empty(native.poly_norm_backward_workspace(x), dtype=torch.uint8)
    gradients = d_x, d_mul, d_weight, d_bias
    native.poly_norm_backward(
        *_dense(x, mul, weight, bias, eps), readable(d_out), *gradients, None, workspace
    )
    increment_version([each for each in gradients if each is not None])


operator(f"fused_mul_poly_norm(Tensor(a!) out, Tensor input, Tensor mul, {_POLY}) -> ()")(_forward)
operator(
    "fused_mul_poly_norm_backward(Tensor(a!) input_grad, Tensor(b!) mul_grad, Tensor(c!) weight_grad, "
    f"Tensor(d!) bias_grad, Tensor output_grad, Tensor input, Tensor mul, {_POLY}) -> ()"
)(_backward)


@operator(f"poly_norm(Tensor(a!) out, Tensor input, {_POLY}) -> ()")
def _poly_norm(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    _forward(out, x, None, weight, bias, eps)


@operator(
    "poly_norm_backward(Tensor(a!) input_grad, Tensor(b!) weight_grad, Tensor(c!) bias_grad, "
    "Tensor output_grad, Tensor input, Tensor weight, float eps) -> ()"
)
def _poly_norm_backward(
    d_x: Tensor, d_weight: Tensor, d_bias: Tensor, d_out: Tensor, x: Tensor, weight: Tensor, eps: float
) -> None:
    # No gradient depends on the bias, but the library wants one. A view of the weight costs no launch.
    bias = weight.as_strided((1,) * d_bias.ndim, (1,) * d_bias.ndim)
    _backward(d_x, None, d_weight, d_bias, d_out, x, None, weight, bias, eps)


@operator(
    "grouped_poly_norm_forward(Tensor input, Tensor mul, Tensor weight, Tensor bias, Tensor topk_ids, "
    "Tensor? expert_map, int top_k, float eps=1e-06, float? hidden_clamp=None) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
def _grouped_poly_norm_forward(
    x: Tensor,
    mul: Tensor,
    weight: Tensor,
    bias: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    top_k: int,
    eps: float = 1e-6,
    hidden_clamp: float | None = None,
) -> Tensor:
    if top_k < 1 or topk_ids.numel() % top_k != 0:
        raise ValueError(f"top_k is {top_k}, but must be positive and divide the {topk_ids.numel()} topk_ids")
    out = x.new_empty(x.shape)
    operands = readable(x), readable(mul), weight.contiguous(), bias.contiguous()
    routing = None, topk_ids.contiguous(), None if expert_map is None else expert_map.contiguous(), 0
    clamp = _functions.clamp_or_none(hidden_clamp)
    library_for(x).poly_norm_forward(*operands, None, *routing, eps, clamp, False, out)
    return out


def _rms_gradients(
    d_out: Tensor, d_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    d_x, d_weight = torch.ops.tilesieve.rms_norm_backward.default(x, weight, eps, d_out, d_sum, True)
    return d_x, d_weight


composite("rms_norm(Tensor input, Tensor weight, float eps) -> Tensor", _functions.rms_norm)
composite(
    "rms_norm_backward(Tensor output_grad, Tensor input, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda d_out, x, weight, eps: _rms_gradients(d_out, None, x, weight, eps),
)
composite(
    "fused_add_rms_norm(Tensor input, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    _functions.fused_add_rms_norm,
)
composite(
    "fused_add_rms_norm_backward(Tensor output_grad, Tensor? add_output_grad, Tensor input, Tensor weight, "
    "float eps) -> (Tensor, Tensor)",
    _rms_gradients,
)
composite(
    "fused_mul_grouped_poly_norm(Tensor input, Tensor mul, Tensor weight, Tensor bias, Tensor offsets, "
    "float eps=1e-06, SymInt expert_offset=0, Tensor? scores=None, float? hidden_clamp=None) -> Tensor",
    _functions.fused_mul_grouped_poly_norm,
)
