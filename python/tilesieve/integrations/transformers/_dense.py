"""Turns dense masks into intervals. That takes quadratic work, and a wait for the device."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tilesieve import masks

# Models hide a pair by adding anything from -10000 down to -inf.
_HIDING_BIAS = -1e4

# A caller's 4-D mask goes to every layer as it is, so the first layer leaves its work here for the others.
_prepared = WeakIdKeyDictionary()


def mask_from_visible(visible: torch.Tensor, name: str) -> masks.Mask:
    """`visible` is bool [batch, heads, queries, keys]; `name` says where it came from."""
    queries = visible.shape[2]
    rows = torch.arange(queries, device=visible.device)[:, None]
    hidden = ~visible

    # Walk down every column at once, from each edge of a hidden run to the next.
    edges = [rows.new_zeros(1, 1, 1)]
    for sought in (hidden, visible, hidden, visible, hidden):
        found, row = (sought & (rows >= edges[-1][:, :, None])).max(dim=2)
        edges.append(torch.where(found, row, queries))

    third_run = edges[5] < queries
    if third_run.any():
        batch, head, key = third_run.nonzero()[0].tolist()
        raise NotImplementedError(
            f"{name} hides key {key} (batch entry {batch}, head {head}) from more than two runs of queries; "
            'attn_implementation="tilesieve" allows two at most'
        )
    return masks.intervals(torch.stack([*edges[3:5], *edges[1:3]], dim=-1), query_length=queries)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mask_from_tensor(attention_mask: torch.Tensor, queries: int, keys: int) -> masks.Mask:
    """Takes a 4-D mask in either of transformers' forms: True where visible, or a bias of 0 where visible."""
    shape = list(attention_mask.shape)
    if len(shape) != 4 or shape[2] not in (1, queries) or shape[3] != keys:
        raise ValueError(f"attention_mask must be [batch, heads, {queries} or 1, {keys}] here, got {shape}")

    def prepare() -> masks.Mask:
        return mask_from_visible(
            _visible(attention_mask).expand(-1, -1, queries, -1), "the 4-D attention_mask"
        )

    if attention_mask.is_inference():  # it has no version, so a change in place would go unnoticed
        return prepare()
    state = (attention_mask._version, queries)
    if attention_mask not in _prepared or _prepared[attention_mask][0] != state:
        _prepared[attention_mask] = (state, prepare())
    mask: masks.Mask = _prepared[attention_mask][1]
    return mask


def _visible(attention_mask: torch.Tensor) -> torch.Tensor:
    if attention_mask.dtype == torch.bool:
        return attention_mask
    if not attention_mask.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool or floating point, got {attention_mask.dtype}")
    visible = attention_mask == 0
    if attention_mask.requires_grad or not (visible | (attention_mask <= _HIDING_BIAS)).all():
        raise NotImplementedError(
            'the 4-D attention_mask adds a bias to the scores; under attn_implementation="tilesieve" '
            f"it must need no gradient, and each entry must be 0 or at most {_HIDING_BIAS:.0f}"
        )
    return visible
