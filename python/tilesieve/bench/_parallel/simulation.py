"""Runs each rank's share of attention over a group, with no other process."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tilesieve._parallel.layout import Layout
from tilesieve._parallel.passes import Options, Passes
from tilesieve._parallel.peers import NCCL_MULTIPROCESSORS
from tilesieve._parallel.plan import Planner
from tilesieve._parallel.tiles import MaskParts
from tilesieve.masks import Mask
from tilesieve.torch._framework import TorchFramework

_Supply = Callable[[torch.Size], Tensor]


class _AbsentPeers:
    """Whatever a rank is to receive is there at once, with no copy."""

    multiprocessors = NCCL_MULTIPROCESSORS

    def __init__(self, rank: int, size: int, supply: _Supply) -> None:
        self.rank, self.size, self._supply = rank, size, supply

    def share(self, note: bytes) -> list[bytes]:
        return [note] * self.size

    def start_exchange(self, received: Tensor, *_: object) -> "_AbsentPeers":
        received.set_(self._supply(received.shape))  # type: ignore[call-overload]
        return self

    def wait(self) -> None:
        pass


class Simulation:
    def __init__(self, mask: Mask, layout: Layout) -> None:
        self._framework = TorchFramework(mask.device)
        ranks = range(len(layout.spans))
        planners = [
            Planner(self._framework, MaskParts.of(mask), layout.blocks(rank), layout, rank) for rank in ranks
        ]
        needs = [planner.need() for planner in planners]
        self._plans = [planner.plan(needs) for planner in planners]
        self._positions = [
            torch.cat([torch.arange(*span) for span in spans]).to(mask.device) for spans in layout.spans
        ]

    def tokens_sent(self) -> int:
        """By all ranks in a forward pass."""
        return sum(sum(each.sent_counts) for plan in self._plans for each in plan.rounds)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whole sequence's out and lse, giving each rank the keys that others would send."""
        out, lse = torch.empty_like(q), q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
        for rank, own in enumerate(self._positions):
            arrivals = (x[:, tokens].transpose(0, 1) for tokens in self._fetched(rank) for x in (k, v))
            passes = self._passes(rank, lambda _, arrivals=arrivals: next(arrivals))  # type: ignore[misc]
            out[:, own], lse[..., own], *_ = passes.forward(q[:, own], k[:, own], v[:, own], None, lse.dtype)
        return out, lse

    def both_passes(self, rank: int, local: Sequence[Tensor], spare: Tensor) -> Callable[[], object]:
        """A call to time, on this q, k, v and d_out, that receives values out of `spare`."""
        q, k, v, d_out = local
        passes = self._passes(rank, lambda shape: spare.flatten()[: shape.numel()].view(shape))

        def call() -> object:
            results = passes.forward(q, k, v, None, torch.float32)
            return passes.backward((q, k, v, None), results, d_out, None, d_sink=False)

        return call

    def _passes(self, rank: int, supply: _Supply) -> Passes:
        peers = _AbsentPeers(rank, len(self._plans), supply)
        return Passes(self._framework, peers, self._plans[rank], Options(None, None, shared_values=False))

    def _fetched(self, rank: int) -> Iterator[Tensor]:
        """The positions that arrive in each round."""
        for rounds in zip(*(plan.rounds for plan in self._plans), strict=True):
            pieces = []
            for own, each in zip(self._positions, rounds, strict=True):
                begin, end = list(accumulate(each.sent_counts, initial=0))[rank : rank + 2]
                if begin < end:
                    pieces.append(own[each.sent[begin:end]])
            yield torch.cat([self._positions[0][:0], *pieces])
