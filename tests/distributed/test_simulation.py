"""`tilesieve bench parallel`."""

import json
from unittest import mock

from tilesieve.bench._parallel import report, run
from tilesieve.bench._parallel.cases import cases
from tilesieve.bench._parallel.simulation import Simulation
from tilesieve.cli import main

CASE = "causal-2x1k-cpu"


def test_the_command_records_each_split_and_its_bytes(tmp_path):
    assert main(["bench", "parallel", "--cases", CASE, "--output", str(tmp_path / "rows.json")]) == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    token = 2 * 128 * 4
    assert row["bytes"]["all_gather"] == 1024 * token
    assert (row["bytes"]["contiguous"], row["bytes"]["zigzag"]) == (512 * token, 768 * token)
    assert "50.0%" in report.details([row])[-1]

    row["group"] = "judged"
    row["timings"]["tilesieve"] = {"slowest": {"median": 1.06}, "mean": {"median": 1}}
    assert "1.060 (misses the floor)" in report.summary([row])[-1]


def test_wrong_keys_are_noticed():
    fetched = Simulation._fetched
    with mock.patch.object(Simulation, "_fetched", lambda *arguments: (x // 2 for x in fetched(*arguments))):
        assert not run.measure(cases()[CASE])["correct"]
