"""The page's section. The figures in this file are invented, to make the arithmetic plain."""

import re

import pytest

from bench.test_bench_page import rendered, row
from tilesieve.bench._norm.report import line


def norm_row(*arguments, **fields):
    """A copy would take 1 ms forward and 1.5 ms backward."""
    moved = {"forward": 2 * 10**9, "backward": 3 * 10**9}
    return row(*arguments, bytes=moved, copy_bandwidth=2e12, errors={"out": 1e-3, "d_x": 2e-3}, **fields)


def call_times(*microseconds):
    phases = ("host_no_grad", "host_grad", "host_both", "forward", "backward")
    return {phase: {"median": time / 1e3} for phase, time in zip(phases, microseconds, strict=True)}


CALLS = {"tilesieve": call_times(9, 20, 70, 2, 4), "rms_norm": call_times(8, 10, 60, 3, 5)}
ROWS = [
    norm_row("fast", "bandwidth", (1, 1.875), {"compiled": (1, 3.75), "eager": (4, 6)}),
    norm_row("slow", "bandwidth", (1.25, 2), {"compiled": (1, 1.9)}, failures={"eager": "OSError: broken"}),
    norm_row("alone", "bandwidth", (1.125, 1.6)),
    norm_row("wide", "cluster", (2, 1.5), {"compiled": (1, 3)}),
    norm_row("one", "call", (0, 0), timings=CALLS),
]


@pytest.fixture
def files(tmp_path):
    return rendered(tmp_path, "norm", ROWS)


@pytest.mark.parametrize(
    "cells",
    [
        "`fast` | 100.0% (reaches the goal) | 1.00x | 80.0% | 2.00x (reaches the goal)",
        "`slow` | 80.0% (misses the floor) | 0.80x (misses the floor) | 75.0% (misses the floor) | 0.95x",
        "`alone` | 88.9% | - | 93.8% (reaches the goal) | -",
        "`wide` | 50.0% | 0.50x | 100.0% | 2.00x",
        "`one` | 9.0 / 8.0 | 20.0 / 10.0 | 70.0 / 60.0 | 2.0 / 3.0 | 4.0 / 5.0",
        "`fast` | 1.875 (1.6) | 80% memory | 3.750 (0.8) | 2.00x | 6.000 (0.5) | 3.20x",
        "`slow` | backward | torch.compile | 0.95x",
        "bfloat16 | 1.0e-03 | 2.0e-03",
    ],
)
def test_the_tables_hold(files, cells):
    assert f"| {cells} |" in files["performance.md"]


def test_a_failed_peer_is_named(files):
    assert "PyTorch eager in `slow`: OSError: broken" in files["performance.md"]


def test_the_method_and_the_commands_are_those_of_the_families_measured(files):
    page = files["performance.md"]
    assert [text in page for text in ("### Norms", "bench norm", "### Experts", "bench moe")] == [1, 1, 0, 0]


def test_the_chart_compares_with_the_fastest_peer(files):
    ratios = re.findall(r">([\d.]+x)<", files["performance-card.svg"])
    assert ratios == ["1.00x", "0.80x", "0.50x", "2.00x", "0.95x", "2.00x"]


def test_a_run_prints_bandwidth_shares_and_speed_ups():
    expected = "fast 2/1.6 100.0%/80.0% compiled 1.00x/2.00x eager 4.00x/3.20x 2.0e-03"
    assert " ".join(line(ROWS[0]).split()) == expected
