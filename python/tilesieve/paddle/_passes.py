"""The forward and backward passes of masked and of neighborhood attention, which have one form.

The inputs are q, k and v, as [batch, tokens, heads, size], a small learned tensor, and whatever else the
library's functions take. The results are out, lse, and any that have no gradient.
"""

from collections.abc import Callable

from paddle import Tensor

from tilesieve._native import library
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._operands import new_like, scratch


def run_forward(
    function: str, inputs: Values, more_results: Callable[[Tensor], Values] = lambda _: ()
) -> Values:
    """`more_results` allocates the others, given the lse."""
    q, _, v = inputs[:3]
    # This comes first, since it checks the shapes.
    workspace = scratch(getattr(library(), f"{function}_workspace")(*inputs), q)
    batch, queries, heads, _ = q.shape
    out = q.new_empty([batch, queries, heads, v.shape[3]], dtype=PADDLE.output_dtype(q))
    lse = q.new_empty([batch, heads, queries], dtype=PADDLE.wide_dtype(q))
    results = out, lse, *more_results(lse)
    getattr(library(), function)(*inputs, *results, workspace)
    return results


def attention_operator(
    name: str, forward: Callable[..., Values], backward_function: str, learned: int
) -> Operator:
    """The first `learned` inputs have gradients."""

    def backward(wanted: list[bool], d_out: Tensor | None, d_lse: Tensor | None, *saved: Tensor) -> Values:
        out, lse, *inputs = saved
        d_out = out.new_zeros(out.shape) if d_out is None else d_out
        gradients = [None if x is None else new_like(x) for x in inputs[:learned]]
        if not wanted[3]:
            gradients[3] = None
        arguments = *inputs, out, lse, d_out, d_lse, *gradients, PADDLE.is_deterministic()
        workspace = scratch(getattr(library(), f"{backward_function}_workspace")(*arguments), out)
        getattr(library(), backward_function)(*arguments, workspace)
        return tuple(gradients)

    return Operator(name, forward, backward, lambda inputs, results: (*results[:2], *inputs), 2)
