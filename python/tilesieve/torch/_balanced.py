"""Load balancing for attention over a process group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tilesieve._parallel.balanced import Balanced, Move
from tilesieve.torch._framework import TorchFramework
from tilesieve.torch._masks import Mask
from tilesieve.torch._operands import require_tensor
from tilesieve.torch._peers import TorchPeers


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Move, peers: TorchPeers, dim: int) -> Tensor:
        ctx.way_back = move.reversed(), peers, dim
        moved: Tensor = move(TorchFramework(x.device), peers, x, dim)
        return moved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _moved(gradient, *ctx.way_back), None, None, None


_moved: Callable[[Tensor, Move, TorchPeers, int], Tensor] = _Moved.apply


class BalancedMask:
    """A mask whose tokens are dealt out in chunks, so that every rank of a group has equal work.

    Pass it to `tilesieve.attention` with the same group, and with this rank's tokens in rising order. All
    ranks make it from the same mask of the whole sequence. That needs no communication, but waits for
    the device.
    """

    def __init__(self, mask: Mask, group: ProcessGroup) -> None:
        if not isinstance(mask, Mask):
            raise TypeError(f"mask is a {type(mask).__name__}, but must come from tilesieve.masks")
        self._group = group
        self._balanced = Balanced(TorchFramework(mask.device), mask, TorchPeers(group, mask.device).size)
        spans = self._balanced.layout.spans[group.rank()]
        runs = [torch.arange(*span, device="cpu") for span in ((0, 0), *spans)]
        self._positions = torch.cat(runs).to(mask.device)

    @property
    def positions(self) -> Tensor:
        """Where in the whole sequence this rank's tokens lie, as int64 on the mask's device."""
        return self._positions

    @property
    def chunk_size(self) -> int:
        return self._balanced.chunk_tokens

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's tokens of the whole sequence, with no communication."""
        require_tensor("x", x)
        if x.size(dim) != (tokens := self._balanced.mask.query_length):
            raise ValueError(
                f"x has shape {list(x.shape)}, but axis {dim} must hold the mask's {tokens} tokens"
            )
        return x.index_select(dim, self._positions.to(x.device))

    def scatter(self, x: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's tokens, where the ranks hold consecutive parts of any length. Differentiable."""
        require_tensor("x", x)
        peers = TorchPeers(self._group, x.device)
        return _moved(x, self._balanced.scattering(peers, x, dim), peers, dim % x.ndim)

    def gather(self, x: Tensor, dim: int = 1, lengths: Sequence[int] | None = None) -> Tensor:
        """Undo `scatter`, into parts of these lengths; by default those of `tensor_split`. Differentiable."""
        require_tensor("x", x)
        peers = TorchPeers(self._group, x.device)
        return _moved(x, self._balanced.gathering(peers, x, dim, lengths), peers, dim % x.ndim)
