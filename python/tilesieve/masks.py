"""Attention masks. Build one on the device, once, and pass it to every layer.

A `window` of w lets a query see the keys less than w positions away; a pair (left, right) limits those behind
and those ahead separately, with None for no limit. Where `query_length` differs from the number of keys,
positions are counted from the end. `device` defaults to that of a tensor argument, else to the current CUDA
device if there is one, else to the CPU. `tokens` may be left out when a shape gives it or when the lengths
are on the host.
"""

from typing import Any

import torch

from tilesieve._common.builders import Builders
from tilesieve.torch._dialect import TORCH
from tilesieve.torch._masks import Mask

__all__ = [
    "Mask",
    "blocks",
    "documents",
    "intervals",
    "key_padding",
    "prefix_lm",
    "shared_prompt",
    "sliding_window",
]


def _build(name: str, description: tuple[Any, ...], device: torch.device) -> Any:
    return getattr(torch.ops.tilesieve, name).default(*description, device)


_BUILDERS = Builders(TORCH, Mask, _build, __name__)

blocks = _BUILDERS.blocks
documents = _BUILDERS.documents
intervals = _BUILDERS.intervals
key_padding = _BUILDERS.key_padding
prefix_lm = _BUILDERS.prefix_lm
shared_prompt = _BUILDERS.shared_prompt
sliding_window = _BUILDERS.sliding_window
