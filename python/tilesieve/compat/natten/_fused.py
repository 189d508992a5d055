"""Fused neighborhood attention, with heads last."""

from typing import Any

from torch import Tensor

import tilesieve
from tilesieve.compat.natten import _fp8
from tilesieve.compat.natten._arguments import (
    Flags,
    Schedule,
    Sizes,
    check_backend,
    check_paired,
    check_schedule,
    check_tensors,
    for_axes,
    heads_last,
    window_of,
    without_autocast,
)


def neighborhood_attention_generic(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = 1,
    dilation: Sizes | None = 1,
    is_causal: Flags | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
    q_tile_shape: Sizes | None = None,
    kv_tile_shape: Sizes | None = None,
    backward_q_tile_shape: Sizes | None = None,
    backward_kv_tile_shape: Sizes | None = None,
    backward_kv_splits: Sizes | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Schedule | None = None,
    torch_compile: bool = False,
    return_lse: bool = False,
    *,
    rpb: Tensor | None = None,
    xformers_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Attention over a window of keys around each query, on a grid of 1 to 3 axes.

    The arguments from `attention_kwargs` to `torch_compile`, and `xformers_kwargs`, tune NATTEN's kernels and
    have no effect here.

    Args:
        query: [batch, *grid, heads, size].
        key: [batch, *grid, KV heads, size].
        value: [batch, *grid, KV heads, value size].
        kernel_size: the window. Like the next three, it is one value for all axes or one for each.
        stride: how many adjacent queries share a window.
        dilation: the distance between a window's keys.
        is_causal: whether the window ends at the query.
        scale: `size ** -0.5` if None or 0.
        additional_keys: [batch, tokens, KV heads, size], which every query sees.
        additional_values: [batch, tokens, KV heads, value size].
        return_lse: return `(out, lse)`, the latter as [batch, *grid, heads].
        rpb: NATTEN 0.17's relative position bias, [heads, 2 * kernel_size - 1 for each axis].
    """
    axes = query.ndim - 3 if isinstance(query, Tensor) else 1
    if axes not in (1, 2, 3):
        raise ValueError(
            f"query has shape {list(query.shape)}, but must be [batch, 1 to 3 grid axes, heads, size]"
        )
    check_tensors(axes + 3, query=query, key=key, value=value)
    window = window_of(axes, kernel_size, stride, dilation, is_causal)
    check_paired(additional_keys=additional_keys, additional_values=additional_values)
    check_paired(q_tile_shape=q_tile_shape, kv_tile_shape=kv_tile_shape)
    check_paired(backward_q_tile_shape=backward_q_tile_shape, backward_kv_tile_shape=backward_kv_tile_shape)
    check_schedule(kernel_schedule)
    # NATTEN never reads `backend` if the window is the whole grid.
    if backend is not None and window.size != tuple(query.shape[1:-2]):
        check_backend(backend, "fna")
    _fp8.check(
        query, key=key, value=value, additional_keys=additional_keys, additional_values=additional_values
    )
    extra_k, extra_v = (
        None if x is None else _fp8.for_kernel(x) for x in (additional_keys, additional_values)
    )
    q, k, v = (_fp8.for_kernel(x) for x in (query, key, value))

    with without_autocast(query):
        out, lse = tilesieve.neighborhood_attention(
            q,
            k,
            v,
            window.size,
            **window.options(),
            scale=scale or None,
            bias=rpb,
            extra_k=extra_k,
            extra_v=extra_v,
            return_lse=True,
        )
    out = _fp8.as_result(out, query.dtype)
    return (out, heads_last(lse)) if return_lse else out


na1d = for_axes(1, neighborhood_attention_generic, "na1d")
na2d = for_axes(2, neighborhood_attention_generic, "na2d")
na3d = for_axes(3, neighborhood_attention_generic, "na3d")
