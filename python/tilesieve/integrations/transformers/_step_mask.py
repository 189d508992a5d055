"""The mask that a model makes once a step for each kind of layer, and hands to all layers of that kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from tilesieve import masks
from tilesieve.integrations.transformers._dense import mask_from_visible
from tilesieve.integrations.transformers._mask_functions import MaskFunction, spans_of
from tilesieve.integrations.transformers._spans import (
    Spans,
    document_spans,
    documents_from_indices,
    documents_from_positions,
    offset_spans,
)

_NOT_A_TENSOR = (
    'this model works on its attention mask as a tensor, so it cannot use attn_implementation="tilesieve"'
)


@dataclass(frozen=True)
class Packing:
    """The arguments by which a layer is told where documents start. The first one present counts."""

    offsets: tuple[torch.Tensor, torch.Tensor] | None  # cu_seq_lens_q and cu_seq_lens_k
    seq_idx: torch.Tensor | None
    position_ids: torch.Tensor | None


class StepMask:
    """Models tell only their layers about packing, so the first one finishes the mask for the rest.

    This is no dataclass because FSDP copies those for each layer, which would lose the finished mask.
    """

    ndim = 4  # with a static cache, `generate` makes the mask itself and gives it to the model, which asks

    def __init__(
        self,
        batch: int,
        queries: int,
        key_rows: torch.Tensor,
        spans: Spans,
        windowed: bool,
        keep: torch.Tensor | None = None,
        visible: torch.Tensor | None = None,
    ) -> None:
        self.batch = batch
        self.queries = queries
        self.key_rows = key_rows  # [1, keys]: the query row at each key's position; negative for a cached key
        self.spans = spans
        self.windowed = windowed
        self.keep = keep  # [batch, keys], False for padding
        self.visible = visible  # a custom mask function's dense result, which narrows the spans
        self._prepared: dict[torch.device, masks.Mask] = {}

    @classmethod
    def plain(
        cls, batch: int, queries: int, keys: int, causal: bool, window: int | None, device: torch.device
    ) -> StepMask:
        """For a layer that is given no mask. The last query is level with the last key."""
        key_rows = torch.arange(queries - keys, queries, device=device)[None]
        reach = queries + keys if window is None else window
        spans = Spans(key_rows if causal else key_rows - reach + 1, key_rows + reach)
        return cls(batch, queries, key_rows, spans, windowed=window is not None)

    def prepared(self, packing: Packing, device: torch.device) -> masks.Mask:
        if device in self._prepared:
            return self._prepared[device]
        spans = self.spans
        if (documents := self._document_spans(packing)) is not None:
            spans = spans & documents
        if self.visible is None:
            mask = spans.to(device).to_mask(self.queries)
        else:
            visible = self.visible & spans.to_dense(self.queries)
            mask = mask_from_visible(visible.to(device), "the model's mask function")
        # A compiled, checkpointed layer may have no side effect. The compiler merges the repeats instead.
        if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            self._prepared[device] = mask
        return mask

    def _document_spans(self, packing: Packing) -> Spans | None:
        device, keys = self.key_rows.device, self.key_rows.shape[1]
        if packing.offsets is not None:
            if keys != self.queries:
                raise NotImplementedError(
                    'attn_implementation="tilesieve" takes cu_seq_lens_q and cu_seq_lens_k only with as many '
                    f"queries as keys, got {self.queries} and {keys}"
                )
            query_offsets, key_offsets = packing.offsets
            return offset_spans(query_offsets.to(device), key_offsets.to(device), self.batch, keys)
        if self.queries == 1:
            return None
        if packing.seq_idx is not None:
            return document_spans(documents_from_indices(packing.seq_idx.to(device)), self.key_rows)
        if packing.position_ids is not None:
            documents = documents_from_positions(packing.position_ids.to(device), self._kept_queries())
            return document_spans(documents, self.key_rows)
        return None

    def _kept_queries(self) -> torch.Tensor | None:
        if self.keep is None:
            return None
        own_keys = torch.arange(self.queries, device=self.keep.device) - self.key_rows[0, 0]
        return self.keep[:, own_keys.clamp(0, self.keep.shape[1] - 1)]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} (it asks for .{name})")

    def _refuse(self, other: object) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    __getitem__ = __add__ = __radd__ = _refuse


def create_step_mask(*, attention_mask: torch.Tensor | StepMask | None = None, **arguments: Any) -> StepMask:
    """Our entry in `AttentionMaskInterface`."""
    if isinstance(attention_mask, StepMask):
        return attention_mask
    mask: StepMask = _from_mask_function(attention_mask=attention_mask, **arguments)
    return mask


# The compiler cannot look into closures.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _from_mask_function(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor,
    kv_offset: int,
    mask_function: MaskFunction,
    attention_mask: torch.Tensor | None,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **hints_for_other_implementations: Any,
) -> StepMask:
    # A static cache's q_offset is a tensor that the first layer advances in place, so it must not be kept.
    key_rows = torch.arange(kv_offset, kv_offset + kv_length, device=device)[None] - q_offset
    spans = spans_of(mask_function, key_rows, q_length, q_offset)
    visible = None
    if spans is None:
        spans = Spans(torch.zeros_like(key_rows), torch.full_like(key_rows, q_length))
        visible = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )

    keep = None
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise ValueError(f"attention_mask must have 2 or 4 axes, got shape {list(attention_mask.shape)}")
        # A static cache has more slots than the mask has entries. Negative padding crops.
        keep = torch.nn.functional.pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))
        keep = keep[:, kv_offset:]
        spans = Spans(spans.first, torch.where(keep, spans.end, 0))
    return StepMask(batch_size, q_length, key_rows, spans, local_size is not None, keep, visible)
