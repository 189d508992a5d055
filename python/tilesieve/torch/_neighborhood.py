"""Neighborhood attention as a PyTorch operator. The C++ library checks the flattened arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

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
from tilesieve.torch._operands import (
    DESCALE_SCHEMA,
    Descale,
    autocast,
    autocast_dtype,
    descale_tensors,
    output_dtype,
    require_tensor,
    wide_dtype,
)
from tilesieve.torch._operator import Pass
from tilesieve.torch._passes import register, run_backward

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Gradients = tuple[Any, ...]  # of q, k and v; then of the bias, extra_k and extra_v, or None


class _Options(TypedDict, total=False):
    stride: Ints
    dilation: Ints
    causal: Bools
    scale: float | None
    bias: Tensor | None
    key_mask: Tensor | None
    extra_k: Tensor | None
    extra_v: Tensor | None
    extra_mask: Tensor | None
    descale: Descale | None


@overload
def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Ints,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, window: Ints, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, window: Ints, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    causal: Bools = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    extra_k: Tensor | None = None,
    extra_v: Tensor | None = None,
    extra_mask: Tensor | None = None,
    descale: Descale | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each token of a grid to a window around it. At a border the window slides inwards.

    `window`, `stride`, `dilation` and `causal` take one value for all axes, or one for each.

    Args:
        q: [batch, *grid, heads, size] with 1 to 3 grid axes, and any strides, like the other tensors.
        k: [batch, *grid, kv heads, size]; kv heads divides heads.
        v: [batch, *grid, kv heads, value size].
        window: How many keys a query sees along an axis.
        stride: So many neighbouring queries share a window.
        dilation: The distance between a window's keys.
        causal: Along this axis, the window ends at the query.
        scale: size ** -0.5 by default.
        bias: [heads, 2 * window - 1 for each axis], of any floating type. Each scaled score gains the entry
            at (key - query) / dilation + window - 1.
        key_mask: bool [batch, *grid], false for keys that no query sees. A query left with none gives zeros.
        extra_k: [batch, extra, kv heads, size]: keys that every query sees too, without a bias.
        extra_v: [batch, extra, kv heads, value size].
        extra_mask: bool [batch, extra], like `key_mask`.
        descale: For float8_e4m3fn, as in `attention`. The factors of k and v serve the extra ones too.
        return_lse: Also return the logarithm of each softmax's denominator, as [batch, heads, *grid] in
            float32 (float64 for float64 inputs). It is differentiable.
    """
    grid = grid_of("q", q)
    require_grid("k", k, grid)
    require_grid("v", v, grid)
    windows = windows_of(len(grid), window, stride, dilation, causal)
    optional = {
        "bias": bias,
        "key_mask": key_mask,
        "extra_k": extra_k,
        "extra_v": extra_v,
        "extra_mask": extra_mask,
    }
    for name, x in optional.items():
        if x is not None:
            require_tensor(name, x)
    if key_mask is not None and key_mask.shape != q.shape[:-2]:
        raise ValueError(f"key_mask has shape {list(key_mask.shape)}, but must be {list(q.shape[:-2])}")

    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (autocast(x, dtype) for x in (q, k, v))
        extra_k, extra_v = (None if x is None else autocast(x, dtype) for x in (extra_k, extra_v))
    if bias is not None and bias.is_floating_point():
        bias = bias.to(wide_dtype(q))

    factors = descale_tensors(descale, q)
    out, lse = _call(q, k, v, bias, extra_k, extra_v, key_mask, extra_mask, *factors, *windows, scale)
    return (out, lse) if return_lse else out


def _native_inputs(*inputs: Any) -> tuple[Any, ...]:
    q, k, v, bias, extra_k, extra_v, key_mask, extra_mask = inputs[:8]
    factors, windows, scale = inputs[8:11], inputs[11:-1], inputs[-1]
    bias = None if bias is None else bias.contiguous()
    key_mask = None if key_mask is None else key_mask.flatten(1)
    axes = native_axes(q, *windows)
    return flat(q), flat(k), flat(v), bias, extra_k, extra_v, key_mask, extra_mask, *factors, axes, scale


def _empty_results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, *grid, heads, _size = q.shape
    out = q.new_empty(batch, *grid, heads, v.shape[-1], dtype=output_dtype(q))
    return out, q.new_empty(batch, heads, *grid, dtype=wide_dtype(q))


def _empty_gradients(
    _out: Tensor, _lse: Tensor, _d_out: Tensor, _d_lse: Tensor | None, bias_gradient: bool, *inputs: Any
) -> _Gradients:
    q, k, v, bias, extra_k, extra_v = inputs[:6]
    wanted = q, k, v, bias if bias_gradient else None, extra_k, extra_v
    return tuple(None if x is None else x.new_empty(x.shape) for x in wanted)


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    q = inputs[0]
    native, arguments = library_for(q), _native_inputs(*inputs)
    workspace = q.new_empty(native.neighborhood_forward_workspace(*arguments), dtype=torch.uint8)
    out, lse = _empty_results(*inputs)
    native.neighborhood_forward(*arguments, flat(out), lse.flatten(2), workspace)
    return out, lse


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, bias_gradient: bool, *inputs: Any
) -> _Gradients:
    native = library_for(out)
    gradients = _empty_gradients(out, lse, d_out, d_lse, bias_gradient, *inputs)
    run_backward(
        native.neighborhood_backward_workspace,
        native.neighborhood_backward,
        *_native_inputs(*inputs),
        flat(out),
        lse.flatten(2),
        flat(d_out),
        None if d_lse is None else d_lse.flatten(2),
        *map(flat, gradients[:3]),
        *gradients[3:],
    )
    return gradients


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? extra_k, Tensor? extra_v, Tensor? key_mask, "
    f"Tensor? extra_mask, {DESCALE_SCHEMA}, {WINDOWS_SCHEMA}, float? scale"
)
_call = register(
    "neighborhood_attention",
    Pass(f"({_INPUTS}) -> (Tensor, Tensor)", _forward, _empty_results),
    Pass(
        f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool bias_gradient, {_INPUTS})"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
        _backward,
        _empty_gradients,
    ),
    tensor_inputs=11,
)
