"""Load balancing for attention over a group of paddle.distributed."""

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from tilesieve._common.dialect import type_name
from tilesieve._parallel.balanced import Balanced
from tilesieve.paddle._autograd import Operator, Values
from tilesieve.paddle._dialect import PADDLE
from tilesieve.paddle._entry import entry_point
from tilesieve.paddle._framework import PaddleFramework
from tilesieve.paddle._masks import Mask
from tilesieve.paddle._operands import require_tensors
from tilesieve.paddle._peers import PaddlePeers

__all__ = ["BalancedMask"]


class BalancedMask:
    """A mask whose tokens are dealt out to the ranks, like `tilesieve.distributed.BalancedMask`."""

    def __init__(self, mask: Mask, group: Any) -> None:
        if not isinstance(mask, Mask):
            raise TypeError(f"mask is a {type_name(mask)}, but must come from tilesieve.paddle.masks")
        framework, peers = PaddleFramework(mask.device), PaddlePeers(group, mask.device)
        self._group = group
        self._balanced = Balanced(framework, mask, peers.size)
        spans = self._balanced.layout.spans[peers.rank]
        self._positions = framework.integers([token for span in spans for token in range(*span)]).long()

    @property
    def positions(self) -> Tensor:
        """Where this rank's tokens lie in the whole sequence."""
        return self._positions

    @property
    def chunk_size(self) -> int:
        return self._balanced.chunk_tokens

    @entry_point
    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """Pick this rank's tokens from a whole sequence."""
        require_tensors({"x": x})
        tokens = self._balanced.mask.query_length
        if not -x.ndim <= dim < x.ndim or x.shape[dim] != tokens:
            raise ValueError(
                f"x has shape {list(x.shape)}, but axis {dim} must hold the mask's {tokens} tokens"
            )
        with PADDLE.without_autocast():
            return PaddleFramework.take(x, dim % x.ndim, self._positions.to(x.place))

    @entry_point
    def scatter(self, x: Tensor, dim: int = 1) -> Tensor:
        """Exchange this rank's consecutive part of the sequence for its tokens."""
        peers = self._peers(x)
        return _moved(x, self._balanced.scattering(peers, x, dim), peers, dim % x.ndim)

    @entry_point
    def gather(self, x: Tensor, dim: int = 1, lengths: Sequence[int] | None = None) -> Tensor:
        """Undo `scatter`, into parts of these lengths; by default those of `tensor_split`."""
        peers = self._peers(x)
        return _moved(x, self._balanced.gathering(peers, x, dim, lengths), peers, dim % x.ndim)

    def _peers(self, x: Tensor) -> PaddlePeers:
        require_tensors({"x": x})
        return PaddlePeers(self._group, x.device)


def _moved(x: Tensor, move: Any, peers: PaddlePeers, axis: int) -> Tensor:
    return _MOVE(x, move, peers, axis)[0]


def _move(x: Tensor, move: Any, *place: Any) -> Values:
    peers, axis = place
    return (move(PaddleFramework(x.device), peers, x, axis),)


def _move_back(_wanted: list[bool], gradient: Tensor, move: Any, *place: Any) -> Values:
    return _MOVE(gradient, move.reversed(), *place)


_MOVE = Operator("move", _move, _move_back, lambda inputs, _: inputs[1:], has_second_derivative=True)
