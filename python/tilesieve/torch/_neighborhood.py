"""`neighborhood_attention`: from a user's arguments to the operator's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict, overload

from torch import Tensor

from tilesieve.torch._grid import Bools, Ints, grid_of, require_grid, windows_of
from tilesieve.torch._neighborhood_operator import attend
from tilesieve.torch._operands import (
    Descale,
    autocast,
    autocast_dtype,
    descale_tensors,
    require_tensor,
    wide_dtype,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack

_OPTIONAL_TENSORS = "bias", "key_mask", "extra_k", "extra_v", "extra_mask"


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
    group: ProcessGroup | None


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
    group: ProcessGroup | None = None,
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
        group: A process group whose ranks call together, each with the next slab of the first grid axis in
            q, k, v and `key_mask`, and each getting that slab of the results. The other arguments are the
            same on every rank, and their gradients are this rank's share: sum them over the group.
    """
    try:
        grid = grid_of("q", q)
        require_grid("k", k, grid)
        require_grid("v", v, grid)
        windows = windows_of(len(grid), window, stride, dilation, causal)
        for index, x in enumerate((bias, key_mask, extra_k, extra_v, extra_mask)):
            if x is not None:
                require_tensor(_OPTIONAL_TENSORS[index], x)
        if key_mask is not None and key_mask.shape != q.shape[:-2]:
            raise ValueError(f"key_mask has shape {list(key_mask.shape)}, but must be {list(q.shape[:-2])}")
        factors = descale_tensors(descale, q)
    except Exception as fault:
        share_fault(group, q, fault)
        raise

    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (autocast(x, dtype) for x in (q, k, v))
        extra_k, extra_v = (None if x is None else autocast(x, dtype) for x in (extra_k, extra_v))
    if bias is not None and bias.is_floating_point():
        bias = bias.to(wide_dtype(q))

    inputs = q, k, v, bias, extra_k, extra_v, key_mask, extra_mask, *factors, *windows, scale
    if group is None:
        out, lse = attend(*inputs)
        return (out, lse) if return_lse else out
    from tilesieve.torch._neighborhood_group import attend_over  # slow, because it imports the compiler

    results: Tensor | tuple[Tensor, Tensor] = attend_over(group, inputs, descale, return_lse)
    return results


def share_fault(group: ProcessGroup | None, x: object, fault: Exception) -> None:
    """Makes the other ranks' calls raise too, where they would wait for this one's."""
    if group is not None:
        from tilesieve.torch._neighborhood_group import refuse

        refuse(group, x, fault)
