"""Turns what people pass to a mask builder into what its operator takes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Values: TypeAlias = Tensor | Sequence[Any]  # a tensor, or nested lists of integers
Device: TypeAlias = torch.device | str | int
Window: TypeAlias = int | tuple[int | None, int | None]  # both sides, or (left, right)

_Pad: TypeAlias = Literal["zero", "last"]


def pick_device(device: Device | None, *arguments: Values | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    devices = [each.device for each in arguments if isinstance(each, Tensor)]
    if devices:
        return next((each for each in devices if each.type != "cpu"), devices[0])
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def window_sides(window: Window | None) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)):
        return window, window
    if len(window) != 2:
        raise ValueError(f"window is {window}, but must be a number or a pair (left, right)")
    return window[0], window[1]


def as_tensor(name: str, values: Values | None, pad: _Pad | None = None) -> Tensor | None:
    """Lists become a CPU tensor, with short rows filled up as `pad` says."""
    if values is None or (isinstance(values, Tensor) and values.ndim > 0):
        return values
    if not _is_list(values):
        raise TypeError(f"{name} is {values!r}, but must be a list or a tensor with at least one axis")
    try:
        if pad is not None and _is_nested(values):
            values = _padded(values, _extents([values]), pad)
        tensor = torch.tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must hold integers, in lists nested to one depth: {error}") from error
    return tensor if tensor.numel() else tensor.long()  # an empty list would be float32


def token_count(name: str, values: Values | None, rank: int, of_row: Callable[[list[int]], int]) -> int:
    """The tokens of the longest batch entry. One entry has `rank` axes, and `of_row` counts its tokens.

    Values that make no sense give some count all the same, so that the operator gets to name the fault.
    """
    if isinstance(values, Tensor):
        if not values.is_cpu or torch.compiler.is_compiling():
            raise ValueError(
                f"tokens is needed when {name} is a tensor on a GPU or under torch.compile, "
                "since reading it would wait for the device"
            )
        values = values.long().tolist()
    if values is None:
        return 0
    is_batch = _is_nested(values) and (rank == 1 or any(_is_nested(entry) for entry in values))
    return max([0] + [int(of_row(_flattened(entry) or [0])) for entry in (values if is_batch else [values])])


def _is_list(values: object) -> bool:
    return isinstance(values, (list, tuple, range))


def _is_nested(values: Any) -> bool:
    return len(values) > 0 and _is_list(values[0])


def _extents(rows: list[Any]) -> list[int]:
    """The shape that holds any of `rows`."""
    inner = [each for row in rows if _is_nested(row) for each in row]
    return [max(len(row) for row in rows), *(_extents(inner) if inner else [])]


def _padded(values: Any, extents: list[int], pad: _Pad) -> list[Any]:
    missing = extents[0] - len(values)
    if len(extents) > 1:
        return [_padded(row, extents[1:], pad) for row in [*values, *[()] * missing]]
    return [*values, *[values[-1] if pad == "last" and values else 0] * missing]


def _flattened(values: Any) -> list[int]:
    return [each for row in values for each in _flattened(row)] if _is_nested(values) else list(values)
