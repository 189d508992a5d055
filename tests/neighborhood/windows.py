"""The definition of a neighborhood, as dense matrices. Nothing here uses Tilesieve."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch


def keys_along(query, length, window, stride, dilation, causal):
    """The positions of a window's slots on one axis. A causal query sees only those up to itself."""
    group = range(query % dilation, length, dilation)
    first = group.index(query) // stride * stride
    if causal:
        leader = min(first + stride, len(group)) - 1
        start = max(leader - window + 1, 0)
    else:
        leader = min(first + stride // 2, len(group) - 1)
        start = min(max(leader - window // 2, 0), len(group) - window)
    return list(group[start : start + window])


@dataclass(frozen=True)
class Grid:
    """Each field but the shape is one value, or a tuple with one for each axis."""

    shape: tuple
    window: object
    stride: object = 1
    dilation: object = 1
    causal: object = False

    def __str__(self):
        return "-".join(
            "x".join(str(int(value)) for value in field) for field in zip(*self.axes, strict=True)
        )

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("window", "stride", "dilation", "causal")}

    @property
    def axes(self):
        fields = (x if isinstance(x, tuple) else itertools.repeat(x) for x in self.options.values())
        return list(zip(self.shape, *fields, strict=False))

    @property
    def tokens(self):
        return math.prod(self.shape)

    @property
    def bias_shape(self):
        return tuple(2 * window - 1 for _, window, *_ in self.axes)

    @functools.cached_property
    def slots(self):
        """Three [tokens, slots]: each slot's key, its entry in the bias, and whether the query sees it."""
        keys, entries, seen = torch.zeros(1, 1).long(), torch.zeros(1, 1).long(), torch.ones(1, 1).bool()

        def joined(slower, faster, combine):
            return combine(slower[:, None, :, None], faster[None, :, None, :]).flatten(2).flatten(0, 1)

        for axis in self.axes:
            length, window, _, dilation, causal = axis
            positions = torch.tensor([keys_along(query, *axis) for query in range(length)])
            offsets = (positions - torch.arange(length)[:, None]) // dilation
            keys = joined(keys * length, positions, torch.add)
            entries = joined(entries * (2 * window - 1), offsets + window - 1, torch.add)
            seen = joined(seen, (offsets <= 0) | (not causal), torch.logical_and)
        return keys, entries, seen

    def entries(self):
        """[queries, keys]: a visible pair's entry in the bias, and -1 for the others."""
        keys, entries, seen = self.slots
        return torch.full((self.tokens, self.tokens), -1).scatter_(1, keys, entries.masked_fill(~seen, -1))


def random_grid(rng, axes, longest, widest=math.inf):
    """Dilation groups are mostly uneven, and strides seldom divide anything."""

    def axis():
        length = rng.randint(2, longest)
        dilation = rng.choice([1, 1, rng.randint(1, min(length, 5))])
        window = rng.randint(1, min(length // dilation, widest))
        return length, window, rng.choice([1, rng.randint(1, window)]), dilation, rng.random() < 0.25

    return Grid(*zip(*(axis() for _ in range(axes)), strict=True))
