"""A torch.distributed process group as `Peers`."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tilesieve._parallel.peers import NCCL_MULTIPROCESSORS, Transfer


class TorchPeers:
    """`device` is that of the tensors to exchange."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is a {type(group).__name__}, but must be a process group that holds this rank"
            )
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.size = group.size()
        self.multiprocessors = NCCL_MULTIPROCESSORS if "nccl" in dist.get_backend_config(group) else 0

    def share(self, note: bytes) -> list[bytes]:
        on_host = "cpu:" in dist.get_backend_config(self.group)
        device = torch.device("cpu") if on_host else self.device
        with torch.cuda.stream(None if on_host else _side_stream(device)):
            own = torch.frombuffer(bytearray(note), dtype=torch.uint8).to(device)
            notes = own.new_empty(self.size * len(note))
            dist.all_gather_into_tensor(notes, own, group=self.group)
            return [bytes(each) for each in notes.view(self.size, -1).tolist()]

    def start_exchange(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int], sent_rows: Sequence[int]
    ) -> Transfer:
        # As bytes, since not every back end knows every dtype.
        transfer: Transfer = dist.all_to_all_single(
            received.unsqueeze(-1).view(torch.uint8),
            sent.unsqueeze(-1).view(torch.uint8),
            list(received_rows),
            list(sent_rows),
            group=self.group,
            async_op=True,
        )
        return transfer


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
