"""Checks the text tokens of joint attention."""

from tilesieve._common.dialect import Dialect, Tensor


def check_text(
    dialect: Dialect,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text_q: Tensor,
    text_k: Tensor,
    text_v: Tensor,
    text_mask: Tensor | None,
) -> None:
    """The operators would find most of these faults too, but under their own arguments' names."""
    for name, text in ("text_q", text_q), ("text_k", text_k), ("text_v", text_v):
        dialect.require_tensor(name, text)
        if text.ndim != 4:
            raise ValueError(f"{name} has shape {list(text.shape)}, but must be [batch, text, heads, size]")
    batch, queries, keys = q.shape[0], text_q.shape[1], text_k.shape[1]
    for name, x, shape in (
        ("text_q", text_q, (batch, queries, *q.shape[-2:])),
        ("text_k", text_k, (batch, keys, *k.shape[-2:])),
        ("text_v", text_v, (batch, keys, *v.shape[-2:])),
        ("text_mask", text_mask, (batch, keys)),
    ):
        if x is not None:
            dialect.require_tensor(name, x)
            if x.shape != shape:
                raise ValueError(f"{name} has shape {list(x.shape)}, but must be {list(shape)}")
    if text_mask is not None and text_mask.dtype != dialect.module.bool:
        raise ValueError(f"text_mask has dtype {text_mask.dtype}, but must be bool")
