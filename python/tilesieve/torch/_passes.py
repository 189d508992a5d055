"""Registers an attention operator's forward and backward passes with PyTorch.

The forward operator takes q, k, v, a small learned tensor, more tensors and then options, and returns
(out, lse). The backward operator takes (out, lse, d_out, d_lse, whether the learned tensor wants a gradient)
and the same inputs, and returns the gradients of the leading ones.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

_operators = torch.library.Library("tilesieve", "FRAGMENT")


class Pass(NamedTuple):
    schema: str
    run: Callable[..., Any]
    fake: Callable[..., Any]


def register(
    name: str, forward: Pass, backward: Pass, tensor_inputs: int
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Defines the operators `name` and `name`_backward, and returns a function that calls the first."""
    forward_operator = _define(name, forward)
    backward_operator = _define(f"{name}_backward", backward)

    # torch.library.register_autograd would do for these two, at several times the host time.
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                results = forward_operator(*inputs)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*results, *inputs[:tensor_inputs])
            ctx.options = inputs[tensor_inputs:]
            return results

        @staticmethod
        def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
            out, lse, *tensors = ctx.saved_tensors
            if d_out is None:
                d_out = out.new_zeros(()).expand_as(out)
            wanted = ctx.needs_input_grad
            gradients = differentiate(out, lse, d_out, d_lse, wanted[3], *tensors, *ctx.options)
            return *gradients, *[None] * (len(wanted) - len(gradients))

    class Gradients(torch.autograd.Function):
        @staticmethod
        def forward(_ctx: Any, *arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return backward_operator(*arguments)

        @staticmethod
        def backward(_ctx: Any, *_: object) -> NoReturn:
            raise NotImplementedError(f"tilesieve.{name} has no second derivative")

    attend: Callable[..., Any] = Attention.apply
    differentiate: Callable[..., Any] = Gradients.apply
    _operators.impl(name, attend, "Autograd")
    _operators.impl(f"{name}_backward", differentiate, "Autograd")

    def call(*inputs: Any) -> tuple[Tensor, Tensor]:
        # The operator would only call back into its autograd kernel, so an eager call starts there.
        results: tuple[Tensor, Tensor] = (
            forward_operator(*inputs) if torch.compiler.is_compiling() else attend(*inputs)
        )
        return results

    return call


def _define(name: str, implementation: Pass) -> Any:
    _operators.define(name + implementation.schema, tags=torch.Tag.pt2_compliant_tag)
    _operators.impl(name, implementation.run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilesieve::{name}", implementation.fake, lib=_operators)
    return getattr(torch.ops.tilesieve, name).default


def run_backward(workspace_bytes: Callable[..., int], backward: Callable[..., None], *arguments: Any) -> None:
    """Calls one of the library's backward passes, as deterministically as PyTorch is set to demand."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        needed = workspace_bytes(*arguments, deterministic)
    except NotImplementedError as refusal:
        if not (deterministic and torch.is_deterministic_algorithms_warn_only_enabled()):
            raise
        deterministic = False
        needed = workspace_bytes(*arguments, deterministic)
        warnings.warn(str(refusal), stacklevel=1)
    backward(*arguments, deterministic, arguments[0].new_empty(needed, dtype=torch.uint8))
