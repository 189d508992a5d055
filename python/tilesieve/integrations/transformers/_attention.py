"""Our entry in `AttentionInterface`: every argument is honoured, known to be harmless, or refused by name."""

from typing import Any

import torch

import tilesieve
from tilesieve import masks
from tilesieve.integrations.transformers._dense import mask_from_tensor
from tilesieve.integrations.transformers._step_mask import Packing, StepMask

# Models hand their own keyword arguments down to every layer. These have no bearing on attention's result.
_HARMLESS = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: StepMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, size]; returns [batch, tokens, heads, size] and no attention weights."""
    _refuse_unsupported(dropout, others)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]

    # Position ids of another shape are coordinates in an image or a video, and say nothing about packing.
    if position_ids is not None and position_ids.shape not in ((1, queries), (batch, queries)):
        position_ids = None
    packing = Packing(_offsets(cu_seq_lens_q, cu_seq_lens_k), seq_idx, position_ids)

    mask, causal = None, False
    if attention_mask is not None:
        mask = _given_mask(attention_mask, packing, sliding_window, query, keys)
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if any(given is not None for given in (sliding_window, packing.offsets, seq_idx, position_ids)):
            plain = StepMask.plain(batch, queries, keys, causal, sliding_window, query.device)
            mask, causal = plain.prepared(packing, query.device), False

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return tilesieve.attention(q, k, v, mask, causal=causal, scale=scaling, sink=s_aux, softcap=softcap), None


def _refuse_unsupported(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(
            f'attn_implementation="tilesieve" has no attention dropout, got dropout={dropout}; '
            "set it to 0 in the model's config (attention_dropout, or attn_pdrop in GPT-2)"
        )
    for name, value in others.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise NotImplementedError(
                f'attn_implementation="tilesieve" does not support the argument {name}; '
                'leave it out, or use attn_implementation="eager"'
            )


def _offsets(
    of_queries: torch.Tensor | None, of_keys: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if of_queries is None and of_keys is None:
        return None
    if of_queries is None or of_keys is None or of_queries.ndim != 1 or of_queries.shape != of_keys.shape:
        shapes = [None if offsets is None else list(offsets.shape) for offsets in (of_queries, of_keys)]
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k must both be [documents + 1], got {shapes[0]} and {shapes[1]}"
        )
    return of_queries, of_keys


def _given_mask(
    attention_mask: object, packing: Packing, sliding_window: int | None, query: torch.Tensor, keys: int
) -> masks.Mask:
    """As in eager attention, a mask that is given already holds the layer's causality and window."""
    if isinstance(attention_mask, StepMask):
        if sliding_window is not None and sliding_window < keys and not attention_mask.windowed:
            raise NotImplementedError(
                f"the layer asks for sliding_window={sliding_window}, but the model made its mask without one"
            )
        return attention_mask.prepared(packing, query.device)
    if not isinstance(attention_mask, torch.Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(attention_mask).__name__}")
    if packing.offsets is not None or packing.seq_idx is not None:
        raise ValueError(
            "a 4-D attention_mask is the whole pattern, so it excludes cu_seq_lens_q and seq_idx"
        )
    mask: masks.Mask = mask_from_tensor(attention_mask, query.shape[2], keys)
    return mask
