"""The layer of sparse experts as a PyTorch operator. The C++ library checks the arguments."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilesieve.torch._library import library_for
from tilesieve.torch._workspace import WORKSPACES, Workspace

_operators = torch.library.Library("tilesieve", "FRAGMENT")

# The library's functions take these in this order.
_LAYER = (
    "Tensor gate_up_codes, Tensor gate_up_positions, Tensor gate_up_scales, "
    "Tensor down_codes, Tensor down_positions, Tensor down_scales, int hidden, int inner, "
    "Tensor gate_alphas, Tensor up_alphas, Tensor down_alphas, Tensor? input_scales, Tensor? inner_scales, "
    "bool situ, float beta, float linear_beta, int first_expert, int total_experts, "
    "Tensor x, Tensor ids, Tensor weights"
)

_operators.define(f"sparse_experts({_LAYER}, int? workspace) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
# torch.compile traces the backward pass in advance, so the refusal must wait inside an operator.
_operators.define("sparse_experts_backward(Tensor d_out, SymInt top_k) -> (Tensor, Tensor)")
_forward_operator = torch.ops.tilesieve.sparse_experts.default
_backward_operator = torch.ops.tilesieve.sparse_experts_backward.default


def sparse_experts(layer: tuple[Any, ...], workspace: Workspace | None) -> Tensor:
    if torch.compiler.is_compiling():
        # Compiled code may run in a CUDA graph's memory pool, where only its results may outlive it.
        out: Tensor = _forward_operator(*layer, None)
        return out
    call: Callable[..., Tensor] = (
        _forward_with_autograd if torch.is_grad_enabled() else _forward_below_autograd
    )
    return call(*layer, None if workspace is None else id(workspace))


def _forward(*arguments: Any) -> Tensor:
    layer, x, workspace = arguments[:-1], arguments[-4], WORKSPACES.get(arguments[-1])
    native = library_for(x)
    nbytes = native.moe_workspace(*layer)
    out: Tensor = x.new_empty(x.shape)
    if workspace is None:
        native.moe_forward(*layer, out, x.new_empty(nbytes, dtype=torch.uint8))
    else:
        with workspace._lend(nbytes, x) as scratch:
            native.moe_forward(*layer, out, scratch)
    return out


def _fake_forward(*arguments: Any) -> Tensor:
    x: Tensor = arguments[-4]
    if x.device != arguments[0].device:  # one tensor on the meta device is enough to end up here
        raise ValueError(f"x is on {x.device}, but the experts are on {arguments[0].device}")
    return x.new_empty(x.shape)


def _refuse_gradient(*_: object) -> NoReturn:
    raise NotImplementedError(
        "tilesieve.nn.SparseExperts is for inference and has no gradient; "
        "to train what follows it, detach its inputs or run it under torch.no_grad()"
    )


def _fake_backward(d_out: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    return d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape[0], top_k)


def _forward_below_autograd(*arguments: Any) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        out: Tensor = _forward_operator(*arguments)
    return out


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out = _forward_below_autograd(*arguments)
        ctx.top_k = arguments[-2].shape[-1]
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weights = _backward_operator(d_out.detach(), ctx.top_k)
        return *[None] * (len(ctx.needs_input_grad) - 4), d_x, None, d_weights, None

    @staticmethod
    def jvp(_ctx: Any, *_: object) -> NoReturn:
        _refuse_gradient()


_forward_with_autograd: Callable[..., Tensor] = _Experts.apply

_operators.impl("sparse_experts", _forward, "CompositeExplicitAutograd")
_operators.impl("sparse_experts", _forward_with_autograd, "Autograd")
torch.library.register_fake(_forward_operator, _fake_forward, lib=_operators)

_operators.impl("sparse_experts_backward", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(_backward_operator, _fake_backward, lib=_operators)
