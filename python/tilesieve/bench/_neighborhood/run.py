"""`tilesieve bench neighborhood`."""

from collections.abc import Collection, Iterator
from pathlib import Path

from tilesieve.bench._machine import describe
from tilesieve.bench._neighborhood.ahead import compile_ahead
from tilesieve.bench._neighborhood.cases import cases
from tilesieve.bench._neighborhood.measure import PEERS, measure
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import compiling, record, select, select_peers


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    results = Results(family="neighborhood", machine=describe(), rows=[])
    peers = select_peers(PEERS, PEERS if peer_names is None else peer_names)
    chosen, complete = select(cases(), patterns, peers, results["machine"])

    def rows() -> Iterator[Row]:
        with compiling():
            compile_ahead([case for case in chosen if case.device == "cuda"])
        print("Case; forward, then backward: ms (TFLOP/s) and ratio; error against float64", flush=True)
        yield from (measure(case, peers) for case in chosen)

    return record(results, rows(), output, complete=complete)
