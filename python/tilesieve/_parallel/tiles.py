"""Counts a mask's tiles, and takes parts of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilesieve._parallel.framework import Array, Framework
from tilesieve._parallel.layout import BLOCK, Span, token_count


class MaskParts(NamedTuple):
    """A framework's Mask, as the library takes it."""

    storage: Array
    blocks: Array | None
    query_length: int
    key_length: int

    @classmethod
    def of(cls, mask: Array) -> "MaskParts":
        return cls(mask._storage, mask._blocks, mask.query_length, mask.key_length)


def build(framework: Framework, builder: str, *description: object) -> Array:
    """Return the storage from one of the library's builders that need no workspace."""
    native = framework.library()
    *shape, _ = getattr(native, f"{builder}_check")(*description)
    storage = framework.empty(shape, "int32")
    getattr(native, builder)(storage, None, *description)
    return storage


def count_tiles(
    framework: Framework, masks: Sequence[MaskParts], reach: Array | None = None
) -> list[tuple[list[int], list[int]]]:
    """For each mask, the tiles that each block of queries meets, and each block of keys. This waits.

    `reach` is for a lone mask, and gets the runs of keys that each block of queries meets.
    """
    rows = [math.ceil(mask.query_length / BLOCK) for mask in masks]
    counts = [
        framework.empty([count + math.ceil(mask.key_length / BLOCK)], "int64")
        for mask, count in zip(masks, rows, strict=True)
    ]
    for mask, each in zip(masks, counts, strict=True):
        framework.library().mask_count_tiles(*mask, each, reach)
    lists = (each.tolist() for each in counts)
    return [(each[:count], each[count:]) for each, count in zip(lists, rows, strict=True)]


def select(
    framework: Framework, mask: MaskParts, queries: Sequence[Span], keys: Sequence[Span], *, padded: bool
) -> MaskParts:
    """The mask between some blocks. Unless `padded`, only the last of the keys' may be short."""
    lengths = token_count(queries), len(keys) * BLOCK if padded else token_count(keys)
    starts = framework.integers([begin for begin, _ in queries])
    spans = framework.integers([edge for span in keys for edge in span]).reshape([len(keys), 2])
    source = mask.storage, mask.query_length, mask.key_length
    storage = build(framework, "mask_selection", *source, starts, spans, *lengths)
    flags = mask.blocks
    if flags is not None:
        flags = framework.take(framework.take(flags, 2, starts // BLOCK), 3, spans[:, 0] // BLOCK)
    return MaskParts(storage, flags, *lengths)
