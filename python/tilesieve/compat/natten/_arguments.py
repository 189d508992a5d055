"""NATTEN's rules for arguments, where they differ from Tilesieve's. The library checks the rest."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from tilesieve.compat.natten.types import KernelSchedule

Sizes = int | Sequence[int]
Flags = bool | Sequence[bool]
Schedule = str | KernelSchedule

_Value = TypeVar("_Value", int, bool)
_Result = TypeVar("_Result")
_Parameters = ParamSpec("_Parameters")
_BACKENDS = ("cutlass", "hopper", "blackwell", "flex")
_SCHEDULES = ("non", "coop", "pp")


class Window(NamedTuple):
    """One entry for each axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    causal: tuple[bool, ...]

    def options(self) -> dict[str, Any]:
        """The keywords of Tilesieve's neighborhood operators."""
        return {"stride": self.stride, "dilation": self.dilation, "causal": self.causal}


def _per_axis(
    name: str, value: _Value | Sequence[_Value], kind: type[_Value], axes: int
) -> tuple[_Value, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    # A bool is no size: it is what a call in the positional order of NATTEN 0.17 passes as the dilation.
    if len(values) != axes or any(type(each) is not kind for each in values):
        raise ValueError(f"{name} is {value!r}, but must be one {kind.__name__} or a sequence of {axes}")
    return values


def window_of(
    axes: int, kernel_size: Sizes, stride: Sizes | None, dilation: Sizes | None, is_causal: Flags | None
) -> Window:
    size = _per_axis("kernel_size", kernel_size, int, axes)
    if min(size) < 2:
        raise ValueError(
            f"kernel_size is {kernel_size!r}, but must be at least 2 on every axis, as in NATTEN; "
            "tilesieve.neighborhood_attention also takes 1"
        )
    return Window(
        size,
        _per_axis("stride", 1 if stride is None else stride, int, axes),
        _per_axis("dilation", 1 if dilation is None else dilation, int, axes),
        _per_axis("is_causal", False if is_causal is None else is_causal, bool, axes),
    )


def check_tensors(rank: int, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise NotImplementedError(f"{name} is a sparse or nested tensor, but must be a dense one")
        if tensor.ndim != rank:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {rank} axes")


def for_axes(axes: int, generic: Callable[_Parameters, _Result], name: str) -> Callable[_Parameters, _Result]:
    """Make the form of `generic` that insists on this many grid axes in its first argument."""
    first = next(iter(inspect.signature(generic).parameters))

    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        check_tensors(axes + 3, **{first: args[0] if args else kwargs.get(first)})
        return generic(*args, **kwargs)

    # torch.compile counts recompilations for each code object, and pickle finds a function by its name.
    checked.__code__ = checked.__code__.replace(co_name=name)
    functools.update_wrapper(checked, generic)
    checked.__name__ = checked.__qualname__ = name
    return checked


def check_paired(**pair: object) -> None:
    (first, first_value), (second, second_value) = pair.items()
    if (first_value is None) != (second_value is None):
        raise ValueError(f"give both {first} and {second}, or neither")


def check_backend(backend: str | None, suffix: str) -> None:
    names = [f"{name}-{suffix}" for name in _BACKENDS]
    if backend is not None and backend not in names:
        raise NotImplementedError(f"backend is {backend!r}, but must be None or one of {', '.join(names)}")


def check_schedule(schedule: Schedule | None) -> None:
    if not (schedule is None or isinstance(schedule, KernelSchedule) or schedule in _SCHEDULES):
        raise ValueError(
            f"kernel_schedule is {schedule!r}, but must be a KernelSchedule or one of {', '.join(_SCHEDULES)}"
        )


def without_autocast(query: Tensor) -> AbstractContextManager[Any]:
    """NATTEN computes in the dtype of its inputs, whatever autocast says."""
    device_type = "cuda" if query.is_cuda else "cpu"
    return (
        torch.autocast(device_type, enabled=False)
        if torch.is_autocast_enabled(device_type)
        else nullcontext()
    )


def heads_last(lse: Tensor) -> Tensor:
    return lse.movedim(1, -1).contiguous()
