"""The benchmark's masks, each stated twice: as a predicate and as column intervals.

The peers and the float64 check read the predicate; Tilesieve reads the intervals.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

Predicate = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Pattern:
    """Which queries see which keys, the same for every batch entry and head."""

    tokens: int
    visible: Predicate  # over query and key indices, which broadcast
    causal: bool
    bounds: Tensor | None = None  # int32 [1, 1, tokens, 1|2|4]; None where `causal` says it all
    offsets: list[int] | None = None  # of the documents, where the mask is nothing but documents

    def visible_pairs(self) -> int:
        """Count from the intervals, in memory linear in tokens."""
        n = self.tokens
        if self.bounds is None:
            return n * (n + 1) // 2 if self.causal else n * n

        columns = self.bounds[0, 0].long().unbind(-1)
        key = torch.arange(n, device=self.bounds.device)
        top, bottom = torch.zeros_like(key), torch.full_like(key, n)
        if self.causal:
            below, above = (columns[0], bottom), (top, key)
        elif len(columns) == 2:
            below, above = (columns[0], bottom), (top, columns[1])
        else:
            below, above = (columns[0], columns[1]), (columns[2], columns[3])
        both = (torch.maximum(below[0], above[0]), torch.minimum(below[1], above[1]))
        return n * n - _rows_in(*below) - _rows_in(*above) + _rows_in(*both)


def _rows_in(start: Tensor, end: Tensor) -> int:
    return int((end - start).clamp(min=0).sum())


def _bounds(*columns: Tensor) -> Tensor:
    return torch.stack(columns, -1).clamp(0, len(columns[0])).int()[None, None]


def _offsets(lengths: list[int], tokens: int) -> list[int]:
    """Cut the documents off at `tokens`; one more takes whatever they leave."""
    return [0, *(end for end in accumulate(lengths) if end < tokens), tokens]


def _long_documents(tokens: int) -> list[int]:
    return _offsets([int(tokens * share) for share in (0.31, 0.07, 0.19, 0.02, 0.26)], tokens)


def _extents(offsets: list[int], key: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the start and the end of its document."""
    edges = key.new_tensor(offsets)
    following = torch.bucketize(key, edges, right=True)
    return edges[following - 1], edges[following]


def _causal_until(end: Tensor) -> Pattern:
    """Each key is seen from its own row up to, but not including, row `end[key]`."""
    return Pattern(len(end), lambda q, k: (q >= k) & (q < end[k]), True, _bounds(end))


def _causal_documents(offsets: list[int], key: Tensor) -> Pattern:
    _, end = _extents(offsets, key)
    return replace(_causal_until(end), offsets=offsets)


def _full(key: Tensor) -> Pattern:
    return Pattern(len(key), lambda q, k: (q >= 0) & (k >= 0), False)


def _causal(key: Tensor) -> Pattern:
    return Pattern(len(key), lambda q, k: q >= k, True)


def _sliding_window(key: Tensor) -> Pattern:
    reach = len(key) // 16
    bounds = _bounds(key + reach + 1)
    return Pattern(len(key), lambda q, k: (q >= k) & (q - k <= reach), True, bounds)


def _causal_document(key: Tensor) -> Pattern:
    return _causal_documents(_long_documents(len(key)), key)


def _short_documents(key: Tensor) -> Pattern:
    draw = random.Random(0).randint
    lengths = [draw(32, 640) for _ in range(len(key) // 32)]
    return _causal_documents(_offsets(lengths, len(key)), key)


def _document(key: Tensor) -> Pattern:
    offsets = _long_documents(len(key))
    start, end = _extents(offsets, key)
    return Pattern(len(key), lambda q, k: end[q] == end[k], False, _bounds(end, start), offsets)


def _shared_question(key: Tensor) -> Pattern:
    start, end = _extents(_long_documents(len(key)), key)
    quarter = (end - start + 3) // 4
    part = (key - start) // quarter
    answer_end = torch.minimum(end, start + (part + 1) * quarter)
    return _causal_until(torch.where(part == 0, end, answer_end))


def _prefix_lm_document(key: Tensor) -> Pattern:
    start, end = _extents(_long_documents(len(key)), key)
    first = torch.where(key < start + (end - start) // 3, start, key)
    bounds = _bounds(end, first)
    return Pattern(len(key), lambda q, k: (q >= first[k]) & (q < end[k]), False, bounds)


def _global_sliding_window(key: Tensor) -> Pattern:
    tokens = len(key)
    reach, leading = tokens // 16, tokens // 128

    def visible(q: Tensor, k: Tensor) -> Tensor:
        return (q < leading) | (k < leading) | ((q - k).abs() <= reach)

    below = torch.where(key < leading, tokens, key + reach + 1), torch.full_like(key, tokens)
    above = torch.full_like(key, leading), (key - reach).clamp(min=leading)
    return Pattern(tokens, visible, False, _bounds(*below, *above))


def _random_eviction(key: Tensor) -> Pattern:
    draw = random.Random(0).randint
    return _causal_until(key.new_tensor([draw(k + 1, len(key)) for k in range(len(key))]))


_BUILDERS: dict[str, Callable[[Tensor], Pattern]] = {
    "full": _full,
    "causal": _causal,
    "sliding_window": _sliding_window,
    "causal_document": _causal_document,
    "short_documents": _short_documents,
    "document": _document,
    "shared_question": _shared_question,
    "prefix_lm_document": _prefix_lm_document,
    "global_sliding_window": _global_sliding_window,
    "random_eviction": _random_eviction,
}

PATTERN_NAMES = tuple(_BUILDERS)


def make_pattern(name: str, tokens: int, device: torch.device | str) -> Pattern:
    """Build a named mask; its random draws are the same on every call."""
    return _BUILDERS[name](torch.arange(tokens, dtype=torch.int32, device=device))
