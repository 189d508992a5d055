"""The page's section. The figures in this file are invented, to make the arithmetic plain."""

import pytest

from bench.test_bench_page import rendered, row
from tilesieve.bench._neighborhood.report import line

YARDSTICK = {
    "case": "hunyuan-na",
    "flops": {"forward": 2 * 10**12, "backward": 2 * 10**12},
    "timings": {"forward": {"median": 3}, "backward": {"median": 9}},
}
CUDNN = {"cudnn": {"forward": {"median": 7.55}, "backward": {"median": 41.28}}}
ROWS = [
    row("card-full-8k", "card", (0, 0), timings=CUDNN, errors={}),
    row("flux-na", "recorded", (8.75, 62.1), memory={"peak": 4100, "scratch": 100}),
    row("joint-21x30x52", "joint", (2, 5), yardstick=YARDSTICK),
    row("warp-full-8k", "warp", (10, 10), {"flash": (9, 8)}),
    row("warp-causal-8k", "warp", (10, 10), failures={"flash": "OSError: broken"}),
]


@pytest.fixture
def files(tmp_path):
    return rendered(tmp_path, "neighborhood", ROWS)


@pytest.mark.parametrize(
    "cells",
    [
        "`flux-na` | NATTEN, recorded | 2.00x (reaches the goal) | 1.35x / 1.8x | 1.00x (misses the floor)",
        "`joint-21x30x52` | `hunyuan-na` | 0.75x (misses the floor) | 0.8x | 0.90x | 0.8x",
        "`warp-full-8k` | FlashAttention-2 | 0.90x | 0.85x / 1x | 0.80x (misses the floor)",
        "`card-full-8k` | backward | 41.28 | 20.64 | 0.50x",
        "`flux-na` | 100 | 10.0%",
        "`flux-na` | 8.750 (114) | - | NATTEN, recorded | 17.500 (57.1) | 2.00x",
        "`warp-causal-8k` | 10.000 (100) | - | | |",
    ],
)
def test_the_tables_hold(files, cells):
    assert f"| {cells} |" in files["performance.md"]


def test_the_chart_labels_natten_as_recorded(files):
    assert all(text in files["performance-card.svg"] for text in ("NATTEN, recorded", "flux-na", "2.00x"))


def test_a_run_prints_what_each_ratio_is_against():
    assert [" ".join(line(each).split()) for each in ROWS[:2]] == [
        "card-full-8k 7.550 (132) 1.00x 41.280 (24.2) 0.50x against cuDNN, recorded",
        "flux-na 8.750 (114) 2.00x 62.100 (16.1) 1.00x 5.0e-03 against NATTEN, recorded",
    ]
