"""Attention's two passes on one rank of a group. docs/context-parallel.md gives their order of work."""

from collections.abc import Sequence
from typing import NamedTuple

from tilesieve._parallel.framework import Array, Framework
from tilesieve._parallel.peers import Peers
from tilesieve._parallel.plan import Plan, Round, Stage
from tilesieve._parallel.tiles import MaskParts


class Options(NamedTuple):
    scale: float | None
    softcap: float | None
    shared_values: bool  # V is the first channels of K, and need not travel

    def inputs(
        self, q: Array, k: Array, v: Array, sink: Array | None, mask: MaskParts | None
    ) -> tuple[object, ...]:
        """As the library's attention takes them."""
        storage, blocks, *lengths = mask or (None, None, 0, 0)
        return (
            q,
            k,
            v,
            sink,
            storage,
            blocks,
            None,
            None,
            None,
            *lengths,
            False,
            self.scale,
            self.softcap,
            None,
        )


class _InFlight:
    """Tensors [batch, tokens, heads, size] on their way to other ranks, and theirs to this one."""

    def __init__(
        self,
        framework: Framework,
        peers: Peers,
        tokens_first: Sequence[Array],
        sent: list[int],
        received: list[int],
    ) -> None:
        self._framework = framework
        self._sent = [x.contiguous() for x in tokens_first]
        self._received = [framework.empty([sum(received), *x.shape[1:]], x.dtype) for x in self._sent]
        self._transfers = [
            peers.start_exchange(into, x, received, sent)
            for into, x in zip(self._received, self._sent, strict=True)
        ]

    def wait(self) -> list[Array]:
        for transfer in self._transfers:
            transfer.wait()
        return [self._framework.swapped(x, 1) for x in self._received]


class _Gradient:
    """Collects the parts of a gradient, of which the local one comes last."""

    def __init__(self, framework: Framework, shape: Sequence[int], wide_dtype: object, parts: int) -> None:
        self._native = framework.library()
        # A lone part is added to the local one in place. More would be rounded too often.
        self._sum = framework.zeros(shape, wide_dtype) if parts > 1 else None
        self._lone: tuple[Array, Array | None] | None = None

    def add(self, part: Array, places: Array | None) -> None:
        if self._sum is not None:
            self._native.parallel_add(self._sum, part, places)
        elif part.shape[1] > 0:
            self._lone = part, places

    def total(self, local: Array) -> Array:
        if self._sum is not None:
            self._native.parallel_add(self._sum, local, None)
            return self._sum.to(local.dtype)
        if self._lone is not None:
            self._native.parallel_add(local, *self._lone)
        return local


class Passes:
    def __init__(self, framework: Framework, peers: Peers, plan: Plan, options: Options) -> None:
        self._framework, self._peers, self._plan, self._options = framework, peers, plan, options
        self._stage_count = sum(each.stage is not None for each in plan.rounds)

    def forward(self, q: Array, k: Array, v: Array, sink: Array | None, wide_dtype: object) -> list[Array]:
        """Return out and lse, and then the first round's K and V, if any, for the backward pass."""
        coming = self._fetch(0, k, v)
        out, lse = self._attend(q, k, v, sink, self._plan.local, wide_dtype, beside=coming)
        if self._stage_count > 1:
            out = out.to(wide_dtype)
        kept: list[Array] = []
        for number, each in enumerate(self._plan.rounds):
            assert coming is not None
            arriving, coming = coming, self._fetch(number + 1, k, v)
            fetched = arriving.wait()
            kept = kept or fetched
            if stage := each.stage:
                keys, values = self._keys_and_values(fetched, v)
                part = self._attend(
                    self._rows(stage, q), keys, values, None, stage, wide_dtype, beside=coming
                )
                self._framework.library().parallel_merge(out, lse, *part, stage.places)
        return [out.to(q.dtype), lse, *kept]

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        d_out: Array,
        d_lse: Array | None,
        *,
        d_sink: bool,
    ) -> list[Array]:
        """From q, k, v and the sink, and what `forward` returned, to the gradients of the four."""
        q, k, v, sink = inputs
        out, lse, *fetched = results
        rounds = self._plan.rounds
        returns = sum(any(each.sent_counts) for each in rounds)
        d_q = _Gradient(self._framework, q.shape, lse.dtype, self._stage_count)
        d_keys = [_Gradient(self._framework, x.shape, lse.dtype, returns) for x in (k, v)]
        returning: list[tuple[_InFlight, Round]] = []

        def collect() -> None:
            transfer, of_round = returning.pop(0)
            for gradient, part in zip(d_keys, transfer.wait(), strict=True):
                gradient.add(part, of_round.places)

        for number, each in enumerate(rounds):
            coming = self._fetch(number + 1, k, v)
            parts = self._keys_and_values(fetched, v)  # empty, like their gradients, without a stage
            if stage := each.stage:
                rows = [
                    self._rows(stage, x, axis) for x, axis in ((out, 1), (lse, 2), (d_out, 1), (d_lse, 2))
                ]
                d_rows, *parts, _ = self._differentiate(
                    self._rows(stage, q), parts[0], parts[1], None, stage, rows
                )
                d_q.add(d_rows, stage.places)
            tokens_first = [self._framework.swapped(x, 1) for x in parts]
            transfer = _InFlight(
                self._framework, self._peers, tokens_first, each.received_counts, each.sent_counts
            )
            returning.append((transfer, each))
            if number > 0:
                collect()
            fetched = coming.wait() if coming else []

        *local, sink_gradient = self._differentiate(
            q, k, v, sink, self._plan.local, [out, lse, d_out, d_lse], d_sink=d_sink
        )
        if returning:
            collect()
        return [*(each.total(x) for each, x in zip((d_q, *d_keys), local, strict=True)), sink_gradient]

    def _fetch(self, number: int, k: Array, v: Array) -> _InFlight | None:
        if number == len(self._plan.rounds):
            return None
        framework, each = self._framework, self._plan.rounds[number]
        travelling = [k] if self._options.shared_values else [k, v]
        sent = [framework.take(framework.swapped(x, 1), 0, each.sent) for x in travelling]
        return _InFlight(framework, self._peers, sent, each.sent_counts, each.received_counts)

    @staticmethod
    def _keys_and_values(fetched: Sequence[Array], v: Array) -> Sequence[Array]:
        return fetched if len(fetched) == 2 else (fetched[0], fetched[0][..., : v.shape[3]])

    def _rows(self, stage: Stage, x: Array | None, axis: int = 1) -> Array:
        return x if stage.rows is None or x is None else self._framework.take(x, axis, stage.rows)

    def _inputs(self, *operands: Array, stage: Stage, beside_transfers: bool) -> tuple[object, ...]:
        q, k, v, sink = operands
        spare = self._peers.multiprocessors if beside_transfers else 0
        return *self._options.inputs(q, k, v, sink, stage.mask), spare, stage.most_queries_per_key

    def _attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        sink: Array | None,
        stage: Stage,
        wide_dtype: object,
        beside: _InFlight | None,
    ) -> tuple[Array, Array]:
        framework, native = self._framework, self._framework.library()
        inputs = self._inputs(q, k, v, sink, stage=stage, beside_transfers=beside is not None)
        batch, queries, heads, _ = q.shape
        out = framework.empty([batch, queries, heads, v.shape[3]], q.dtype)
        lse = framework.empty([batch, heads, queries], wide_dtype)
        workspace = framework.empty([native.stage_forward_workspace(*inputs)], "uint8")
        native.stage_forward(*inputs, out, lse, None, workspace)
        return out, lse

    def _differentiate(
        self,
        q: Array,
        k: Array,
        v: Array,
        sink: Array | None,
        stage: Stage,
        rows: Sequence[Array],
        *,
        d_sink: bool = False,
    ) -> list[Array]:
        """`rows` are out, lse and their gradients: those over all keys, which give each part its share."""
        framework, native = self._framework, self._framework.library()
        inputs = self._inputs(q, k, v, sink, stage=stage, beside_transfers=bool(self._plan.rounds))
        gradients = [framework.empty(x.shape, x.dtype) for x in (q, k, v)]
        gradients.append(framework.empty([q.shape[2]], rows[1].dtype) if d_sink else None)
        arguments = *rows, *gradients, framework.is_deterministic()
        workspace = framework.empty([native.stage_backward_workspace(*inputs, *arguments)], "uint8")
        native.stage_backward(*inputs, *arguments, workspace)
        return gradients
