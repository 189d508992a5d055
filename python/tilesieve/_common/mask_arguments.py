"""Turns what people pass to a mask builder into what the library takes."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from tilesieve._common.dialect import Dialect, Tensor

Values: TypeAlias = Any  # a tensor, or nested lists of integers
Device: TypeAlias = Any  # whatever names one in the framework
Window: TypeAlias = int | tuple[int | None, int | None]  # both sides, or (left, right)

_Pad: TypeAlias = Literal["zero", "last"]


def pick_device(dialect: Dialect, device: Device | None, *arguments: Values | None) -> Device:
    if device is not None:
        return dialect.device(device)
    devices = [each.device for each in arguments if isinstance(each, dialect.tensor_type)]
    if devices:
        return next((each for each in devices if each.type != "cpu"), devices[0])
    return dialect.device()


def window_sides(window: Window | None) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)):
        return window, window
    if len(window) != 2:
        raise ValueError(f"window is {window}, but must be a number or a pair (left, right)")
    return window[0], window[1]


def as_tensor(dialect: Dialect, name: str, values: Values | None, pad: _Pad | None = None) -> Tensor | None:
    """Lists become a CPU tensor, with short rows filled up as `pad` says."""
    if values is None or (isinstance(values, dialect.tensor_type) and values.ndim > 0):
        return values
    if not _is_list(values):
        raise TypeError(f"{name} is {values!r}, but must be a list or a tensor with at least one axis")
    try:
        if pad is not None and _is_nested(values):
            values = _padded(values, _extents([values]), pad)
        tensor = dialect.host_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must hold integers, in lists nested to one depth: {error}") from error
    return tensor.long() if 0 in tensor.shape else tensor  # an empty list would be float32


def token_count(
    dialect: Dialect, name: str, values: Values | None, rank: int, of_row: Callable[[list[int]], int]
) -> int:
    """The tokens of the longest batch entry. One entry has `rank` axes, and `of_row` counts its tokens.

    Values that make no sense give some count all the same, so that the library gets to name the fault.
    """
    if isinstance(values, dialect.tensor_type):
        if values.device.type != "cpu" or dialect.is_compiling():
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
