"""Registers an attention operator's forward and backward passes with PyTorch.

The forward operator takes q, k, v, a small learned tensor, more tensors and then options, and returns
out, lse and any results that have no gradient. The backward operator takes (out, lse, d_out, d_lse, whether
the learned tensor wants a gradient) and the same inputs, and returns the gradients of the leading ones.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilesieve.torch._operator import Derivative, Operator, Pass


def register(name: str, forward: Pass, backward: Pass, tensor_inputs: int) -> Callable[..., tuple[Any, ...]]:
    """Defines the operators `name` and `name`_backward, and returns a function that calls the first."""

    def save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        out, lse, *others = results
        for other in others:
            if other is not None:
                ctx.mark_non_differentiable(other)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *inputs[:tensor_inputs])
        ctx.options = inputs[tensor_inputs:]

    def differentiate(
        ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        wanted = ctx.needs_input_grad
        run = backward_operator.shortcut(out, lse, d_out, d_lse, *tensors) or backward_operator.dispatch
        gradients = run(out, lse, d_out, d_lse, wanted[3], *tensors, *ctx.options)
        return *gradients, *[None] * (len(wanted) - len(gradients))

    forward_operator = Operator(name, forward, Derivative(save, differentiate))
    backward_operator = Operator(f"{name}_backward", backward)

    def call(*inputs: Any) -> tuple[Any, ...]:
        run = forward_operator.shortcut(*inputs[:tensor_inputs]) or forward_operator.dispatch
        results: tuple[Any, ...] = run(*inputs)
        return results

    return call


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
