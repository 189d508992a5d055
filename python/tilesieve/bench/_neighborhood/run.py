"""`tilesieve bench neighborhood`."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path

from tilesieve.bench._machine import describe
from tilesieve.bench._neighborhood.ahead import compile_ahead
from tilesieve.bench._neighborhood.cases import cases
from tilesieve.bench._neighborhood.measure import PEERS, measure
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import record, select, select_peers


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    results = Results(family="neighborhood", machine=describe(), rows=[])
    peers = select_peers(PEERS, PEERS if peer_names is None else peer_names)
    chosen, complete = select(cases(), patterns, peers, results["machine"])

    def rows() -> Iterator[Row]:
        start = time.perf_counter()
        compile_ahead([case for case in chosen if case.device == "cuda"])
        print(f"Compiling took {time.perf_counter() - start:.0f} s.")
        print("Case; forward, then backward: ms (TFLOP/s) and ratio; error against float64", flush=True)
        yield from (measure(case, peers) for case in chosen)

    return record(results, rows(), output, complete=complete)
