"""Neighborhood attention in two steps, for models that read or change the weights between them.

One operator serves both. Given two of (queries, keys, slots) it finds the third, and the gradient of either
input is the same operator with the incoming gradient in the result's place. So every derivative exists.
"""

import math
from typing import Any

from torch import Tensor

from tilesieve._common.bias import bias_of_slots, check_bias
from tilesieve.torch._dialect import TORCH
from tilesieve.torch._grid import (
    WINDOWS_SCHEMA,
    Bools,
    Ints,
    flat,
    grid_of,
    native_axes,
    require_grid,
    windows_of,
)
from tilesieve.torch._library import library_for
from tilesieve.torch._operands import autocast, autocast_dtype, wide_dtype
from tilesieve.torch._operator import Derivative, Operator, Pass


def neighborhood_scores(
    q: Tensor,
    k: Tensor,
    window: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    causal: Bools = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Return each query's unscaled dot products with the keys of its window, as [batch, *grid, heads, slots].

    Slots run over the window row by row, and those past a causal window's end hold -inf. The result has its
    heads first in memory if `q` does. `k` has the shape of `q`; otherwise the arguments are those of
    `neighborhood_attention`.
    """
    grid = grid_of("q", q)
    require_grid("k", k, grid)
    windows = windows_of(len(grid), window, stride, dilation, causal)
    if bias is not None:
        check_bias(TORCH, bias, q, windows[0])
    if (dtype := autocast_dtype(q)) is not None:
        q, k = autocast(q, dtype), autocast(k, dtype)
    scores = _call(q, k, None, _is_heads_first(q), -math.inf, *windows)
    return (
        scores if bias is None else scores.add_(bias_of_slots(TORCH, bias.to(wide_dtype(q)), grid, windows))
    )


def neighborhood_sum(
    weights: Tensor, v: Tensor, window: Ints, *, stride: Ints = 1, dilation: Ints = 1, causal: Bools = False
) -> Tensor:
    """Return each query's weighted sum of the values in its window, in the shape and memory order of `v`.

    Args:
        weights: [batch, *grid, heads, slots], like the result of `neighborhood_scores`. They need not sum to
            1, and those past a causal window's end are not read.
        v: [batch, *grid, heads, size].
    """
    grid = grid_of("v", v)
    require_grid("weights", weights, grid)
    windows = windows_of(len(grid), window, stride, dilation, causal)
    if (dtype := autocast_dtype(v)) is not None:
        weights, v = autocast(weights, dtype), autocast(v, dtype)
    return _call(None, v, weights, _is_heads_first(v), 0.0, *windows)


def _is_heads_first(x: Tensor) -> bool:
    return bool(x.stride(-2) > x.stride(-3))


def _empty_result(
    queries: Any,
    keys: Any,
    slots: Tensor | None,
    heads_first: bool,
    _fill: float,
    window: list[int],
    *_: object,
) -> Tensor:
    like: Tensor = keys if queries is None else queries
    batch, *grid, heads, size = like.shape
    size = math.prod(window) if slots is None else size
    if heads_first:
        result = like.new_empty(batch, heads, *grid, size).movedim(1, -2)
    else:
        result = like.new_empty(batch, *grid, heads, size)
    # Detached, it no longer counts as a view, which autograd would not let callers change in place.
    return result.detach()


def _product(queries: Any, keys: Any, slots: Any, heads_first: bool, fill: float, *windows: Any) -> Tensor:
    like = keys if queries is None else queries
    native, axes = library_for(like), native_axes(like, *windows)
    native.neighborhood_window_keys(axes)  # refuses a bad window before it sizes the result
    result = _empty_result(queries, keys, slots, heads_first, fill, *windows)
    if slots is None:
        if any(windows[-1]):
            result.fill_(fill)
        native.neighborhood_scores(axes, flat(queries), flat(keys), flat(result))
    else:
        function = native.neighborhood_sum if queries is None else native.neighborhood_transposed_sum
        function(axes, flat(slots), flat(like), flat(result))
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], _result: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.windows = inputs[5:]


def _differentiate(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    operands = [d_result if x is None else x for x in ctx.saved_tensors]

    def gradient(index: int) -> Tensor:
        others = (None if each == index else x for each, x in enumerate(operands))
        return _call(*others, _is_heads_first(operands[index]), 0.0, *ctx.windows)

    return tuple(gradient(index) if wanted else None for index, wanted in enumerate(ctx.needs_input_grad))


def _call(*inputs: Any) -> Tensor:
    result: Tensor = (_PRODUCT.shortcut(*inputs[:3]) or _PRODUCT.dispatch)(*inputs)
    return result


# `fill` goes to the slots past a causal window's end, and `heads_first` is the result's order in memory.
_INPUTS = f"Tensor? queries, Tensor? keys, Tensor? slots, bool heads_first, float fill, {WINDOWS_SCHEMA}"
_PRODUCT = Operator(
    "window_product",
    Pass(f"({_INPUTS}) -> Tensor", _product, _empty_result),
    Derivative(_save, _differentiate),
)
