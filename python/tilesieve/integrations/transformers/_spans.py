"""Masks in which each key is seen by one run of query rows. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tilesieve import masks


@dataclass(frozen=True)
class Spans:
    """Key j is seen by the rows first[b, j] <= i < end[b, j]. Both broadcast to [batch, keys]."""

    first: torch.Tensor
    end: torch.Tensor

    def __and__(self, other: Spans) -> Spans:
        return Spans(torch.maximum(self.first, other.first), torch.minimum(self.end, other.end))

    def to(self, device: torch.device) -> Spans:
        return Spans(self.first.to(device), self.end.to(device))

    def to_mask(self, queries: int) -> masks.Mask:
        bounds = torch.broadcast_tensors(self.end, self.first)
        return masks.intervals(torch.stack(bounds, dim=-1)[:, None], query_length=queries)

    def to_dense(self, queries: int) -> torch.Tensor:
        rows = torch.arange(queries, device=self.first.device)[:, None]
        return (self.first[:, None, None] <= rows) & (rows < self.end[:, None, None])


def document_spans(documents: torch.Tensor, key_rows: torch.Tensor) -> Spans:
    """`documents` is a non-decreasing label for each query, [batch, queries].

    A key has the label of its own row. Keys cached by earlier steps continue into the first document.
    """
    own = documents[:, key_rows[0].clamp(0, documents.shape[1] - 1)]
    return Spans(torch.searchsorted(documents, own), torch.searchsorted(documents, own, right=True))


def documents_from_positions(position_ids: torch.Tensor, keep: torch.Tensor | None) -> torch.Tensor:
    """Labels that step wherever the position id fails to rise. Padding's ids are passed over."""
    if keep is None:
        restarts = position_ids[:, 1:] <= position_ids[:, :-1]
    else:
        position_ids = position_ids.expand_as(keep)
        rows = torch.arange(keep.shape[1], device=keep.device)
        previous = torch.where(keep, rows, -1).cummax(dim=1).values[:, :-1]
        falls = position_ids[:, 1:] <= position_ids.gather(1, previous.clamp(min=0))
        restarts = falls & keep[:, 1:] & (previous >= 0)
    return _labels(restarts)


def documents_from_indices(seq_idx: torch.Tensor) -> torch.Tensor:
    return _labels(seq_idx[:, 1:] != seq_idx[:, :-1])


def _labels(restarts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(restarts.cumsum(dim=1), (1, 0))


def offset_spans(query_offsets: torch.Tensor, key_offsets: torch.Tensor, batch: int, tokens: int) -> Spans:
    """Cumulative lengths count through the flattened batch. Tokens past the last form one more document."""
    flat = torch.arange(batch * tokens, device=key_offsets.device).view(batch, tokens)
    document = torch.searchsorted(key_offsets.long().contiguous(), flat, right=True)
    edges = torch.cat([flat.new_zeros(1), query_offsets, flat.new_full((1,), batch * tokens)])
    return Spans(edges[document] - flat[:, :1], edges[document + 1] - flat[:, :1])
