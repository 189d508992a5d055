"""The all-to-all between a rank's slab of every head, and the whole grid of a rank's heads.

Tensors are [batch, *grid, heads, channels], and several travel in one transfer. A message has a record for
each token and batch entry, with the batch innermost, and in it a field for each tensor. The messages of
consecutive slabs therefore join into the whole grid, which the kernels read where it arrives.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilesieve._parallel.peers import Peers
from tilesieve.torch._operands import wide_dtype

_FIELD_ALIGNMENT = 32  # a sector of GPU memory, and more than the Hopper kernels demand

# For each rank, the heads of one tensor that it works on. They may overlap, and the last rank has the last.
Shares = Sequence[range]


class Slabs(NamedTuple):
    peers: Peers
    thicknesses: Sequence[int]  # of each rank's slab of the first grid axis

    def to_heads(self, slabs: Sequence[Tensor], shares: Sequence[Shares]) -> tuple[Tensor, ...]:
        """This rank's heads of each tensor, over the whole grid. Differentiable."""
        return _exchange(_to_heads, _to_slabs, self, shares, *slabs)

    def to_slabs(self, wholes: Sequence[Tensor], shares: Sequence[Shares]) -> tuple[Tensor, ...]:
        """The way back, on which a head that several ranks hold is summed. Differentiable."""
        return _exchange(_to_slabs, _to_heads, self, shares, *wholes)


class _Exchange(torch.autograd.Function):
    """Each direction is the other's transpose."""

    @staticmethod
    def forward(
        ctx: Any, there: Any, back: Any, slabs: Slabs, shares: Sequence[Shares], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back, ctx.slabs, ctx.shares = back, slabs, shares
        results = tuple(there(slabs, tensors, shares))
        learn = ctx.needs_input_grad[4:]
        ctx.mark_non_differentiable(*(x for x, learns in zip(results, learn, strict=True) if not learns))
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        learn = ctx.needs_input_grad[4:]
        wanted = [list(itertools.compress(each, learn)) for each in (gradients, ctx.shares)]
        results = iter(ctx.back(ctx.slabs, *wanted))
        return None, None, None, None, *(next(results) if learns else None for learns in learn)


_exchange: Callable[..., tuple[Tensor, ...]] = _Exchange.apply


class _Messages:
    """One buffer, in which message i holds `thicknesses[i]` layers of the heads of rank `owners[i]`."""

    def __init__(
        self,
        like: Sequence[Tensor],
        shares: Sequence[Shares],
        thicknesses: Sequence[int],
        owners: Sequence[int],
    ) -> None:
        self._like, self._shares, self._thicknesses, self._owners = like, shares, thicknesses, owners
        batch, _, *other_axes = like[0].shape[:-2]
        self._layer = *other_axes, batch
        self.sizes = [
            thickness * math.prod(self._layer) * self._field_starts(owner)[-1]
            for thickness, owner in zip(thicknesses, owners, strict=True)
        ]
        self.bytes = like[0].new_empty(sum(self.sizes), dtype=torch.uint8)

    def each(self) -> list[list[Tensor]]:
        """The tensors in each message, as views."""
        return list(map(self._fields, self.bytes.split(self.sizes), self._thicknesses, self._owners))

    def joined(self) -> list[Tensor]:
        """The tensors over all the messages, which have one owner."""
        return self._fields(self.bytes, sum(self._thicknesses), self._owners[0])

    def _field_starts(self, owner: int) -> list[int]:
        """In bytes, and then the record's end."""
        pairs = zip(self._like, self._shares, strict=True)
        sizes = (len(share[owner]) * x.shape[-1] * x.itemsize for x, share in pairs)
        return [0, *itertools.accumulate(size + -size % _FIELD_ALIGNMENT for size in sizes)]

    def _fields(self, message: Tensor, thickness: int, owner: int) -> list[Tensor]:
        *starts, end = self._field_starts(owner)
        fields = []
        for x, share, start in zip(self._like, self._shares, starts, strict=True):
            records = message.view(x.dtype).view(thickness, *self._layer, end // x.itemsize)
            shape = len(share[owner]), x.shape[-1]
            field = records.narrow(-1, start // x.itemsize, math.prod(shape))
            fields.append(field.unflatten(-1, shape).movedim(-3, 0))
        return fields


def _messages(slabs: Slabs, like: Sequence[Tensor], shares: Sequence[Shares]) -> tuple[_Messages, _Messages]:
    """This rank's slab of each rank's heads, and each rank's slab of this rank's heads."""
    rank, size = slabs.peers.rank, slabs.peers.size
    return (
        _Messages(like, shares, [slabs.thicknesses[rank]] * size, range(size)),
        _Messages(like, shares, slabs.thicknesses, [rank] * size),
    )


def _send(peers: Peers, sent: _Messages, received: _Messages) -> None:
    peers.start_exchange(received.bytes, sent.bytes, received.sizes, sent.sizes).wait()


def _heads(x: Tensor, heads: range) -> Tensor:
    return x.narrow(-2, heads.start, len(heads))


def _to_heads(slabs: Slabs, tensors: Sequence[Tensor], shares: Sequence[Shares]) -> list[Tensor]:
    sent, received = _messages(slabs, tensors, shares)
    for rank, fields in enumerate(sent.each()):
        for field, x, share in zip(fields, tensors, shares, strict=True):
            field.copy_(_heads(x, share[rank]))
    _send(slabs.peers, sent, received)
    return received.joined()


def _to_slabs(slabs: Slabs, tensors: Sequence[Tensor], shares: Sequence[Shares]) -> list[Tensor]:
    received, sent = _messages(slabs, tensors, shares)
    for field, x in zip(sent.joined(), tensors, strict=True):
        field.copy_(x)
    _send(slabs.peers, sent, received)
    return list(map(_assembled, zip(*received.each(), strict=True), shares))


def _assembled(parts: Sequence[Tensor], shares: Shares) -> Tensor:
    first = parts[0]
    shape = *first.shape[:-2], shares[-1].stop, first.shape[-1]
    if sum(map(len, shares)) == shares[-1].stop:
        return torch.cat(tuple(parts), -2, out=first.new_empty(shape))
    total = first.new_zeros(shape, dtype=wide_dtype(first))
    for part, heads in zip(parts, shares, strict=True):
        _heads(total, heads).add_(part)
    return total.to(first.dtype)
