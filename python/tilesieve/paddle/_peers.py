"""A paddle.distributed group as `Peers`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import stream
from paddle.distributed.communication.group import Group

from tilesieve._parallel.peers import NCCL_MULTIPROCESSORS, Transfer


class _Finished:
    def wait(self) -> None:
        pass


class PaddlePeers:
    """`device` is that of the tensors to exchange."""

    def __init__(self, group: Group, device: Any) -> None:
        if not isinstance(group, Group):
            raise TypeError(f"group is a {type(group).__name__}, but must be a group of paddle.distributed")
        self.group = group
        self.size: int = group.nranks
        # Paddle gives a group of one no back end, and numbers its rank -1.
        self.rank: int = group.rank if self.size > 1 else 0
        if self.rank < 0:
            raise ValueError(f"group holds the ranks {group.ranks}, but not this one")
        self._on_host = self.size == 1 or group.backend == "GLOO"
        self._device = "cpu" if self._on_host else device
        self.multiprocessors = 0 if self._on_host else NCCL_MULTIPROCESSORS

    def share(self, note: bytes) -> list[bytes]:
        """Under NCCL this does wait for the current stream."""
        own = paddle.to_tensor(np.frombuffer(note, np.uint8), place=self._device)
        return [each.tobytes() for each in self._gathered(own).numpy()]

    def start_exchange(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int], sent_rows: Sequence[int]
    ) -> Transfer:
        if self._on_host:
            self._exchange_by_gathering(received, sent, sent_rows)
            return _Finished()
        transfer: Transfer = stream.alltoall_single(
            received, sent, list(received_rows), list(sent_rows), group=self.group, sync_op=False
        )
        return transfer

    def _exchange_by_gathering(self, received: Tensor, sent: Tensor, sent_rows: Sequence[int]) -> None:
        """Paddle's gloo has no all-to-all, so every rank gets all that is sent, and keeps its own part."""
        row_bytes = sent.size // max(len(sent), 1) * sent.element_size()
        own_edges = np.cumsum([0, *sent_rows], dtype=np.int64) * row_bytes
        edges = self._gathered(paddle.to_tensor(own_edges, place="cpu")).tolist()
        longest = max(each[-1] for each in edges)
        if longest == 0:
            return
        # As bytes, since gloo ends the process at a dtype that it does not know.
        padded = paddle.zeros([longest], paddle.uint8, device="cpu")
        if sent.size:
            padded[: edges[self.rank][-1]] = _bytes(sent).cpu()
        everything = self._gathered(padded)
        if received.size:
            parts = [
                everything[rank, each[self.rank] : each[self.rank + 1]] for rank, each in enumerate(edges)
            ]
            _bytes(received)[:] = paddle.concat(parts).to(received.place)

    def _gathered(self, own: Tensor) -> Tensor:
        """[ranks, the length of `own`]."""
        if self.size == 1:
            return own.unsqueeze(0)
        everything = own.new_empty([self.size * len(own)])
        stream.all_gather(everything, own, group=self.group)
        return everything.reshape([self.size, len(own)])


def _bytes(x: Tensor) -> Tensor:
    return x.detach().view([x.size]).view(paddle.uint8)
