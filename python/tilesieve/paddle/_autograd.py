"""Records a call with Paddle's autograd, with the safeguards that PyLayer lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._operands import ascending

Values = tuple[Any, ...]


@dataclass(frozen=True)
class Operator:
    name: str
    forward: Callable[..., Values]  # (*inputs) -> results
    # (which inputs want a gradient, *the results' gradients, *what was saved) -> the gradients of the leading
    # inputs. Where some result was used, one that was not has None for its gradient.
    backward: Callable[..., Values]
    save: Callable[[Values, Values], Values] = lambda inputs, _results: inputs
    differentiable_results: int = 1
    has_second_derivative: bool = False  # so `backward` is made of differentiable calls

    def __call__(self, *inputs: Any) -> Values:
        with PADDLE.without_autocast():
            inputs = tuple(map(ascending, inputs))
            learning = [x for x in inputs if _learns(x)] if paddle.is_grad_enabled() else []
            if not learning:
                return self.forward(*inputs)
            anchors = [_Anchor.apply(*learning)] if len(learning) > 1 else []
            return tuple(_Recorded.apply(lambda: (self, inputs, len(anchors)), anchors + learning))


class _Anchor(PyLayer):  # type: ignore[misc]
    """Gives a tensor of no meaning that depends on all the inputs.

    `paddle.grad` raises if a PyLayer returns a gradient that it has pruned, and does not tell which those
    are. But of a list of inputs it looks only at the first, and it never prunes this tensor.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.count = len(inputs)
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty([1])

    @staticmethod
    def backward(ctx: Any, _gradient: None) -> Values:
        return tuple([None] * ctx.count)


class _Recorded(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Callable[[], tuple[Operator, Values, int]], _edges: list[Tensor]) -> Values:
        """The call comes in a function, where PyLayer does not look for tensors."""
        operator, inputs, ctx.anchors = call()
        ctx.operator, ctx.wanted = operator, [_learns(x) for x in inputs]
        results = operator.forward(*inputs)
        ctx.first_result = results[0].shape, results[0].dtype, results[0].place
        # A result that its own node held would never be freed.
        saved = operator.save(inputs, tuple(None if x is None else x.detach() for x in results))
        ctx.versions = {index: x.inplace_version for index, x in enumerate(saved) if isinstance(x, Tensor)}
        ctx.options = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.save_for_backward(*(saved[index] for index in ctx.versions))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results[operator.differentiable_results :] if x is not None))
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[list[Tensor | None]]:
        operator: Operator = ctx.operator
        incoming = incoming[: operator.differentiable_results]
        if all(x is None for x in incoming):  # other ranks may be waiting for this pass all the same
            shape, dtype, place = ctx.first_result
            incoming = paddle.zeros(shape, dtype, device=place), *incoming[1:]
        refuses = paddle.is_grad_enabled() and not operator.has_second_derivative
        backward = _refusing_to_go_on(operator) if refuses else operator.backward
        with PADDLE.without_autocast():
            gradients = backward(ctx.wanted, *map(ascending, incoming), *_saved(ctx))
        wanted = [gradients[i] if i < len(gradients) else None for i, each in enumerate(ctx.wanted) if each]
        return ([None] * ctx.anchors + wanted,)


def _learns(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.stop_gradient


def _saved(ctx: Any) -> Values:
    saved = list(ctx.options)
    for x, (index, version) in zip(ctx.saved_tensor(), ctx.versions.items(), strict=True):
        # A tensor that was offloaded or recomputed counts from 0 again.
        if x.inplace_version > version:
            raise RuntimeError(
                f"a tensor of shape {list(x.shape)} that tilesieve.{ctx.operator.name} needs for its "
                "gradients was changed in place after the call"
            )
        saved[index] = x
    return tuple(saved)


def _refusing_to_go_on(operator: Operator) -> Operator:
    """The backward pass under create_graph, where Paddle would take its results for constants."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"tilesieve.{operator.name} has no second derivative")

    return Operator(operator.name, operator.backward, refuse, lambda *_: (), differentiable_results=8)
