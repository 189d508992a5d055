"""A self-attention layer over a grid of tokens."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilesieve.torch._grid import Bools, Ints, windows_of
from tilesieve.torch._neighborhood import neighborhood_attention, share_fault

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Self


class NeighborhoodAttention(torch.nn.Module):
    """Maps [batch, *grid, hidden_size] to the same shape, through `qkv`, neighborhood attention and `proj`.

    `window`, `stride`, `dilation`, `causal` and `scale` are as in `tilesieve.neighborhood_attention`.

    Args:
        hidden_size: The width of a token. `qkv`'s channels split as (3, heads, head size).
        heads: Divides `hidden_size`.
        axes: How many the grid has. It may be left out if `window` has a value for each.
        qkv_bias: Whether `qkv` has a bias.
        position_bias: Whether to learn a relative position bias, as the parameter of that name.
        group: A process group whose ranks hold the same parameters, and each a slab of the first grid axis.
            A parameter's gradient is then this rank's share.
    """

    group: ProcessGroup | None = None

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        window: Ints,
        *,
        axes: int | None = None,
        stride: Ints = 1,
        dilation: Ints = 1,
        causal: Bools = False,
        scale: float | None = None,
        qkv_bias: bool = True,
        position_bias: bool = False,
        group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if axes is None:
            if not isinstance(window, Sequence):
                raise ValueError(f"window is {window}; give a value for each axis, or their number in `axes`")
            axes = len(window)
        if not 1 <= axes <= 3:
            raise ValueError(f"the grid has {axes} axes, but must have 1 to 3")
        if heads < 1 or hidden_size % heads != 0:
            raise ValueError(f"heads is {heads}, but must divide hidden_size, {hidden_size}")
        self.hidden_size, self.heads, self.scale, self.group = hidden_size, heads, scale, group
        self.window, self.stride, self.dilation, self.causal = windows_of(
            axes, window, stride, dilation, causal
        )
        if min(self.window) < 1:
            raise ValueError(f"window is {window}, but must be at least 1")

        self.qkv = torch.nn.Linear(hidden_size, 3 * hidden_size, qkv_bias, device=device, dtype=dtype)
        self.proj = torch.nn.Linear(hidden_size, hidden_size, device=device, dtype=dtype)
        self.position_bias: torch.nn.Parameter | None = None
        if position_bias:
            shape = heads, *(2 * each - 1 for each in self.window)
            self.position_bias = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the position bias. The two projections reset their own."""
        if self.position_bias is not None:
            torch.nn.init.trunc_normal_(self.position_bias, std=0.02)

    def forward(self, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """`key_mask` is bool [batch, *grid], false for tokens that no query sees."""
        try:
            q, k, v = self._project(x)
        except Exception as fault:
            share_fault(self.group, x, fault)
            raise
        out = neighborhood_attention(
            q,
            k,
            v,
            self.window,
            stride=self.stride,
            dilation=self.dilation,
            causal=self.causal,
            scale=self.scale,
            bias=self.position_bias,
            key_mask=key_mask,
            group=self.group,
        )
        projected: Tensor = self.proj(out.flatten(-2))
        return projected

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        if x.ndim != len(self.window) + 2 or x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"x has shape {list(x.shape)}, but must be [batch, *grid, {self.hidden_size}] "
                f"with {len(self.window)} grid axes"
            )
        return torch.unbind(self.qkv(x).unflatten(-1, (3, self.heads, -1)), -3)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy, such as a moving average, shares the group, which cannot be copied."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.group)] = self.group
        vars(twin).update(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin

    def extra_repr(self) -> str:
        return (
            f"heads={self.heads}, window={self.window}, stride={self.stride}, dilation={self.dilation}, "
            f"causal={self.causal}, position_bias={self.position_bias is not None}"
        )
