"""The attention processor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor

import tilesieve
from tilesieve.integrations.diffusers._grids import Rotary

_VISUAL_LAYERS = ("to_qkv", "to_q", "to_k", "to_v", "norm_q", "norm_k")
_TEXT_LAYERS = ("to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k")


@dataclass(eq=False)
class NeighborhoodAttnProcessor:
    """Visual queries see their window and the text; text queries see everything.

    It runs in a model that `enable_neighborhood_attention` has prepared. Set one on a layer of such a model
    to give that layer a window of its own.

    Each argument is one value for all axes, or one for each, as in `tilesieve.joint_attention`. A `window` of
    None is the whole axis.
    """

    window: int | Sequence[int | None] | None
    stride: int | Sequence[int] = 1
    dilation: int | Sequence[int] = 1
    causal: bool | Sequence[bool] = False

    _parallel_config = None  # diffusers sets it for context parallelism

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rotary | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self._parallel_config is not None:
            raise NotImplementedError("neighborhood attention does not support context parallelism")
        # Without our hook the tables have at most 4 axes.
        if image_rotary_emb is None or image_rotary_emb[0].ndim < 5:
            raise RuntimeError(
                "this processor needs the token grid; call enable_neighborhood_attention(model)"
            )
        _, *grid, _, size = image_rotary_emb[0].shape
        tokens = math.prod(grid)
        text_mask = _text_mask(attn, attention_mask, tokens)

        text = encoder_hidden_states
        text_comes_first = text is None and hidden_states.shape[1] > tokens  # Flux's single-stream blocks
        if text_comes_first:
            projected = _project(attn, _VISUAL_LAYERS, hidden_states, size)
            visual_qkv, text_qkv = [x[:, -tokens:] for x in projected], [x[:, :-tokens] for x in projected]
        else:
            visual_qkv = _project(attn, _VISUAL_LAYERS, hidden_states, size)
            layers = _VISUAL_LAYERS if getattr(attn, "add_q_proj", None) is None else _TEXT_LAYERS
            text_qkv = [] if text is None else _project(attn, layers, text, size)

        q, k, v = visual_qkv
        q, k = (_rotate(x, image_rotary_emb) for x in (q, k))
        q, k, v = (x.unflatten(1, grid) for x in (q, k, v))
        window = self._window_on(grid)
        options: dict[str, Any] = {"stride": self.stride, "dilation": self.dilation, "causal": self.causal}
        if not text_qkv:
            return _project_out(attn, tilesieve.neighborhood_attention(q, k, v, window, **options))

        text_q, text_k, text_v = text_qkv
        out, text_out = tilesieve.joint_attention(
            q, k, v, text_q, text_k, text_v, window, text_mask=text_mask, **options
        )
        out, text_out = _project_out(attn, out), text_out.flatten(2)
        if text_comes_first:
            return torch.cat([text_out, out], 1)
        return out, text_out if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text_out)

    def _window_on(self, grid: Sequence[int]) -> tuple[int, ...]:
        window = self.window if isinstance(self.window, Sequence) else [self.window] * len(grid)
        if len(window) != len(grid):
            raise ValueError(
                f"window is {self.window}, but the model's grid {list(grid)} has {len(grid)} axes"
            )
        return tuple(length if size is None else size for size, length in zip(window, grid, strict=True))


def _text_mask(attn: Any, mask: Tensor | None, tokens: int) -> Tensor | None:
    if mask is None:
        return None
    # HunyuanVideo builds its own, [batch, 1, 1, video + text], and hides only text. Flux's is the caller's.
    if not isinstance(attn, Attention) or mask.dtype != torch.bool or mask.shape[1:3] != (1, 1):
        raise NotImplementedError("neighborhood attention takes no attention_mask but HunyuanVideo's own")
    return mask[:, 0, 0, tokens:]


def _project(attn: Any, layers: Sequence[str], x: Tensor, size: int) -> list[Tensor]:
    """Return q, k and v as [batch, tokens, heads, size], the first two normalised."""
    fused, *separate, norm_q, norm_k = (getattr(attn, name, None) for name in layers)
    if fused is not None and attn.fused_projections:
        q, k, v = fused(x).chunk(3, -1)
    else:
        q, k, v = (layer(x) for layer in separate)  # type: ignore[misc]

    def in_heads(x: Tensor, norm: Any) -> Tensor:
        if norm is not None and isinstance(attn, WanAttention):  # which normalises across the heads
            x, norm = norm(x), None
        x = x.unflatten(2, (-1, size))
        return x if norm is None else norm(x).to(v.dtype)

    return [in_heads(q, norm_q), in_heads(k, norm_k), in_heads(v, None)]


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    tables: Any = [table.flatten(0, -2) for table in rotary]
    return cast(Tensor, apply_rotary_emb(x, tables, sequence_dim=1))  # it is annotated wrongly


def _project_out(attn: Any, out: Tensor) -> Tensor:
    out = out.flatten(1, -3).flatten(2)
    for layer in getattr(attn, "to_out", None) or ():  # single-stream blocks project it themselves
        out = layer(out)
    return out
