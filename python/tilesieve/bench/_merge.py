"""Puts the rows of a run of some cases into the published results, which keep their other rows."""

from pathlib import Path

from tilesieve.bench._results import Row, complete_path, load, save


def _contenders(row: Row) -> set[str]:
    return {*row["timings"], *row["failures"]}


def merge(path: Path) -> Path:
    """Return the file that was changed. Each new row remembers when, and with what, it was measured."""
    run = load(path)
    target = complete_path(run)
    if not target.is_file():
        raise FileNotFoundError(f"there is no {target} to merge into; run every case beside every peer first")
    published = load(target)
    rows = {row["case"]: row for row in published["rows"]}
    for row in run["rows"]:
        name = row["case"]
        if not row["correct"]:
            raise ValueError(f"{path} has a wrong result in {name}; run it again")
        if missing := _contenders(rows.get(name, row)) - _contenders(row):
            raise ValueError(
                f"{path} has {name} without {', '.join(sorted(missing))}; run it with --peers all"
            )
        row.setdefault("machine", run["machine"])
        rows[name] = row
    published["rows"] = list(rows.values())
    save(published, target)
    return target
