"""The loop that every family's benchmark shares: choose cases, measure, print and save."""

import gc
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol, TypeVar

from tilesieve.bench._optional import absent_peers
from tilesieve.bench._page import FAMILIES
from tilesieve.bench._results import Machine, Results, Row, complete_path, partial_path, save


class _Case(Protocol):
    @property
    def device(self) -> str: ...
    @property
    def peers(self) -> tuple[str, ...]: ...


Case = TypeVar("Case", bound=_Case)


def select(
    cases: Mapping[str, Case], patterns: Collection[str], peers: set[str], machine: Machine
) -> tuple[list[Case], bool]:
    """Return the cases that match any shell-style pattern, and whether they make a complete run."""
    print(machine["gpu"] or "There is no Hopper GPU here, so only the CPU cases can run.", flush=True)
    names = [name for name, case in cases.items() if machine["gpu"] or case.device == "cpu"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"--cases {pattern!r} matches no case that this machine runs; choose from {', '.join(names)}"
            )
    chosen = [cases[name] for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
    enough = peers.union(absent_peers())
    return chosen, len(chosen) == len(names) and all(enough.issuperset(case.peers) for case in chosen)


def select_peers(known: Collection[str], names: Collection[str]) -> set[str]:
    """Spell out `all`, and refuse a name that is not known or not installed."""
    absent = absent_peers()
    for name in names:
        if name not in known and name != "all":
            raise ValueError(f"--peers names {name!r}, but the peers are {', '.join(known)}, or all")
        if name in absent:
            raise ValueError(f"--peers names {name!r}, but {absent[name]}")
    return set(known if "all" in names else names).difference(absent)


def collecting_between(measure: Callable[[Case], Row], cases: Iterable[Case]) -> Iterator[Row]:
    """Measure each case. A traceback or the compiler may hold gigabytes of the last one in a cycle."""
    gc.freeze()  # so that collections need not walk through PyTorch's own objects
    try:
        for case in cases:
            yield measure(case)
            gc.collect()
    finally:
        gc.unfreeze()


def _notes(row: Row) -> list[str]:
    notes = [f"  {peer} failed: {reason}" for peer, reason in row["failures"].items()]
    if not row["correct"]:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in row["errors"].items())
        notes.append(f"  WRONG RESULT: {errors}")
    return notes


@contextmanager
def compiling() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"Compiling took {time.perf_counter() - start:.0f} s.")


def record(results: Results, rows: Iterable[Row], output: Path | None, *, complete: bool) -> bool:
    """Print and save each row as it is measured, then a summary, and return whether all were correct.

    Without `output`, rows go to the partial file. That replaces the published one only at the end
    of a `complete` run with no wrong result.
    """
    report = FAMILIES[results["family"]]
    path = output or partial_path(results)
    save(results, path)  # a path that cannot be written should fail before any time is spent
    for row in rows:
        results["rows"].append(row)
        save(results, path)
        print(report.line(row), *_notes(row), sep="\n", flush=True)

    wrong = [row["case"] for row in results["rows"] if not row["correct"]]
    if wrong:
        print(f"wrong results in {', '.join(wrong)}", file=sys.stderr)
    elif complete and output is None:
        path = path.replace(complete_path(results))
    print(f"The results are in {path}", *report.summary(results["rows"]), sep="\n\n")
    return not wrong
