"""Neighborhood attention. The C++ library checks the flattened arguments."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from tilesieve._common.grid import Bools, Ints, flat, native_axes, windows_of
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._operands import Descale, autocast, require_tensors, widened
from tilesieve.paddle._passes import attention_operator, run_forward


@entry_point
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
) -> Any:
    """Attend from each token of a grid to a window around it, as `tilesieve.neighborhood_attention` does.

    The tensors are [batch, *grid, heads, size], with 1 to 3 grid axes.
    """
    extras = {"extra_k": extra_k, "extra_v": extra_v, "extra_mask": extra_mask}
    grid = common_grid({"q": q, "k": k, "v": v}, bias=bias, key_mask=key_mask, **extras)
    axes = native_axes(q, *windows_of(len(grid), window, stride, dilation, causal))
    if key_mask is not None and key_mask.shape != q.shape[:-2]:
        raise ValueError(f"key_mask has shape {list(key_mask.shape)}, but must be {list(q.shape[:-2])}")

    q, k, v, extra_k, extra_v = autocast(q, k, v, extra_k, extra_v)
    with PADDLE.without_autocast():
        bias = None if bias is None else widened(q, bias.contiguous())
        key_mask = None if key_mask is None else key_mask.flatten(1)
        tensors = flat(q), flat(k), flat(v), bias, extra_k, extra_v, key_mask, extra_mask
        out, lse = _NEIGHBORHOOD(*tensors, *PADDLE.descale_tensors(descale, q), axes, scale)
        out = out.unflatten(1, grid)
        return (out, lse.unflatten(2, grid)) if return_lse else out


def common_grid(on_grid: dict[str, Tensor], **optional: Tensor | None) -> list[int]:
    """The grid of the first tensor, which the others of `on_grid` must have too."""
    require_tensors(on_grid, **optional)
    grid = PADDLE.grid_of(*next(iter(on_grid.items())))
    for name, x in on_grid.items():
        PADDLE.require_grid(name, x, grid)
    return list(grid)


_NEIGHBORHOOD = attention_operator(
    "neighborhood_attention",
    lambda *inputs: run_forward("neighborhood_forward", inputs),
    "neighborhood_backward",
    learned=6,
)
