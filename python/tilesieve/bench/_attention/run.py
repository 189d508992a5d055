"""`tilesieve bench attention`."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path

from tilesieve.bench._attention.ahead import compile_ahead
from tilesieve.bench._attention.cases import cases
from tilesieve.bench._attention.contenders import PEERS
from tilesieve.bench._attention.measure import measure
from tilesieve.bench._attention.report import summary
from tilesieve.bench._machine import describe
from tilesieve.bench._results import Results, Row
from tilesieve.bench._run import record, select


def _choose_peers(names: Collection[str] | None) -> set[str]:
    if names is None:
        return PEERS.keys() - {"flex"}  # the one that needs compiling
    for name in names:
        if name not in PEERS and name != "all":
            raise ValueError(f"--peers names {name!r}, but the peers are {', '.join(PEERS)}, or all")
    return set(PEERS if "all" in names else names)


def run(patterns: Collection[str], peer_names: Collection[str] | None, output: Path | None) -> bool:
    """Returns whether every result of ours was right."""
    machine, peers = describe(), _choose_peers(peer_names)
    print(machine["gpu"] or "There is no Hopper GPU here, so only the CPU case can run.", flush=True)
    runnable = {name: case for name, case in cases().items() if machine["gpu"] or case.device == "cpu"}
    chosen = [runnable[name] for name in select(runnable, patterns)]
    complete = len(chosen) == len(runnable) and all(peers.issuperset(case.peers) for case in chosen)

    def rows() -> Iterator[Row]:
        start = time.perf_counter()
        compile_ahead(chosen, flex="flex" in peers)
        print(f"Compiling took {time.perf_counter() - start:.0f} s.")
        print("Case; forward, then backward: ms (TFLOP/s) and speed-ups; error against float64", flush=True)
        yield from (measure(case, peers) for case in chosen)

    results = Results(family="attention", machine=machine, rows=[])
    correct = record(results, rows(), output, complete=complete)
    for paragraph in summary(results["rows"]):
        print(f"\n{paragraph}")
    return correct
