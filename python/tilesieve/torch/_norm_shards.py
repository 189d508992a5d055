"""Runs a dense norm on DTensors: each rank takes whole rows, and all of the parameters.

register_sharding is not used: it is experimental, and gathers an axis that is shorter than the mesh.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def on_shards(norm: Callable[..., Any], rows: dict[str, Any], parameters: dict[str, Any], eps: float) -> Any:
    """The results of norm(*rows, *parameters, eps), placed like the rows."""
    _check(rows, parameters)
    x = rows["x"]
    placements = [
        _row_placement([each.placements[axis] for each in rows.values()], x.ndim)
        for axis in range(x.device_mesh.ndim)
    ]
    whole = [Replicate() for _ in placements]
    summed = [Replicate() if each.is_replicate() else Partial() for each in placements]

    inputs = [_placed(each, placements) for each in rows.values()]
    learned = [_placed(each, whole) for each in parameters.values() if each is not None]
    shards = [each.to_local() for each in inputs]
    results = norm(*shards, *[each.to_local(grad_placements=summed) for each in learned], eps=eps)

    def joined(shard: Tensor) -> DTensor:
        # Uneven shards do not tell the whole tensor's shape.
        stride = _contiguous_strides(x.shape)
        return DTensor.from_local(shard, x.device_mesh, placements, shape=x.shape, stride=stride)

    if isinstance(results, Tensor):
        return joined(_guarded(results, *inputs, *learned))
    if not torch.compiler.is_compiling() and shards[1].requires_grad and rows["residual"].is_leaf:
        # Two DTensors around the add's one gradient would look unshared, and two leaves would both keep it.
        shards[1].register_hook(torch.clone)
    total = joined(results[1])
    return joined(_guarded(results[0], total, *learned)), total


class _Guard(torch.autograd.Function):
    """Has autograd notice a DTensor that changes before the backward pass. Its shard would not show that."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, needed: tuple[DTensor, ...]) -> Tensor:
        ctx.save_for_backward(*needed)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return d_out, None


def _guarded(out: Tensor, *needed: DTensor) -> Tensor:
    guard: Callable[..., Tensor] = _Guard.apply
    return guard(out, needed) if out.requires_grad and not torch.compiler.is_compiling() else out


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
