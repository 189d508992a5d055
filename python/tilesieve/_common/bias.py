"""Spreads a neighborhood's relative bias over the slots of unfused scores."""

from collections.abc import Sequence
from typing import Any

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve._common.grid import Windows


def check_bias(dialect: Dialect, bias: Tensor, q: Tensor, window: list[int]) -> None:
    dialect.require_tensor("bias", bias)
    shape = [q.shape[-2], *(2 * each - 1 for each in window)]
    if list(bias.shape) != shape:
        raise ValueError(f"bias has shape {list(bias.shape)}, but must be {shape}")
    if not bias.is_floating_point() or bias.device != q.device:
        raise ValueError(
            f"bias is {bias.dtype} on {bias.device}, but must have a floating dtype, on {q.device}"
        )


def bias_of_slots(dialect: Dialect, bias: Tensor, grid: Sequence[int], windows: Windows) -> Tensor:
    """[*grid, heads, slots]. One axis is picked at a time, which keeps the indices small."""
    # One more entry, for the slots past a causal end.
    bias = dialect.module.nn.functional.pad(bias, (0, 1) * len(grid))
    for axis in reversed(range(len(grid))):
        entries = _bias_entries(dialect, grid[axis], *(each[axis] for each in windows), device=bias.device)
        bias = bias.index_select(1 + axis, entries.flatten()).unflatten(1 + axis, entries.shape)
    return bias.permute(*range(1, bias.ndim, 2), *range(0, bias.ndim, 2)).flatten(len(grid) + 1)


def _bias_entries(
    dialect: Dialect, length: int, window: int, stride: int, dilation: int, causal: Any, *, device: Any
) -> Tensor:
    """[length, window], along one axis. It follows WindowAxis::keys_of."""
    position = dialect.module.arange(length, device=device)[:, None]
    query = position // dilation
    last_start = query + (length - 1 - position) // dilation + 1 - window
    lead = window - stride if causal else window // 2 - stride // 2
    start = (query // stride * stride - lead).clamp(min=0).minimum(last_start)
    offsets = start - query + dialect.module.arange(window, device=device)
    return (offsets.masked_fill(offsets > 0, window) if causal else offsets) + (window - 1)
