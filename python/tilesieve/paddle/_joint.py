"""Attention over several sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from tilesieve._common.grid import Bools, Ints, flat
from tilesieve._common.joint import check_text
from tilesieve._common.merge import merge_weights
from tilesieve.paddle import masks
from tilesieve.paddle._attention import attention
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._neighborhood import common_grid, neighborhood_attention
from tilesieve.paddle._operands import Descale, autocast


@entry_point
def merge_attentions(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (out, lse) of one softmax over all the parts' keys, as `tilesieve.merge_attentions` does."""
    with PADDLE.without_autocast():
        weights, lse = merge_weights(PADDLE, outs, lses)
        first, *others = (out.astype(lse.dtype) * weight for out, weight in zip(outs, weights, strict=True))
        return sum(others, first).astype(outs[0].dtype), lse


@entry_point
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
    """Return (out, text_out) for visual and text tokens together, as `tilesieve.joint_attention` does."""
    common_grid({"q": q, "k": k, "v": v})
    check_text(PADDLE, q, k, v, text_q, text_k, text_v, text_mask)
    k, v, text_q, text_k, text_v = autocast(k, v, text_q, text_k, text_v)  # each is used twice

    windows: dict[str, Any] = {"window": window, "stride": stride, "dilation": dilation, "causal": causal}
    text = {"extra_k": text_k, "extra_v": text_v, "extra_mask": text_mask}
    out = neighborhood_attention(q, k, v, scale=scale, descale=descale, **windows, **text)
    mask = None if text_mask is None else masks.key_padding(text_mask, query_length=text_q.shape[1])
    with PADDLE.without_autocast():
        parts = [
            attention(text_q, *keys, scale=scale, descale=descale, return_lse=True)
            for keys in ((flat(k), flat(v), None), (text_k, text_v, mask))
        ]
    return out, merge_attentions(*zip(*parts, strict=True))[0]
