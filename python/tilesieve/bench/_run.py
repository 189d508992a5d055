"""The loop that every family's benchmark shares: choose cases, measure, print and save."""

import sys
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from tilesieve.bench._results import OURS, Results, Row, complete_path, partial_path, save
from tilesieve.bench._summary import peers_timed, speedup, time_text


def select(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Keep the names that match any shell-style pattern, refusing a pattern that matches none."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"--cases {pattern!r} matches no case that this machine runs; choose from {', '.join(names)}"
            )
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _line(row: Row) -> str:
    cells = [f"{row['case']:26}"]
    for phase in row["flops"]:
        ratios = " ".join(f"{peer} {speedup(row, peer, phase):.2f}x" for peer in peers_timed(row))
        cells.append(f"{time_text(row, OURS, phase):>16} {ratios:24}")
    cells.append(f"{max(row['errors'].values()):.1e}")
    notes = [f"  {peer} failed: {reason}" for peer, reason in row["failures"].items()]
    if not row["correct"]:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in row["errors"].items())
        notes.append(f"  WRONG RESULT: {errors}")
    return "\n".join([" ".join(cells), *notes])


def record(results: Results, rows: Iterable[Row], output: Path | None, *, complete: bool) -> bool:
    """Print and save each row as it is measured, and return whether all were correct.

    Without `output`, rows go to the partial file. That replaces the published one only at the end
    of a `complete` run with no wrong result.
    """
    path = output or partial_path(results)
    save(results, path)  # a path that cannot be written should fail before any time is spent
    for row in rows:
        results["rows"].append(row)
        save(results, path)
        print(_line(row), flush=True)

    wrong = [row["case"] for row in results["rows"] if not row["correct"]]
    if wrong:
        print(f"wrong results in {', '.join(wrong)}", file=sys.stderr)
    elif complete and output is None:
        path = path.replace(complete_path(results))
    print(f"The results are in {path}")
    return not wrong
