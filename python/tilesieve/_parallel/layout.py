"""Which tokens of a sequence each rank holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

BLOCK = 128  # tokens are counted, fetched and joined in blocks of a mask's tile

Span = tuple[int, int]  # begin and end


def token_count(spans: Iterable[Span]) -> int:
    return sum(end - begin for begin, end in spans)


@dataclass(frozen=True)
class Layout:
    """Each rank's spans, in rising order. All but its last are whole blocks."""

    spans: tuple[tuple[Span, ...], ...]

    @classmethod
    def in_order(cls, lengths: Sequence[int]) -> "Layout":
        return cls(tuple((span,) for span in pairwise(accumulate(lengths, initial=0))))

    @classmethod
    def of_chunks(cls, tokens: int, chunk_tokens: int, owners: Sequence[int], ranks: int) -> "Layout":
        spans: list[list[Span]] = [[] for _ in range(ranks)]
        for begin, owner in zip(range(0, tokens, chunk_tokens), owners, strict=True):
            own = spans[owner]
            first = own.pop()[0] if own and own[-1][1] == begin else begin
            own.append((first, min(begin + chunk_tokens, tokens)))
        return cls(tuple(map(tuple, spans)))

    def lengths(self) -> list[int]:
        return [token_count(spans) for spans in self.spans]

    def blocks(self, rank: int) -> list[Span]:
        spans = self.spans[rank]
        return [
            (first, min(first + BLOCK, end)) for begin, end in spans for first in range(begin, end, BLOCK)
        ]
