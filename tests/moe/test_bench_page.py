"""The experts' part of the performance page. The figures here are invented, to make the arithmetic plain."""

import json
import re
from xml.etree import ElementTree

import pytest

from tilesieve.bench._page import render

MACHINE = {"date": "2000-01-01", "gpu": "Card", "cpu": "Chip", "cpu_threads": 4, "versions": {"CUDA": "1"}}


def row(model, tokens, failures=(), **microseconds):
    """Times are (layer, products). A copy would read the active weights, 33 MB, in 10 microseconds."""
    shape = {"hidden": 1000, "inner": 8000, "active_experts": 4, "busiest_expert": 7}
    phases = ("layer", "products")
    return {
        "case": f"{model}-{tokens}",
        "group": model,
        "shape": {"device": "cuda", "tokens": tokens, **shape},
        "flops": dict.fromkeys(phases, 10**9),
        "timings": {
            name.replace("_", "-"): {p: {"median": t / 1e3} for p, t in zip(phases, times, strict=True) if t}
            for name, times in microseconds.items()
        },
        "failures": dict(failures),
        "errors": {name.replace("_", "-"): 1e-3 for name in microseconds},
        "correct": True,
        "memory": {"peak": 2**30, "scratch": 2**21},
        "copy_bandwidth": 3.3e12,
    }


@pytest.fixture
def files(tmp_path):
    rows = [
        row("qwen3-30b", 1, w4a4=(10, 5), w4a16=(9, 5), bf16=(90, 60), w4a4_warp=(21, 17)),
        row("kimi-ep8", 1, {"bf16": "OSError: broken"}, w4a4=(40, 5), w4a16=(16, 5)),
        row("qwen3-30b", 16, w4a4=(25, 20), w4a16=(20, 12.5), bf16=(150, 100)),
        row("kimi-ep8", 8192, w4a4=(100, 80), w4a16=(80, 50), bf16=(200, 100), fp8=(None, 60)),
    ]
    (tmp_path / "card.json").write_text(json.dumps({"family": "moe", "machine": MACHINE, "rows": rows}))
    return render(tmp_path)


@pytest.fixture
def page(files):
    return re.sub(r"\s+", " ", files["performance.md"])


@pytest.mark.parametrize(
    "cells",
    [
        "of copy bandwidth | W4A4 | 65% | 90% | 50% | 50% (misses the floor) | `qwen3-30b-16` |",
        "of copy bandwidth | W4A16 | 65% | 90% | 80% | 80% | `qwen3-30b-16` |",
        "whole layer over the bf16 GEMMs | W4A4 | 3.50x | 5.50x | 4.00x | 4.00x |",
        "Qwen and Kimi | W4A4 | 35.0 µs | 15.0 µs | 20.0 µs | 40.0 µs (misses the floor) | `kimi-ep8-1` |",
        "Qwen and Kimi | W4A16 | 35.0 µs | 15.0 µs | 12.0 µs | 16.0 µs | `kimi-ep8-1` |",
        "GEMMs over the bf16 GEMMs | W4A4 | 1.40x | 2.20x | 1.25x | 1.25x (misses the floor) |",
        "whole layer over the bf16 layer | W4A16 | 1.40x | 2.20x | 2.50x | 2.50x |",
    ],
)
def test_each_mode_stands_beside_its_floor_and_goal(page, cells):
    assert cells in page


def test_every_time_is_listed(page):
    assert "| `qwen3-30b-1` | W4A4 | 10.0 | 90.0 | 9.00x | 6.00x | 21.0 |" in page
    assert "| `kimi-ep8-1` | W4A16 | 16.0 | - | - | - | - |" in page
    assert "| `kimi-ep8-8192` | W4A4 | 80.0 | 100.0 | 1.25x | 60.0 | 0.75x (slower) | 12 | 12% | - |" in page
    assert "| `kimi-ep8-8192` | 4 | 7 | 31.5 | 1024.0 | 2.0 |" in page


def test_losses_and_failed_peers_have_sections_of_their_own(page):
    assert "| `kimi-ep8-8192` | W4A4 | Two GEMMs | PyTorch FP8 | 0.75x | ### Peers that failed" in page
    assert "PyTorch bf16 in `kimi-ep8-1`: OSError: broken" in page


def test_the_chart_sets_the_slower_mode_against_the_fastest_peer(files):
    texts = [text.text for text in ElementTree.fromstring(files["performance-card.svg"]).findall("{*}text")]
    ratios = [text for text in texts if re.fullmatch(r"[\d.]+x", text)]
    assert ratios == ["9.00x", "6.00x", "2.00x", "12.00x", "5.00x", "0.75x"]
