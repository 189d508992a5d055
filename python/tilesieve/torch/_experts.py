"""The layer of sparse experts as a PyTorch operator. The C++ library checks the arguments."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tilesieve.torch._library import library_for
from tilesieve.torch._operator import Call, Derivative, Operator, Pass
from tilesieve.torch._workspace import WORKSPACES, Workspace

# The library's functions take these in this order.
_LAYER = (
    "Tensor gate_up_codes, Tensor gate_up_positions, Tensor gate_up_scales, "
    "Tensor down_codes, Tensor down_positions, Tensor down_scales, int hidden, int inner, "
    "Tensor gate_alphas, Tensor up_alphas, Tensor down_alphas, Tensor? input_scales, Tensor? inner_scales, "
    "bool situ, float beta, float linear_beta, int first_expert, int total_experts, "
    "Tensor x, Tensor ids, Tensor weights"
)


def sparse_experts(layer: tuple[Any, ...], workspace: Workspace | None) -> Tensor:
    call = _EXPERTS.shortcut(*layer[:6], *layer[8:13], *layer[-3:]) or _EXPERTS.dispatch
    # Compiled code may run in a CUDA graph's memory pool, where only its results may outlive it.
    out: Tensor = call(*layer, None if torch.compiler.is_compiling() or workspace is None else id(workspace))
    return out


def _forward(*arguments: Any) -> Tensor:
    layer, x, workspace = arguments[:-1], arguments[-4], WORKSPACES.get(arguments[-1])
    native = library_for(x)
    nbytes = native.moe_workspace(*layer)
    out: Tensor = x.new_empty(x.shape)
    run_with_scratch(native.moe_forward, layer, out, nbytes, workspace)
    return out


def run_with_scratch(
    function: Call, arguments: tuple[Any, ...], out: Tensor, nbytes: int, workspace: Workspace | None
) -> None:
    if workspace is None:
        function(*arguments, out, out.new_empty(nbytes, dtype=torch.uint8))
    else:
        with workspace._lend(nbytes, out) as scratch:
            function(*arguments, out, scratch)


def _fake_forward(*arguments: Any) -> Tensor:
    x: Tensor = arguments[-4]
    if x.device != arguments[0].device:  # one tensor on the meta device is enough to end up here
        raise ValueError(f"x is on {x.device}, but the experts are on {arguments[0].device}")
    return x.new_empty(x.shape)


def refuse_gradient(*_: object) -> NoReturn:
    raise NotImplementedError(
        "tilesieve.nn.SparseExperts is for inference and has no gradient; "
        "to train what follows it, detach its inputs or run it under torch.no_grad()"
    )


def _fake_backward(d_out: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    return d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape[0], top_k)


def _save(ctx: Any, inputs: tuple[Any, ...], _out: Tensor) -> None:
    ctx.top_k = inputs[-2].shape[-1]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    d_x, d_weights = _BACKWARD.dispatch(d_out.detach(), ctx.top_k)
    return *[None] * (len(ctx.needs_input_grad) - 4), d_x, None, d_weights, None


_EXPERTS = Operator(
    "sparse_experts",
    Pass(f"({_LAYER}, int? workspace) -> Tensor", _forward, _fake_forward),
    Derivative(_save, _differentiate, jvp=refuse_gradient),
)
# torch.compile traces the backward pass in advance, so the refusal must wait inside an operator.
_BACKWARD = Operator(
    "sparse_experts_backward",
    Pass("(Tensor d_out, SymInt top_k) -> (Tensor, Tensor)", refuse_gradient, _fake_backward),
)
