"""Sends tokens to the ranks that own their experts, and adds up what comes back.

kernels/moe/dispatch.h says what travels.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tilesieve._native import library
from tilesieve._parallel.peers import Peers, Terms, Transfer, agree
from tilesieve.torch._experts import refuse_gradient, run_with_scratch
from tilesieve.torch._library import library_for
from tilesieve.torch._peers import TorchPeers
from tilesieve.torch._workspace import Workspace

_CALL = "SparseExperts"


class Share(NamedTuple):
    """One rank's part of a layer."""

    same: Mapping[str, object]  # what all ranks must agree on
    num_experts: int
    hidden_size: int
    device: torch.device | None  # None if it has no experts, and so follows its tokens
    input_scales: Tensor | None
    arguments: tuple[Any, ...]  # those that the library's functions take before the tokens
    workspace: Workspace | None


def own_experts(num_experts: int, group: torch.distributed.ProcessGroup) -> range:
    peers = TorchPeers(group, torch.device("cpu"))
    return _experts_of(peers.rank, peers.size, num_experts)


def _experts_of(rank: int, ranks: int, num_experts: int) -> range:
    first_expert = functools.partial(library().moe_parallel_first_expert, num_experts, ranks)
    return range(first_expert(rank), first_expert(rank + 1))


class Dispatcher:
    """Runs one layer over a group."""

    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        self.group = group
        self._told_scales: Tensor | None = None  # this rank's buffer, if the others know what it holds
        self._layer_scales: Tensor | None = None

    def scales_changed(self) -> None:
        self._told_scales = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Dispatcher:
        return Dispatcher(self.group)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SparseExperts over a process group cannot be pickled; save its state_dict()")

    def refuse(self, share: Share, x: object, fault: Exception) -> None:
        """Takes the place of `run`, and raises on every rank."""

        def check() -> NoReturn:
            raise fault

        agree(self._peers(share, x), _CALL, check)

    def run(self, share: Share, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError(
                "a SparseExperts over a process group cannot be captured in a CUDA graph, "
                "since the host must read how much each rank sends"
            )
        run = functools.partial(self._run, share)
        out: Tensor = _WithoutGradient.apply(run, x, ids, weights)  # type: ignore[no-untyped-call]
        return out

    def _peers(self, share: Share, x: object) -> Peers:
        devices = share.device, x.device if isinstance(x, Tensor) else None
        usable = (device for device in devices if device is not None and device.type != "meta")
        return TorchPeers(self.group, next(usable, torch.device("cpu")))

    def _run(self, share: Share, *tokens: Tensor) -> Tensor:
        x, ids, weights = (each.resolve_neg() for each in tokens)
        peers = self._peers(share, x)

        def check() -> Terms:
            if share.device not in (None, x.device):
                raise ValueError(f"x is on {x.device}, but the experts are on {share.device}")
            library().moe_parallel_check(x, ids, weights, share.hidden_size, share.num_experts, peers.size)
            scales_are_new = share.input_scales is not self._told_scales
            return Terms({**share.same, "the kind of device": x.device.type}, scales_are_new)

        if any(agree(peers, _CALL, check)) and share.input_scales is not None:
            self._layer_scales = _gathered_scales(peers, share.input_scales, share.num_experts)
            self._told_scales = share.input_scales
        if self._layer_scales is not None:
            self._layer_scales = self._layer_scales.to(x.device)

        trip = _Trip(peers, ids, share.num_experts, self._layer_scales)
        results = trip.bring_back(served(share, trip.send(x)))
        out = x.new_empty(x.shape)
        library_for(x).moe_padded_combine(out, results, trip.route_tickets, weights)
        return out


def _gathered_scales(peers: Peers, own: Tensor, num_experts: int) -> Tensor:
    """A token is quantised before it leaves, so every rank needs every expert's input scale."""
    counts = [len(_experts_of(rank, peers.size, num_experts)) for rank in range(peers.size)]
    note = struct.pack(f"{len(own)}f", *(own.tolist() if len(own) else ())).ljust(4 * max(counts))
    notes = zip(peers.share(note), counts, strict=True)
    scales = [scale for each, count in notes for scale in struct.unpack_from(f"{count}f", each)]
    return torch.tensor(scales, dtype=torch.float32, device="cpu")


class _Trip:
    """The way of one call's routes to their experts and back."""

    def __init__(self, peers: Peers, ids: Tensor, num_experts: int, scales: Tensor | None) -> None:
        def integers(*shape: int) -> Tensor:
            return ids.new_empty(shape, dtype=torch.int32)

        self._peers, self._quantized = peers, scales is not None
        self.route_tickets = integers(*ids.shape)
        self._tickets, self._sources = integers(ids.numel(), 2), integers(ids.numel(), 2)
        tallies = integers(peers.size, 2)
        native = library_for(ids)
        nbytes = native.moe_parallel_plan_workspace(ids, num_experts, peers.size)
        results = tallies, self.route_tickets, self._tickets, self._sources
        native.moe_parallel_plan(ids, num_experts, scales, *results, ids.new_empty(nbytes, dtype=torch.uint8))

        self._tallies_in, transfer = self._start(tallies, [1] * peers.size, [1] * peers.size)
        transfer.wait()
        # The one place where the host waits for the device.
        counts = torch.cat([tallies, self._tallies_in], 1).T.tolist()
        self._tickets_out, self._rows_out, self._tickets_in, self._rows_in = counts

    def send(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tallies, tickets and rows that arrive."""
        native, count = library_for(x), sum(self._rows_out)
        sent_rows = x.new_empty(
            (count, native.moe_parallel_row_bytes(x.shape[1], self._quantized)), dtype=torch.uint8
        )
        sent_tickets = self._tickets[: sum(self._tickets_out)]
        tickets, first = self._start(sent_tickets, self._tickets_out, self._tickets_in)
        native.moe_parallel_pack(x, self._sources[:count], self._quantized, sent_rows)
        rows, second = self._start(sent_rows, self._rows_out, self._rows_in)
        first.wait()
        second.wait()
        return self._tallies_in, tickets, rows

    def bring_back(self, results: Tensor) -> Tensor:
        returned, transfer = self._start(results, self._tickets_in, self._tickets_out)
        transfer.wait()
        return returned

    def _start(
        self, sent: Tensor, outgoing: Sequence[int], incoming: Sequence[int]
    ) -> tuple[Tensor, Transfer]:
        received = sent.new_empty((sum(incoming), sent.shape[1]))
        return received, self._peers.start_exchange(received, sent, incoming, outgoing)


def served(share: Share, received: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    tickets = received[1]
    results = tickets.new_empty((len(tickets), share.hidden_size), dtype=torch.bfloat16)
    if share.device is not None:
        native, arguments = library_for(tickets), (*share.arguments, *received)
        nbytes = native.moe_parallel_serve_workspace(*arguments)
        run_with_scratch(native.moe_parallel_serve, arguments, results, nbytes, share.workspace)
    return results


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, run: Callable[..., Tensor], *tokens: Tensor) -> Tensor:
        return run(*tokens)

    backward = jvp = staticmethod(refuse_gradient)  # type: ignore[assignment]
