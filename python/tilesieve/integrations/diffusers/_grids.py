"""Forward hooks for a model's rotary embedding, which give its tables the shape [1, *grid, 1, size].

The tables reach every attention layer, so the grid travels with each call. State kept beside the model would
be stale when checkpointing recomputes an earlier call of another size.
"""

from typing import Any

import torch
from torch import Tensor

Rotary = tuple[Tensor, Tensor]  # cosines and sines


def _shaped(rotary: Rotary, grid: list[int]) -> Rotary:
    cos, sin = rotary
    return cos.reshape(1, *grid, 1, -1), sin.reshape(1, *grid, 1, -1)


def _patches(latents: Tensor, patch: tuple[int, int, int]) -> list[int]:
    return [length // step for length, step in zip(latents.shape[2:], patch, strict=True)]


def hunyuan_video(rope: Any, inputs: tuple[Tensor], rotary: Rotary) -> Rotary:
    return _shaped(rotary, _patches(inputs[0], (rope.patch_size_t, rope.patch_size, rope.patch_size)))


def wan(rope: Any, inputs: tuple[Tensor], rotary: Rotary) -> Rotary:
    return _shaped(rotary, _patches(inputs[0], rope.patch_size))


def flux(_rope: Any, inputs: tuple[Tensor], rotary: Rotary) -> Rotary:
    """The text's rows are dropped: at position 0 they rotate nothing."""
    height, width = _flux_grid(inputs[0])
    cos, sin = rotary
    return _shaped((cos[-height * width :], sin[-height * width :]), [height, width])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _flux_grid(ids: Tensor) -> tuple[int, int]:
    """Flux's latents come flattened, so only the ids know the grid: zeros, then (0, row, column)."""
    ids = ids.cpu()
    moved = ids.any(-1).nonzero()
    image = ids[max(int(moved[0]) - 1, 0) if len(moved) else -1 :]
    # Counted rather than read, since 16-bit ids are rounded beyond 256.
    width = max(int((image[:, 1] == 0).sum()), 1)
    height = len(image) // width
    expected = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
    if not torch.equal(image, expected.to(ids.dtype)):
        raise NotImplementedError(
            "neighborhood attention needs txt_ids of zeros, and img_ids of (0, row, column) for one image in "
            "row-major order; reference images, as in Flux Kontext, are not supported"
        )
    return height, width
