"""`tilesieve bench norm`, end to end on small cases."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tilesieve
from bench.harness import rows, run_without_a_gpu, use_cases
from tilesieve.bench._norm import compiled, host, measure, operators, run
from tilesieve.bench._norm.cases import Case
from tilesieve.cli import main

COMPLETE = Path("benchmarks/results/norm-cpu.json")
PARTIAL = Path("benchmarks/results/norm-cpu.partial.json")
RMS = Case("rms", 20, 64, "cpu", dtype=torch.float32, device="cpu")
GATED = replace(RMS, kind="gated")
CALL = Case("grouped", 1, 64, "call", experts=5, device="cpu")


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, tmp_path):
    run_without_a_gpu(monkeypatch, tmp_path)
    monkeypatch.setattr(host, "_CALLS", 2)
    use_cases(monkeypatch, run, RMS, GATED, CALL, Case("rms", 8, 8))


def bench(*options):
    return main(["bench", "norm", *options])


def test_a_complete_run_is_published_and_reaches_the_page():
    assert bench() == 0
    rms, gated, call = rows(COMPLETE).values()
    assert list(rms["timings"]) == list(gated["timings"]) == ["tilesieve", "eager"]
    assert [len(phases) for phases in call["timings"].values()] == [5, 5]
    assert main(["bench", "report"]) == 0
    page = Path("docs/performance.md").read_text()
    assert f"{gated['timings']['eager']['backward']['median']:.3f}" in page
    assert f" / {1e3 * call['timings']['rms_norm']['host_grad']['median']:.1f}" in page


def test_a_run_without_peers_is_not_published():
    assert bench("--peers") == 0
    assert [list(row["timings"]) for row in rows(PARTIAL).values()] == [["tilesieve"]] * 3


def test_the_compiled_peer_runs_only_if_asked_and_its_failure_is_recorded(monkeypatch):
    def no_compiler(_):
        raise OSError("no compiler")

    use_cases(monkeypatch, run, replace(RMS, group="uncounted"))
    monkeypatch.setattr(measure, "compiled", no_compiler)
    assert bench() == 0
    assert rows(PARTIAL)["rms-20x64"]["failures"] == {}
    assert bench("--peers", "all") == 0
    (row,) = rows(COMPLETE).values()
    assert list(row["timings"]) == ["tilesieve", "eager"]
    assert row["failures"] == {"compiled": "OSError: no compiler"}


def test_the_compiled_peer_refuses_to_run_uncompiled(monkeypatch):
    monkeypatch.setattr(compiled, "compile_both_passes", lambda function, _: function)
    with pytest.raises(RuntimeError, match="fell back to eager"):
        compiled.compiled(RMS.operator.pytorch)(RMS.inputs()[0].operands)


def test_a_wrong_peer_is_recorded_and_not_timed(monkeypatch):
    monkeypatch.setattr(operators, "rms_norm", lambda x, _shape, weight, _eps: x * weight)
    assert bench("--cases", "cpu-rms*") == 0
    (row,) = rows(PARTIAL).values()
    assert list(row["timings"]) == ["tilesieve"]
    assert "differs from float64" in row["failures"]["eager"]


@pytest.mark.parametrize("fault", [lambda x, weight, _: x * weight, lambda *_: 1 / 0])
def test_a_fault_of_ours_fails_the_run_but_loses_no_other_figure(monkeypatch, capsys, fault):
    monkeypatch.setattr(tilesieve, "rms_norm", fault)
    assert bench() == 1
    assert "wrong results in cpu-rms-20x64\n" in capsys.readouterr().err
    assert [row["correct"] for row in rows(PARTIAL).values()] == [False, True, True]
    assert "eager" in rows(PARTIAL)[RMS.name]["timings"]


def test_host_time_is_taken_without_grad_with_it_and_with_the_backward_pass():
    seen = []

    def spy(operands):
        seen.append("grad" if torch.is_grad_enabled() else "no grad")
        out = 2 * operands["x"] * operands["weight"]
        if out.requires_grad:
            out.register_hook(lambda _: seen.append("backward"))
        return out

    phases = host.host_times({"spy": (spy, RMS.inputs()[0])}, "cpu")["spy"]
    alone, with_grad, both = ((timing["calls"] + 1) * host._CALLS for timing in phases.values())
    assert seen == ["no grad"] * alone + ["grad"] * with_grad + ["grad", "backward"] * both


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "peer"),
    [
        (Case("add-rms", 64, 1280), "eager"),
        (Case("scored", 64, 1280, experts=5), "eager"),
        (Case("poly", 1, 4096, "call"), "rms_norm"),
    ],
    ids=["add-rms", "scored", "call"],
)
def test_both_passes_are_captured_checked_and_timed_on_a_gpu(monkeypatch, case, peer):
    monkeypatch.setattr(measure, "_SAMPLE_BYTES", 2**20)
    row = measure.measure(case, ["eager"])
    assert (row["failures"], row["correct"]) == ({}, True)
    assert [name for name, phases in row["timings"].items() if "backward" in phases] == ["tilesieve", peer]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
