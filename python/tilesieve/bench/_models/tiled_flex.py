"""FlexAttention at its best on a video: tokens in an order in which each of its blocks is a box.

In row-major order a block is a strip, and a window would touch several times as many.
"""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from tilesieve.bench._neighborhood.cases import Case

_BOX = (2, 8, 8)  # FlexAttention's block of 128; these divide the grid


def _boxes(case: Case) -> list[int]:
    return [length // side for length, side in zip(case.grid, _BOX, strict=True)]


def box_order(case: Case) -> Tensor:
    """Return each token's row-major number."""
    axes = [size for pair in zip(_boxes(case), _BOX, strict=True) for size in pair]
    return torch.arange(case.tokens, device=case.device).view(axes).permute(0, 2, 4, 1, 3, 5).flatten()


def _sees(query: Tensor, key: Tensor, length: int, window: int, stride: int) -> Tensor:
    start = (query // stride * stride + (stride // 2 - window // 2)).clamp(0, length - window)
    return (start <= key) & (key < start + window)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    blocks = blocks.int()[None, None]
    return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(case: Case) -> BlockMask:
    """Classify the blocks an axis at a time, since a video has too many pairs to try."""
    boxes, axes = _boxes(case), list(zip(case.grid, case.window, case.strides, strict=True))
    # For each axis: the tokens between neighbouring boxes, and between neighbours within a box.
    steps = [(math.prod([*boxes[axis + 1 :], *_BOX]), math.prod(_BOX[axis + 1 :])) for axis in range(3)]

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        along = []
        for axis, count, side, (outer, inner) in zip(axes, boxes, _BOX, steps, strict=True):
            at_query, at_key = (x // outer % count * side + x // inner % side for x in (query, key))
            along.append(_sees(at_query, at_key, *axis))
        return along[0] & along[1] & along[2]

    shares = []
    for axis, count, side in zip(axes, boxes, _BOX, strict=True):
        index = torch.arange(count * side, device=case.device)
        shares.append(
            _sees(index[:, None], index, *axis).view(count, side, count, side).double().mean((1, 3))
        )
    share = reduce(torch.kron, shares)
    mask: BlockMask = BlockMask.from_kv_blocks(
        *_listed((share > 0) & (share < 1)), *_listed(share == 1), mask_mod=visible
    )
    return mask
