"""Neighborhood attention in two steps.

One operator serves both. Given two of (queries, keys, slots) it finds the third, and the gradient of either
input is the same operator with the incoming gradient in the result's place. So every derivative exists.
"""

from __future__ import annotations

import math
from typing import Any

from paddle import Tensor

from tilesieve._common.bias import bias_of_slots, check_bias
from tilesieve._common.grid import Bools, Ints, flat, native_axes, windows_of
from tilesieve._native import library
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._neighborhood import common_grid
from tilesieve.paddle._operands import autocast, new_like


@entry_point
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
    """Return each query's dot products with its window's keys, as `tilesieve.neighborhood_scores` does."""
    grid = common_grid({"q": q, "k": k}, bias=bias)
    windows = windows_of(len(grid), window, stride, dilation, causal)
    if bias is not None:
        check_bias(PADDLE, bias, q, windows[0])
    (scores,) = _PRODUCT(*autocast(q, k), None, -math.inf, native_axes(q, *windows))
    if bias is None:
        return scores
    with PADDLE.without_autocast():
        slots = bias_of_slots(PADDLE, PADDLE.widened(scores, bias), grid, windows)
        return (scores.astype(slots.dtype) + slots).astype(scores.dtype)


@entry_point
def neighborhood_sum(
    weights: Tensor, v: Tensor, window: Ints, *, stride: Ints = 1, dilation: Ints = 1, causal: Bools = False
) -> Tensor:
    """Return each query's weighted sum of the values in its window, as `tilesieve.neighborhood_sum` does."""
    grid = common_grid({"v": v, "weights": weights})
    axes = native_axes(v, *windows_of(len(grid), window, stride, dilation, causal))
    return _PRODUCT(None, *autocast(v, weights), 0.0, axes)[0]


def _product(queries: Any, keys: Any, slots: Any, fill: float, axes: list[int]) -> Values:
    """`fill` goes to the slots past a causal window's end."""
    native = library()
    slot_count = native.neighborhood_window_keys(axes)
    like = keys if queries is None else queries
    rows = flat(like)
    if slots is None:
        result = rows.new_full([*rows.shape[:-1], slot_count], fill)
        native.neighborhood_scores(axes, rows, flat(keys), result)
    else:
        result = new_like(rows)
        function = native.neighborhood_sum if queries is None else native.neighborhood_transposed_sum
        function(axes, flat(slots), rows, result)
    return (result.unflatten(1, like.shape[1:-2]),)


def _backward(wanted: list[bool], d_result: Tensor, *inputs: Any) -> Values:
    operands, axes = [d_result if x is None else x for x in inputs[:3]], inputs[-1]
    return tuple(
        _PRODUCT(*operands[:index], None, *operands[index + 1 :], 0.0, axes)[0] if wanted[index] else None
        for index in range(3)
    )


_PRODUCT = Operator("window_product", _product, _backward, has_second_derivative=True)
