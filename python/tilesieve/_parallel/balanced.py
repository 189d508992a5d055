"""Deals a mask's tokens out so that all ranks have equal work, and moves tensors to and from that order."""

import hashlib
import math
from collections.abc import Sequence
from itertools import accumulate

from tilesieve._parallel.framework import Array, Framework
from tilesieve._parallel.layout import BLOCK, Layout, Span, token_count
from tilesieve._parallel.peers import Peers, Terms, agree
from tilesieve._parallel.tiles import MaskParts, count_tiles


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def balanced_layout(framework: Framework, mask: Array, ranks: int) -> tuple[Layout, int]:
    """Also returns the tokens in a chunk."""
    if mask.query_length != mask.key_length:
        raise ValueError(
            f"mask has {mask.query_length} queries and {mask.key_length} keys, but to be balanced it needs "
            "equally many"
        )
    reach = framework.empty([math.ceil(mask.query_length / BLOCK), 4], "int64")
    ((tiles, _),) = count_tiles(framework, [MaskParts.of(mask)], reach)
    edges = reach.reshape([4 * len(tiles)]).tolist()
    chunk_tokens, owners = framework.library().parallel_balance(tiles, edges, mask.batch * mask.heads, ranks)
    return Layout.of_chunks(mask.query_length, chunk_tokens, list(owners), ranks), chunk_tokens


class Move:
    """An all-to-all between two layouts of the same tokens."""

    def __init__(self, source: Layout, target: Layout, rank: int) -> None:
        self._source, self._target, self._rank = source, target, rank

    def reversed(self) -> "Move":
        return Move(self._target, self._source, self._rank)

    def __call__(self, framework: Framework, peers: Peers, x: Array, axis: int) -> Array:
        leaving = [_shared(self._source.spans[self._rank], spans) for spans in self._target.spans]
        arriving = [_shared(self._target.spans[self._rank], spans) for spans in self._source.spans]
        x = framework.swapped(x, axis)
        sent = framework.concat([x[:0], *(x[begin:end] for spans in leaving for begin, end in spans)], 0)
        counts = [token_count(spans) for spans in arriving]
        received = framework.empty([sum(counts), *x.shape[1:]], x.dtype)
        peers.start_exchange(
            received, sent.contiguous(), counts, [token_count(spans) for spans in leaving]
        ).wait()

        places = [span for spans in arriving for span in spans]
        starts = accumulate((end - begin for begin, end in places), initial=0)
        pieces = [
            received[start : start + end - begin]
            for (begin, end), start in sorted(zip(places, starts, strict=False))
        ]
        return framework.concat([framework.swapped(piece, axis) for piece in (received[:0], *pieces)], axis)


def _shared(own: Sequence[Span], other: Sequence[Span]) -> list[Span]:
    """Where, among the tokens of `own`, those of `other` lie."""
    spans, offset = [], 0
    for begin, end in own:
        common = ((max(begin, first), min(end, last)) for first, last in other)
        spans += [(first - begin + offset, last - begin + offset) for first, last in common if first < last]
        offset += end - begin
    return spans


class Balanced:
    """The part of a BalancedMask that knows no framework."""

    def __init__(self, framework: Framework, mask: Array, ranks: int) -> None:
        self.mask = mask
        self.layout, self.chunk_tokens = balanced_layout(framework, mask, ranks)
        self.digest = digest(self.layout)

    def scattering(self, peers: Peers, x: Array, axis: int) -> Move:
        lengths = self._agree(peers, "scatter", x, axis)
        if sum(lengths) != self.mask.query_length:
            raise ValueError(
                f"the ranks hold {lengths} tokens, but the mask has {self.mask.query_length} in all"
            )
        return Move(Layout.in_order(lengths), self.layout, peers.rank)

    def gathering(self, peers: Peers, x: Array, axis: int, lengths: Sequence[int] | None) -> Move:
        tokens = self.mask.query_length
        if lengths is None:
            lengths = [tokens // peers.size + (rank < tokens % peers.size) for rank in range(peers.size)]
        self.check_lengths(self._agree(peers, "gather", x, axis, lengths=digest(list(lengths))))
        if len(lengths) != peers.size or sum(lengths) != tokens or min(lengths) < 0:
            raise ValueError(
                f"lengths is {list(lengths)}, but must share {tokens} tokens among {peers.size} ranks"
            )
        return Move(self.layout, Layout.in_order(lengths), peers.rank)

    def check_lengths(self, lengths: list[int]) -> None:
        if lengths != self.layout.lengths():
            raise ValueError(
                f"the ranks hold {lengths} tokens, but the balanced mask gives them {self.layout.lengths()}; "
                "use its `take` or `scatter`"
            )

    def _agree(self, peers: Peers, call: str, x: Array, axis: int, **others: object) -> list[int]:
        def check() -> Terms:
            shape: list[object] = list(x.shape)
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"dim is {axis}, but x has shape {shape}")
            tokens, shape[axis] = shape[axis], "tokens"
            return Terms(
                {"the balanced mask": self.digest, "x's shape": shape, "x's dtype": str(x.dtype), **others},
                tokens,
            )

        return agree(peers, call, check)
