"""`tilesieve bench moe`."""

from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

from tilesieve.bench._machine import describe
from tilesieve.bench._moe.cases import cases
from tilesieve.bench._moe.measure import CONTENDERS, measure
from tilesieve.bench._moe.ours import compile_ahead
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import compiling, record, select, select_peers

_PEERS = dict.fromkeys(entry.peer for entry in CONTENDERS.values() if entry.peer)


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    machine, peers = describe(), select_peers(_PEERS, _PEERS if peer_names is None else peer_names)
    chosen, complete = select(cases(), patterns, peers, machine)

    def rows() -> Iterator[Row]:
        with compiling():
            compile_ahead(chosen)
        print("Case; microseconds for the whole layer / for its two GEMMs", flush=True)
        for model, members in groupby(chosen, lambda case: case.model):
            weights = Weights(model)
            yield from (measure(case, weights, peers) for case in members)

    return record(Results(family="moe", machine=machine, rows=[]), rows(), output, complete=complete)
