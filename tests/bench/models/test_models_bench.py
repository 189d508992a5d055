"""`tilesieve bench models` on its CPU cases, and as much of the GPU's arrangements as a CPU can run."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask

import tilesieve
from bench.harness import rows, run_without_a_gpu, use_cases
from bench.test_bench_page import rendered
from tilesieve.bench._models import measure, parts, run, tiled_flex
from tilesieve.bench._models.cases import cases
from tilesieve.bench._models.workload import as_written
from tilesieve.bench._neighborhood.cases import Case as Window
from tilesieve.cli import main

COMPLETE = Path("benchmarks/results/models-cpu.json")
PARTIAL = Path("benchmarks/results/models-cpu.partial.json")
CASES = cases()
ON_CPU = ["cpu-train", "cpu-dit", "cpu-decode"]


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, tmp_path):
    run_without_a_gpu(monkeypatch, tmp_path)
    monkeypatch.setattr(measure, "time_in_turn", partial(measure.time_in_turn, milliseconds_each=0))


def test_a_complete_run_is_published_and_reaches_the_page():
    assert main(["bench", "models"]) == 0
    timed = {name: list(row["timings"]) for name, row in rows(COMPLETE).items()}
    assert timed == {name: ["tilesieve", "eager"] for name in ON_CPU}
    assert main(["bench", "report"]) == 0
    assert re.search(
        r"`cpu-decode` +\| [\d.]+ +\| - +\| PyTorch eager", Path("docs/performance.md").read_text()
    )


@pytest.mark.parametrize(
    ("case", "operator"),
    list(zip(ON_CPU, ["attention", "neighborhood_attention", "decode_attention"], strict=True)),
)
def test_a_wrong_attention_fails_the_run(monkeypatch, case, operator):
    monkeypatch.setattr(tilesieve, operator, partial(getattr(tilesieve, operator), scale=0.15))
    assert main(["bench", "models", "--cases", case]) == 1
    row = rows(PARTIAL)[case]
    assert (row["correct"], row["failures"]) == (False, {})


def test_a_failing_arrangement_or_case_loses_no_other(monkeypatch):
    broken = replace(CASES["cpu-decode"], name="broken", head_size=3)
    use_cases(monkeypatch, run, broken, replace(CASES["cpu-train"], peers=("cudnn", "eager")))
    assert main(["bench", "models"]) == 1
    first, second = rows(PARTIAL).values()
    assert (first["timings"], list(first["failures"])) == ({}, ["tilesieve"])
    assert (list(second["timings"]), list(second["failures"])) == (["tilesieve", "eager"], ["cudnn"])


def test_a_training_step_moves_every_parameter_and_keeps_no_gradient():
    model = measure.workload_of(CASES["cpu-train"])
    before = [each.clone() for each in model.parameters()]
    model.contender("tilesieve", as_written).step()
    assert not any(map(torch.equal, before, model.parameters()))
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((case, "tilesieve") for case in ON_CPU),
        ("cpu-train", "flash"),
        ("cpu-dit", "flex"),
        ("cpu-decode", "flash"),
    ],
)
def test_all_layers_share_one_whole_graph(case, name):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    workload = measure.workload_of(CASES[case])
    compile_layer = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    results = workload.contender(name, compile_layer).results()
    assert measure.difference(results, workload.reference()) < measure.TOLERANCE
    assert len(graphs) == 1


@pytest.mark.parametrize("case", ["cpu-train", "cpu-decode"])
def test_one_back_end_never_runs_the_graph_of_another(monkeypatch, case):
    monkeypatch.setitem(parts.BACKENDS, "cudnn", SDPBackend.MATH)
    graphs = []
    compile_layer = partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    workload = measure.workload_of(CASES[case])
    for name in ("flash", "cudnn"):
        workload.contender(name, compile_layer).results()
    assert len(graphs) == 2


@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 8, 8)])
def test_the_blocks_classified_by_axis_are_pytorchs_own(stride):
    window = Window("", 1, 1, 8, (4, 16, 24), (3, 16, 15), stride, device="cpu")
    actual, order = tiled_flex.block_mask(window), tiled_flex.box_order(window)
    visible, index = window.visible(order[:, None], order), torch.arange(window.tokens)
    expected = create_block_mask(lambda b, h, q, k: visible[q, k], 1, 1, window.tokens, window.tokens, "cpu")
    torch.testing.assert_close(actual.as_tuple()[:-1], expected.as_tuple()[:-1], check_stride=True)
    assert actual.kv_num_blocks.any()
    assert actual.full_kv_num_blocks.any()
    assert torch.equal(actual.mask_mod(0, 0, index[:, None], index), visible)


def test_the_page_names_the_fastest_stock_arrangement(tmp_path):
    """The figures are invented."""
    times = {"tilesieve": 4, "flex": 9, "varlen": 6, "uncompiled": 5}
    row = {
        "case": "llama-train",
        "group": "training",
        "shape": {"device": "cuda", "dtype": "bfloat16"},
        "flops": {"step": 10**12},
        "bytes": {"step": 10**9},
        "timings": {name: {"step": {"median": time}} for name, time in times.items()},
        "peaks": {name: 100 * time * 2**20 for name, time in times.items()},
        "errors": dict.fromkeys(times, 0.01),
        "failures": {},
        "correct": True,
    }
    page = rendered(tmp_path, "models", [row])["performance.md"]
    assert "| `llama-train` | 4.000 | 400 | varlen_attn | 6.000 | 600 | 1.50x |" in page
