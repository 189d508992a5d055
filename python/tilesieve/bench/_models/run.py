"""`tilesieve bench models`."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from tilesieve.bench._machine import describe
from tilesieve.bench._models.ahead import compile_ahead
from tilesieve.bench._models.cases import cases
from tilesieve.bench._models.measure import PEERS, measure
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import collecting_between, compiling, record, select, select_peers


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    machine, peers = describe(), select_peers(PEERS, PEERS if peer_names is None else peer_names)
    chosen, complete = select(cases(), patterns, peers, machine)

    def rows() -> Iterator[Row]:
        with compiling():
            compile_ahead(chosen, peers)
        print("Case; each arrangement's ms, and its difference from eager PyTorch", flush=True)
        yield from collecting_between(partial(measure, peers=peers), chosen)

    return record(Results(family="models", machine=machine, rows=[]), rows(), output, complete=complete)
