"""`tilesieve bench merge`. The figures in this file are invented."""

import json
import re
from pathlib import Path

import pytest

from bench.harness import rows
from bench.test_bench_page import MACHINE, row, write
from tilesieve.cli import main

PUBLISHED = Path("benchmarks/results/attention-card.json")
FLEX = {"flex": (4, 4)}


@pytest.fixture(autouse=True)
def published(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    PUBLISHED.parent.mkdir(parents=True)
    write(PUBLISHED, row("first", "sparse", (1, 1), FLEX), row("second", "sparse", (1, 1), FLEX))


def merge(*later_rows, **machine):
    run = {"family": "attention", "machine": MACHINE | {"date": "2001-02-03"} | machine, "rows": later_rows}
    Path("later.json").write_text(json.dumps(run))
    return main(["bench", "merge", "later.json"])


def test_rows_are_replaced_in_place_or_added_and_the_page_dates_them():
    assert merge(row("third", "sparse", (3, 3)), row("first", "sparse", (2, 2), FLEX)) == 0
    times = [
        (name, each["timings"]["tilesieve"]["forward"]["median"]) for name, each in rows(PUBLISHED).items()
    ]
    assert times == [("first", 2), ("second", 1), ("third", 3)]
    assert main(["bench", "report"]) == 0
    page = re.sub(r"\s+", " ", Path("docs/performance.md").read_text())
    assert re.search(r"Measured on 2000-01-01 .*\. Measured on 2001-02-03 .* gave `first`, `third`\.", page)


@pytest.mark.parametrize(
    ("later", "machine", "message"),
    [
        (row("third", "sparse", (2, 2), correct=False), {}, "wrong result in third"),
        (row("second", "sparse", (2, 2)), {}, "second without flex"),
        (row("third", "sparse", (2, 2)), {"gpu": "Other"}, "no benchmarks/results/attention-other.json"),
    ],
)
def test_a_run_that_would_make_the_page_worse_changes_nothing(capsys, later, machine, message):
    before = PUBLISHED.read_text()
    assert merge(row("first", "sparse", (2, 2), FLEX), later, **machine) == 1
    assert message in capsys.readouterr().err
    assert PUBLISHED.read_text() == before


def test_other_json_is_refused(capsys):
    Path("other.json").write_text("[]")
    assert main(["bench", "merge", "other.json"]) == 1
    assert "other.json is not a result file" in capsys.readouterr().err
