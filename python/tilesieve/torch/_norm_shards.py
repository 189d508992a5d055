"""Runs a dense norm on DTensors: each rank takes whole rows, and all of the parameters.

register_sharding is not used: it is experimental, and gathers an axis that is shorter than the mesh.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def on_shards(
    norm: Callable[..., Any], rows: dict[str, Any], parameters: dict[str, Any], eps: float
) -> list[Tensor]:
    """The results of norm(*rows, *parameters, eps), placed like the rows."""
    _check(rows, parameters)
    x = rows["x"]
    placements = [
        _row_placement([each.placements[axis] for each in rows.values()], x.ndim)
        for axis in range(x.device_mesh.ndim)
    ]
    whole = [Replicate() for _ in placements]
    summed = [Replicate() if each.is_replicate() else Partial() for each in placements]

    results = norm(
        *[_placed(each, placements).to_local() for each in rows.values()],
        *[
            None if each is None else _placed(each, whole).to_local(grad_placements=summed)
            for each in parameters.values()
        ],
        eps,
    )
    # Uneven shards do not tell the whole tensor's shape.
    shape, stride = x.shape, _contiguous_strides(x.shape)
    return [
        DTensor.from_local(each, x.device_mesh, placements, shape=shape, stride=stride)
        for each in (results if isinstance(results, tuple) else (results,))
    ]


def _check(rows: dict[str, Any], parameters: dict[str, Any]) -> None:
    x = rows["x"]
    for name, each in {**rows, **parameters}.items():
        if each is None:
            continue
        if not isinstance(each, DTensor):
            raise TypeError(f"{name} is a {type(each).__name__}, but must be a DTensor if any operand is")
        if each.device_mesh != x.device_mesh:
            raise ValueError(f"{name} is on {each.device_mesh}, but must be on x's mesh, {x.device_mesh}")
        # The shards might differ on some ranks only, and the others would wait for those.
        if name in rows and each.shape != x.shape:
            raise ValueError(f"{name} has shape {list(each.shape)}, but must have x's, {list(x.shape)}")


def _row_placement(candidates: list[Any], ndim: int) -> Any:
    """The first that deals out whole rows, if any does."""
    for each in candidates:
        if not (each.is_replicate() or each.is_partial()) and each.dim % ndim != ndim - 1:
            return each
    return Replicate()


def _placed(x: DTensor, placements: Sequence[Placement]) -> DTensor:
    # Even a redistribution that moves nothing would sum a partial gradient over the ranks.
    return x if x.placements == tuple(placements) else x.redistribute(placements=placements)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[::-1])
