"""Attention masks for Paddle. The builders are those of `tilesieve.masks`.

`device` is a name or a place. It defaults to that of a tensor argument, else to Paddle's current one.
"""

from tilesieve._common.builders import Builders
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._masks import Mask, build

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

_BUILDERS = Builders(PADDLE, Mask, build, __name__)

blocks = entry_point(_BUILDERS.blocks)
documents = entry_point(_BUILDERS.documents)
intervals = entry_point(_BUILDERS.intervals)
key_padding = entry_point(_BUILDERS.key_padding)
prefix_lm = entry_point(_BUILDERS.prefix_lm)
shared_prompt = entry_point(_BUILDERS.shared_prompt)
sliding_window = entry_point(_BUILDERS.sliding_window)
