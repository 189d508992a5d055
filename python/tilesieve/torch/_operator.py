"""Registers an operator with PyTorch, and finds the shortest way to its kernel for each call.

A trip through the dispatcher costs more host time than a small kernel takes, and register_autograd adds
several more. So an eager call on ordinary tensors skips the dispatcher, unless something is watching it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

_operators = torch.library.Library("tilesieve", "FRAGMENT")

Call = Callable[..., Any]


class Pass(NamedTuple):
    schema: str
    run: Call
    fake: Call


class Derivative(NamedTuple):
    save: Call  # (ctx, inputs, results)
    backward: Call  # (ctx, *the results' gradients) -> the inputs' gradients
    jvp: Call | None = None  # by default, forward mode is refused


class Operator:
    """Defines torch.ops.tilesieve.`name`, which is `dispatch`."""

    def __init__(self, name: str, implementation: Pass, derivative: Derivative | None = None) -> None:
        """An operator without a derivative is taken for another's backward pass."""
        _operators.define(name + implementation.schema, tags=torch.Tag.pt2_compliant_tag)
        _operators.impl(name, implementation.run, "CompositeExplicitAutograd")
        _operators.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(f"tilesieve::{name}", implementation.fake, lib=_operators)
        self.dispatch: Call = getattr(torch.ops.tilesieve, name).default

        derivative = derivative or _no_second_derivative(name.removesuffix("_backward"))
        self._run = implementation.run
        self._record_and_dispatch = _function(name, self._dispatch_below_autograd, derivative).apply
        # Function's own `apply` only adds the handling of functorch, which `shortcut` has ruled out.
        self._record_and_run: Call = super(  # type: ignore[misc]
            torch.autograd.Function, _function(name, self._run, derivative)
        ).apply

    def shortcut(self, *tensors: Tensor | None) -> Call | None:
        """What does the work of `dispatch` sooner, for a call with these tensors. None if nothing may."""
        if (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
        ):
            return None
        learns = False
        for x in tensors:
            if x is not None:
                if type(x) is not Tensor and type(x) is not Parameter:
                    return None
                # Their memory does not hold their values. Some derivatives, such as sgn's, are zero tensors.
                if x.is_meta or x._is_zerotensor() or x.is_neg():
                    return None
                learns = learns or x.requires_grad
        return self._record_and_run if learns and is_grad_enabled() else self._run

    def _autograd_kernel(self, *inputs: Any) -> Any:
        call = self.shortcut(*[x for x in inputs if isinstance(x, Tensor)]) or self._record_and_dispatch
        return call(*inputs)

    def _dispatch_below_autograd(self, *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.dispatch(*inputs)


def _function(name: str, run: Call, derivative: Derivative) -> Any:
    save = derivative.save

    def forward(ctx: Any, *inputs: Any) -> Any:
        results = run(*inputs)
        save(ctx, inputs, results)
        return results

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"tilesieve.{name} has no forward-mode derivative (jvp)")

    methods = {"forward": forward, "backward": derivative.backward, "jvp": derivative.jvp or refuse}
    return type(
        name.title().replace("_", ""),  # a result's grad_fn is named after it
        (torch.autograd.Function,),
        {key: staticmethod(method) for key, method in methods.items()},
    )


def _no_second_derivative(name: str) -> Derivative:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"tilesieve.{name} has no second derivative")

    return Derivative(lambda *_: None, refuse)
