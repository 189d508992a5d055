"""NATTEN's lists of tile configurations. Tilesieve picks its own tiles, so a search has one to try."""

from typing import TypeVar

import torch
from torch import Tensor

from tilesieve.compat.natten import _fp8
from tilesieve.compat.natten.types import KernelSchedule

__all__ = [
    "get_bwd_configs_for_cutlass_blackwell_fmha",
    "get_bwd_configs_for_cutlass_blackwell_fna",
    "get_bwd_configs_for_cutlass_fmha",
    "get_bwd_configs_for_cutlass_fna",
    "get_bwd_configs_for_cutlass_hopper_fmha",
    "get_bwd_configs_for_cutlass_hopper_fna",
    "get_configs_for_cutlass_blackwell_fmha",
    "get_configs_for_cutlass_blackwell_fna",
    "get_configs_for_cutlass_fmha",
    "get_configs_for_cutlass_fna",
    "get_configs_for_cutlass_hopper_fmha",
    "get_configs_for_cutlass_hopper_fna",
    "get_configs_for_flex_fmha",
    "get_configs_for_flex_fna",
]

_Tile = TypeVar("_Tile")
_Shape = tuple[int, ...]

_TILE_SHAPES = {1: (128,), 2: (16, 8), 3: (4, 4, 8)}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, *_fp8.FORMATS)


def _if_served(query: Tensor, tile: _Tile) -> list[tuple[_Tile, _Tile]]:
    served = query.dtype in _DTYPES or (query.dtype == torch.float64 and query.is_cpu)
    return [(tile, tile)] if served else []


def _tile_shapes(
    query: Tensor, key: Tensor, value: Tensor, torch_compile: bool = False
) -> list[tuple[_Shape, _Shape]]:
    """Return one `(q_tile_shape, kv_tile_shape)`, or nothing for a dtype that Tilesieve does not serve."""
    if query.ndim - 3 not in _TILE_SHAPES:
        raise ValueError(f"query has shape {list(query.shape)}, but must have 4 to 6 axes")
    return _if_served(query, _TILE_SHAPES[query.ndim - 3])


def _tile_sizes(
    query: Tensor, key: Tensor, value: Tensor, torch_compile: bool = False
) -> list[tuple[int, int]]:
    """Return one `(q_tile_size, kv_tile_size)`, or nothing for a dtype that Tilesieve does not serve."""
    return _if_served(query, 128)


def _scheduled_tile_shapes(
    query: Tensor, key: Tensor, value: Tensor
) -> list[tuple[tuple[_Shape, _Shape], KernelSchedule]]:
    """Return each pair of tile shapes with a schedule."""
    return [(tiles, KernelSchedule.NonPersistent) for tiles in _tile_shapes(query, key, value)]


def _scheduled_tile_sizes(
    query: Tensor, key: Tensor, value: Tensor
) -> list[tuple[tuple[int, int], KernelSchedule]]:
    """Return each pair of tile sizes with a schedule."""
    return [(tiles, KernelSchedule.NonPersistent) for tiles in _tile_sizes(query, key, value)]


def _backward_tile_shapes(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[_Shape, _Shape]]:
    """The same tile shapes, or nothing for FP8, which has no backward pass."""
    return [] if query.dtype in _fp8.FORMATS else _tile_shapes(query, key, value)


def _backward_tile_sizes(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[int, int]]:
    """The same tile sizes, or nothing for FP8, which has no backward pass."""
    return [] if query.dtype in _fp8.FORMATS else _tile_sizes(query, key, value)


get_configs_for_cutlass_fna = get_configs_for_cutlass_blackwell_fna = get_configs_for_flex_fna = _tile_shapes
get_configs_for_cutlass_hopper_fna = _scheduled_tile_shapes
get_bwd_configs_for_cutlass_fna = get_bwd_configs_for_cutlass_hopper_fna = _backward_tile_shapes
get_bwd_configs_for_cutlass_blackwell_fna = _backward_tile_shapes

get_configs_for_cutlass_fmha = get_configs_for_cutlass_blackwell_fmha = _tile_sizes
get_configs_for_flex_fmha = _tile_sizes
get_configs_for_cutlass_hopper_fmha = _scheduled_tile_sizes
get_bwd_configs_for_cutlass_fmha = get_bwd_configs_for_cutlass_hopper_fmha = _backward_tile_sizes
get_bwd_configs_for_cutlass_blackwell_fmha = _backward_tile_sizes
