"""The performance page. The figures in this file are invented, to make the arithmetic plain."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tilesieve.bench._page import render
from tilesieve.cli import main

ROOT = Path(__file__).parents[2]
MACHINE = {"date": "2000-01-01", "gpu": "Card", "cpu": "Chip", "cpu_threads": 4, "versions": {"CUDA": "1"}}


def row(case, group, ours, peers=(), **fields):
    """Times are (forward, backward) in milliseconds; each pass is 1 TFLOP."""
    return {
        "case": case,
        "group": group,
        "shape": {
            "device": "cuda",
            "dtype": "bfloat16",
            "tokens": 2**20,
            "batch": 1,
            "heads": 1,
            "head_size": 128,
        },
        "flops": {"forward": 10**12, "backward": 10**12},
        "timings": {
            name: {"forward": {"median": forward}, "backward": {"median": backward}}
            for name, (forward, backward) in {"tilesieve": ours, **dict(peers)}.items()
        },
        "failures": {},
        "errors": {"out": 1e-3, "lse": 2e-3, "d_q": 3e-3, "d_k": 4e-3, "d_v": 5e-3},
        "correct": True,
        "memory": None,
        "yardstick": None,
        **fields,
    }


def write(path, *rows, family="attention"):
    path.write_text(json.dumps({"family": family, "machine": MACHINE, "rows": rows}))


def rendered(folder, family, rows):
    """The page and its chart, without the spaces that line tables up."""
    write(folder / "card.json", *rows, family=family)
    return {name: re.sub(r"\s+", " ", text) for name, text in render(folder).items()}


@pytest.fixture
def files(tmp_path):
    write(
        tmp_path / "card.json",
        row("causal_document-32k", "sparse", (2, 4), {"flex": (4, 2), "varlen": (3, 8)}),
        row("document-8k", "sparse", (2, 4), {"flex": (16, 32)}, failures={"varlen": "OSError: broken"}),
        row(
            "gqa-30001",
            "gqa",
            (2.5, 2),
            yardstick={
                "case": "causal_document-32k",
                "flops": {"forward": 2 * 10**12, "backward": 2 * 10**12},
                "timings": {"forward": {"median": 4}, "backward": {"median": 8}},
            },
        ),
        row("memory-1m", "memory", (2, 2), memory={"peak": 5 * 2**30, "scratch": 2**30}),
    )
    write(tmp_path / "card.partial.json", row("unfinished", "sparse", (1, 1)))
    return render(tmp_path)


@pytest.fixture
def page(files):
    return re.sub(r"\s+", " ", files["performance.md"])


def test_the_committed_page_matches_the_committed_results():
    committed = {path.name: path.read_text() for path in (ROOT / "docs").glob("performance*")}
    assert committed == render(ROOT / "benchmarks/results"), "run `tilesieve bench report`"


def test_the_summary_has_geometric_means_and_worst_cases(page):
    assert "| Sparse masks | FlexAttention | 2 | 4.00x | 2.00x | 2.00x | 0.50x (slower) |" in page
    assert "| Sparse masks | varlen_attn | 1 | 1.50x | 1.50x | 2.00x | 2.00x |" in page
    assert "0.80x the TFLOP/s of `causal_document-32k` forward, and 2.00x backward" in page
    assert "| 1048576 | 5120 | 1024 | 1024 |" in page


def test_every_time_is_listed_with_its_throughput(page):
    assert "| `document-8k` | 2.000 (500) | - | FlexAttention | 16.000 (62.5) | 8.00x |" in page
    assert "| `gqa-30001` | 2.500 (400) | - | | | |" in page


def test_losses_and_failed_peers_have_sections_of_their_own(page):
    assert "| `causal_document-32k` | backward | FlexAttention | 0.50x | ### Peers that failed" in page
    assert "varlen_attn in `document-8k`: OSError: broken" in page


def test_partial_runs_are_left_out(page):
    assert "unfinished" not in page


def test_the_chart_compares_with_the_fastest_peer_and_colours_a_loss(files, page):
    assert "](performance-card.svg)" in page
    texts = ElementTree.fromstring(files["performance-card.svg"]).findall("{*}text")
    colours = {text.text: text.get("fill") for text in texts if re.fullmatch(r"[\d.]+x", text.text)}
    assert list(colours) == ["1.50x", "8.00x", "0.50x"]
    assert colours["0.50x"] != colours["1.50x"] == colours["8.00x"]


def test_wrong_results_are_not_published(tmp_path):
    write(tmp_path / "card.json", row("full-8k", "dense", (1, 1), correct=False))
    with pytest.raises(ValueError, match=r"card\.json has wrong results in full-8k"):
        render(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "card.json").write_text('{"family": ')
    with pytest.raises(ValueError, match=r"card\.json is not JSON"):
        render(tmp_path)


def test_the_report_writes_nothing_outside_a_repository(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "report"]) == 1
    assert "no benchmarks/results here" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
