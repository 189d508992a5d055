"""The window rule along one axis, stated without the library."""

from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """In the library's order."""

    length: int
    window: int
    stride: int
    dilation: int
    causal: bool

    def visible(self, q: Tensor, k: Tensor) -> Tensor:
        """For positions along this axis."""
        group, q_index, k_index = q % self.dilation, q // self.dilation, k // self.dilation
        members = (self.length - group + self.dilation - 1) // self.dilation
        first = q_index // self.stride * self.stride
        if self.causal:
            start, end = torch.minimum(first + self.stride, members) - self.window, q_index + 1
        else:
            centred = (first + self.stride // 2 - self.window // 2).clamp(min=0)
            start = torch.minimum(centred, members - self.window)
            end = start + self.window
        return (group == k % self.dilation) & (start <= k_index) & (k_index < end)
