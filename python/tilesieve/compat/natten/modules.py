"""Self-attention layers: a QKV projection, neighborhood attention and an output projection."""

from typing import Any

import torch
from torch import Tensor, nn

import tilesieve
from tilesieve.compat.natten._arguments import Flags, Sizes, Window, window_of
from tilesieve.compat.natten._fused import neighborhood_attention_generic

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "NeighborhoodAttentionGeneric",
]


class NeighborhoodAttentionGeneric(nn.Module):
    """Maps [batch, *grid, embed_dim] to the same shape, on a grid of `na_dim` axes.

    `rel_pos_bias` and `attn_drop` are NATTEN 0.17's. The first adds the parameter `rpb`, and the second drops
    attention weights in training.
    """

    def __init__(
        self,
        na_dim: int,
        embed_dim: int,
        num_heads: int,
        kernel_size: Sizes,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags | None = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        *,
        rel_pos_bias: bool = False,
        attn_drop: float = 0.0,
    ) -> None:
        super().__init__()
        if na_dim not in (1, 2, 3):
            raise ValueError(f"na_dim is {na_dim}, but must be 1, 2 or 3")
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}, but must divide embed_dim, which is {embed_dim}")
        self.na_dim, self.embed_dim, self.num_heads = na_dim, embed_dim, num_heads
        self.head_dim = embed_dim // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        window = window_of(na_dim, kernel_size, stride, dilation, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal = window

        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.rpb: nn.Parameter | None = None
        if rel_pos_bias:
            table = torch.empty(num_heads, *(2 * size - 1 for size in self.kernel_size))
            self.rpb = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.na_dim + 2 or x.shape[-1] != self.embed_dim:
            raise ValueError(
                f"x has shape {list(x.shape)}, but must be [batch, {self.na_dim} grid axes, {self.embed_dim}]"
            )
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        window = window_of(self.na_dim, self.kernel_size, self.stride, self.dilation, self.is_causal)
        if self.attn_drop.training and self.attn_drop.p > 0:
            out = self._attend_with_dropout(q, k, v, window)
        else:
            out = neighborhood_attention_generic(q, k, v, *window, scale=self.scale, rpb=self.rpb)
        result: Tensor = self.proj_drop(self.proj(out.flatten(-2)))
        return result

    def _attend_with_dropout(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> Tensor:
        """The fused kernel has no dropout, so this writes the weights out."""
        scores = tilesieve.neighborhood_scores(
            q * self.scale, k, window.size, **window.options(), bias=self.rpb
        )
        weights = self.attn_drop(scores.softmax(-1)).to(v.dtype)
        return tilesieve.neighborhood_sum(weights, v, window.size, **window.options())

    def extra_repr(self) -> str:
        names = ("num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _in_current_spelling(keywords: dict[str, Any]) -> dict[str, Any]:
    renamed = dict(keywords)
    for old, new in ("dim", "embed_dim"), ("bias", "rel_pos_bias"):  # from NATTEN 0.17 and 0.14
        if old in renamed:
            if new in renamed:
                raise TypeError(f"{old} is the old name of {new}; give only one of them")
            renamed[new] = renamed.pop(old)
    return renamed


class NeighborhoodAttention1D(NeighborhoodAttentionGeneric):
    """For [batch, tokens, embed_dim]. The arguments are those of the base class after `na_dim`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(1, *args, **_in_current_spelling(kwargs))


class NeighborhoodAttention2D(NeighborhoodAttentionGeneric):
    """For [batch, height, width, embed_dim]. The arguments are those of the base class after `na_dim`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(2, *args, **_in_current_spelling(kwargs))


class NeighborhoodAttention3D(NeighborhoodAttentionGeneric):
    """For [batch, depth, height, width, embed_dim]. The arguments are the base class's after `na_dim`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(3, *args, **_in_current_spelling(kwargs))
