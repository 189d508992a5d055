"""FlexAttention at its best: compiled for static shapes, with its block mask built beforehand."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tilesieve.bench._attention.patterns import Pattern, Predicate
from tilesieve.bench._compiler import compile_static

_STRIP_ROWS = 1024  # a multiple of FlexAttention's block
_BLOCK_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def _strip(visible: Predicate, first: int, tokens: int, device: torch.device) -> BlockMask:
    rows = min(_STRIP_ROWS, tokens - first)
    return create_block_mask(lambda _b, _h, q, k: visible(q + first, k), 1, 1, rows, tokens, device)


def block_mask(pattern: Pattern, device: torch.device) -> BlockMask:
    """Do as `create_block_mask` does, but in strips: at 32K tokens it takes 9 GB at once."""
    tokens, visible = pattern.tokens, pattern.visible
    strips = [_strip(visible, first, tokens, device) for first in range(0, tokens, _STRIP_ROWS)]
    counts, indices, full_counts, full_indices = (
        torch.cat([getattr(strip, name) for strip in strips], dim=2) for name in _BLOCK_LISTS
    )
    whole: BlockMask = BlockMask.from_kv_blocks(
        counts,
        indices,
        full_counts,
        full_indices,
        mask_mod=lambda _b, _h, q, k: visible(q, k),
        seq_lengths=(tokens, tokens),
    )
    return whole


@cache
def _compiled() -> Callable[..., Any]:
    return compile_static(flex_attention)


def compiled_flex_attention(pattern: Pattern, device: torch.device) -> Callable[..., Tensor]:
    """Return a function of q, k and v, heads first, that compiles on its first call."""
    return partial(_compiled(), block_mask=block_mask(pattern, device))
