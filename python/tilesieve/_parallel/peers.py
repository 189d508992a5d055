"""The little that we ask of a framework's process group, and how its ranks agree on a call."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

NCCL_MULTIPROCESSORS = 8  # its transfers are kernels

_NOTE_BYTES = 1024


class Transfer(Protocol):
    def wait(self) -> object:
        """Make later work on the current stream see the result."""


class Peers(Protocol):
    rank: int
    size: int
    multiprocessors: int  # to be left free for a transfer in flight

    def share(self, note: bytes) -> list[bytes]:
        """Return every rank's note; all are equally long. This does not wait for the current stream."""

    def start_exchange(
        self, received: Any, sent: Any, received_rows: Sequence[int], sent_rows: Sequence[int]
    ) -> Transfer:
        """Start an all-to-all over the first axes of two contiguous tensors, behind the current stream."""


class Terms(NamedTuple):
    """What a rank says of a call. The values are anything that JSON holds."""

    same: Mapping[str, object]  # by the names that an error gives them
    own: object = None


def agree(peers: Peers, call: str, check: Callable[[], Terms]) -> list[Any]:
    """Return every rank's `own`, or raise on all ranks if `check` raises on any or their `same` differ.

    A collective whose ranks disagree on a size hangs or aborts, so this goes before any that has one.
    """
    try:
        same, own = check()
        note = _padded({"same": {"the call": call, **same}, "own": own})
    except Exception as fault:
        peers.share(_padded({"fault": ascii(str(fault))[1:-1][: _NOTE_BYTES // 4]}))
        raise
    notes = [json.loads(each) for each in peers.share(note)]
    for rank, other in enumerate(notes):
        if "fault" in other:
            raise ValueError(f"rank {rank} refused its arguments to {call}: {other['fault']}")
        for name, first in notes[0]["same"].items():
            if (value := other["same"].get(name)) != first:
                raise ValueError(f"ranks disagree on {name}: {first} on rank 0, but {value} on rank {rank}")
    return [other["own"] for other in notes]


def _padded(note: object) -> bytes:
    text = json.dumps(note).encode()
    if len(text) > _NOTE_BYTES:
        raise ValueError(f"a call takes {len(text)} bytes to describe, but may take {_NOTE_BYTES}")
    return text.ljust(_NOTE_BYTES)
