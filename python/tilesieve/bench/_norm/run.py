"""`tilesieve bench norm`."""

from collections.abc import Collection, Iterator
from pathlib import Path

from tilesieve.bench._machine import describe
from tilesieve.bench._norm.ahead import compile_ahead
from tilesieve.bench._norm.cases import cases
from tilesieve.bench._norm.measure import PEERS, measure
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import collecting_between, compiling, record, select, select_peers


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    machine = describe()
    peers = (
        select_peers(PEERS, ["all"]) - {"compiled"} if peer_names is None else select_peers(PEERS, peer_names)
    )
    chosen, complete = select(cases(), patterns, peers, machine)

    def rows() -> Iterator[Row]:
        with compiling():
            compile_ahead(chosen, peers)
        print("Case; forward / backward: TB/s, share of a copy and speed-ups; worst error", flush=True)
        yield from collecting_between(lambda case: measure(case, peers), chosen)

    return record(Results(family="norm", machine=machine, rows=[]), rows(), output, complete=complete)
