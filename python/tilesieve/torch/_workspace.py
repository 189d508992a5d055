"""Scratch memory that outlives a call."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

# An operator cannot take an object, so it takes a workspace's id and finds it here.
WORKSPACES: weakref.WeakValueDictionary[int, "Workspace"] = weakref.WeakValueDictionary()


@dataclass
class _StreamScratch:
    buffer: Tensor | None = None
    captured: bool = False  # a CUDA graph holds the buffer's address
    outgrown: list[Tensor] = field(default_factory=list)  # kept for the graphs that captured them

    def at_least(self, nbytes: int, like: Tensor) -> Tensor:
        if self.buffer is not None and self.buffer.nbytes < nbytes:
            if self.captured:
                self.outgrown.append(self.buffer)
                nbytes = max(nbytes, 2 * self.buffer.nbytes)  # so that the outgrown never outweigh it
            self.buffer, self.captured = None, False
        if self.buffer is None:
            self.buffer = like.new_empty(nbytes, dtype=torch.uint8)
        self.captured |= like.is_cuda and torch.cuda.is_current_stream_capturing()
        return self.buffer


class Workspace:
    """Scratch memory for any number of layers. It grows to fit the largest call, and is freed when dropped.

    Each device and stream has a buffer of its own. Memory that a CUDA graph has captured stays valid for as
    long as the workspace lives. A copy or a pickle starts empty.
    """

    def __init__(self) -> None:
        self._streams: dict[tuple[int, int] | None, _StreamScratch] = {}
        self._lock = threading.Lock()
        WORKSPACES[id(self)] = self

    @property
    def nbytes(self) -> int:
        """The memory that it holds, on all devices together."""
        streams = list(self._streams.values())  # another thread may add one
        buffers = [each for scratch in streams for each in (scratch.buffer, *scratch.outgrown)]
        return sum(each.nbytes for each in buffers if each is not None)

    @contextlib.contextmanager
    def _lend(self, nbytes: int, like: Tensor) -> Iterator[Tensor]:
        """A stream runs its calls in turn, provided that two threads do not mix their launches."""
        index = like.get_device()
        stream = (index, torch._C._cuda_getCurrentRawStream(index)) if like.is_cuda else None
        with self._lock:
            if stream not in self._streams:
                self._streams[stream] = _StreamScratch()
            yield self._streams[stream].at_least(nbytes, like)

    def __reduce__(self) -> tuple[type["Workspace"], tuple[()]]:
        return type(self), ()

    def __repr__(self) -> str:
        return f"Workspace(nbytes={self.nbytes})"


def _renew_locks() -> None:
    """A thread that held one at a fork is not there to release it."""
    for workspace in WORKSPACES.values():
        workspace._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
