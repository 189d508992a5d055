"""Attention over visual and text tokens together, as in diffusion transformers."""

from torch import Tensor

from tilesieve import masks
from tilesieve._common.joint import check_text
from tilesieve.torch._attention import attention
from tilesieve.torch._dialect import TORCH
from tilesieve.torch._grid import Bools, Ints, flat, grid_of, require_grid
from tilesieve.torch._merge import merge_attentions
from tilesieve.torch._neighborhood import neighborhood_attention
from tilesieve.torch._operands import Descale, autocast, autocast_dtype


def joint_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text_q: Tensor,
    text_k: Tensor,
    text_v: Tensor,
    window: Ints,
    *,
    text_mask: Tensor | None = None,
    stride: Ints = 1,
    dilation: Ints = 1,
    causal: Bools = False,
    scale: float | None = None,
    descale: Descale | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (out, text_out). A visual query sees its window and the text, and a text query sees everything.

    The arguments not listed are those of `neighborhood_attention`.

    Args:
        text_q: [batch, text, heads, size].
        text_k: [batch, text, kv heads, size].
        text_v: [batch, text, kv heads, value size].
        text_mask: bool [batch, text], false for padding. No query sees a padding token.
        descale: Each factor serves the visual tensor and the text's.
    """
    grid = grid_of("q", q)
    require_grid("k", k, grid)
    require_grid("v", v, grid)
    check_text(TORCH, q, k, v, text_q, text_k, text_v, text_mask)
    if (dtype := autocast_dtype(q)) is not None:  # each is used twice
        k, v, text_q, text_k, text_v = (autocast(x, dtype) for x in (k, v, text_q, text_k, text_v))

    out = neighborhood_attention(
        q,
        k,
        v,
        window,
        stride=stride,
        dilation=dilation,
        causal=causal,
        scale=scale,
        extra_k=text_k,
        extra_v=text_v,
        extra_mask=text_mask,
        descale=descale,
    )
    mask = None if text_mask is None else masks.key_padding(text_mask, query_length=text_q.shape[1])
    visual_out, visual_lse = attention(
        text_q, flat(k), flat(v), scale=scale, descale=descale, return_lse=True
    )
    text_out, text_lse = attention(
        text_q, text_k, text_v, mask, scale=scale, descale=descale, return_lse=True
    )
    return out, merge_attentions([visual_out, text_out], [visual_lse, text_lse])[0]
