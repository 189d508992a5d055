"""Tensors with a grid of tokens, [batch, *grid, heads, size], and the windows over them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeVar

from tilesieve._common.dialect import Tensor

T = TypeVar("T", int, bool)
Ints = int | Sequence[int]
Bools = bool | Sequence[bool]
Windows = tuple[list[int], list[int], list[int], list[bool]]


def per_axis(name: str, value: Any, axes: int, kind: type[T]) -> list[T]:
    if type(value) is kind:  # the checks below are slow
        return [value] * axes
    values = list(value) if isinstance(value, Sequence) else [value] * axes
    if not all(isinstance(each, (int, Integral)) for each in values):
        raise TypeError(f"{name} is {value}, but must be of type {kind.__name__}, or a sequence of them")
    if len(values) != axes:
        raise ValueError(
            f"{name} is {value}, but must be one value, or one for each of the grid's {axes} axes"
        )
    return [kind(each) for each in values]


def windows_of(axes: int, window: Ints, stride: Ints, dilation: Ints, causal: Bools) -> Windows:
    return (
        per_axis("window", window, axes, int),
        per_axis("stride", stride, axes, int),
        per_axis("dilation", dilation, axes, int),
        per_axis("causal", causal, axes, bool),
    )


def native_axes(x: Tensor, *windows: Sequence[int]) -> list[int]:
    """The axes of x's grid, as the library takes them."""
    return [number for axis in zip(x.shape[1:-2], *windows, strict=True) for number in axis]


def flat(x: Tensor) -> Tensor:
    """[batch, tokens, heads, size]: a view, unless the grid's axes are cropped or out of order."""
    return x.flatten(1, -3)
