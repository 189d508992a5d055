"""`tilesieve bench attention` and `tilesieve demo`, end to end on small CPU cases."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tilesieve
from bench.harness import rows, run_without_a_gpu, use_cases
from tilesieve.bench._attention import contenders, demo, run
from tilesieve.bench._attention.cases import Case
from tilesieve.bench._attention.patterns import PATTERN_NAMES
from tilesieve.cli import main

COMPLETE = Path("benchmarks/results/attention-cpu.json")
PARTIAL = Path("benchmarks/results/attention-cpu.partial.json")
SMALL = Case("first", "cpu", "causal_document", 200, 1, 2, 2, 16, torch.float32, "cpu", ("sdpa",))


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, tmp_path):
    run_without_a_gpu(monkeypatch, tmp_path)
    monkeypatch.setitem(demo._CASES, "cpu", SMALL)
    use_cases(
        monkeypatch, run, SMALL, replace(SMALL, name="second"), replace(SMALL, name="gpu", device="cuda")
    )


@pytest.fixture
def published():
    COMPLETE.parent.mkdir(parents=True)
    COMPLETE.write_text("earlier results")
    yield
    assert COMPLETE.read_text() == "earlier results"


@pytest.fixture
def wrong_scale(monkeypatch):
    attention = tilesieve.attention
    monkeypatch.setattr(tilesieve, "attention", lambda *a, **k: attention(*a, **k, scale=0.26))


def bench(*options):
    return main(["bench", "attention", *options])


def test_a_complete_run_is_published_and_reaches_the_page(capsys):
    assert bench() == 0
    assert "no Hopper GPU" in capsys.readouterr().out
    assert list(COMPLETE.parent.iterdir()) == [COMPLETE]
    assert list(rows(COMPLETE)) == ["first", "second"]
    assert main(["bench", "report"]) == 0
    page = Path("docs/performance.md").read_text()
    assert f"Tilesieve {tilesieve.__version__}, PyTorch {torch.__version__}" in page
    assert f"{rows(COMPLETE)['second']['timings']['sdpa']['backward']['median']:.3f}" in page


def test_every_mask_passes_the_check_and_matches_pytorch_in_bf16(monkeypatch):
    masks = [replace(SMALL, name=name, mask=name, dtype=torch.bfloat16) for name in PATTERN_NAMES]
    use_cases(monkeypatch, run, *masks)
    assert bench() == 0
    assert [list(row["timings"]) for row in rows(COMPLETE).values()] == [["tilesieve", "sdpa"]] * 10


def test_the_mask_is_prepared_in_every_forward_call_and_no_backward_one(monkeypatch):
    intervals, prepared = tilesieve.masks.intervals, []
    monkeypatch.setattr(
        tilesieve.masks, "intervals", lambda *a, **k: prepared.append(a) or intervals(*a, **k)
    )
    ours = contenders.ours(SMALL.pattern(), SMALL.inputs())
    ours.forward()
    ours.backward(ours.forward())
    assert len(prepared) == 2


@pytest.mark.usefixtures("published")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--cases", "s*d"], {"second": ["tilesieve", "sdpa"]}),
        (["--peers"], {"first": ["tilesieve"], "second": ["tilesieve"]}),
    ],
)
def test_a_run_of_some_cases_or_peers_leaves_the_published_results_alone(options, expected):
    assert bench(*options) == 0
    assert {name: list(row["timings"]) for name, row in rows(PARTIAL).items()} == expected


@pytest.mark.usefixtures("published")
def test_output_names_the_only_file_written():
    assert bench("--peers", "all", "--output", "new/folder/mine.json") == 0
    assert list(rows(Path("new/folder/mine.json"))) == ["first", "second"]
    assert not PARTIAL.exists()


@pytest.mark.usefixtures("published")
def test_an_interrupted_run_keeps_its_rows(monkeypatch):
    measure = run.measure

    def until_the_second(case, peers):
        if case.name == "second":
            raise KeyboardInterrupt
        return measure(case, peers)

    monkeypatch.setattr(run, "measure", until_the_second)
    assert bench() == 130
    assert list(rows(PARTIAL)) == ["first"]


@pytest.mark.usefixtures("published", "wrong_scale")
def test_a_wrong_result_fails_the_run(capsys):
    assert bench() == 1
    assert "wrong results in first, second" in capsys.readouterr().err
    assert not rows(PARTIAL)["first"]["correct"]


def out_of_memory(pattern, inputs):
    raise MemoryError("no room")


def values_unchanged(pattern, inputs):
    return contenders.Contender(lambda q, k, v: v + 0 * q * k, inputs)


@pytest.mark.parametrize(
    ("peer", "reason"), [(out_of_memory, "MemoryError: no room"), (values_unchanged, "output differs")]
)
def test_a_peer_that_fails_is_recorded_and_the_run_goes_on(monkeypatch, capsys, peer, reason):
    monkeypatch.setitem(contenders.PEERS, "sdpa", peer)
    assert bench() == 0
    last = rows(COMPLETE)["second"]
    assert list(last["timings"]) == ["tilesieve"]
    assert reason in last["failures"]["sdpa"]
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--cases", "first", "gpu"],
            "'gpu' matches no case that this machine runs; choose from first, second",
        ),
        (["--peers", "flash"], "'flash', but the peers are cudnn, varlen, sdpa, flex, fa3, or all"),
        (["--output", "."], "Is a directory"),
    ],
)
def test_bad_options_are_refused_before_any_work(monkeypatch, capsys, options, message):
    monkeypatch.setattr(run, "compile_ahead", lambda *a, **k: pytest.fail("work began"))
    assert bench(*options) == 1
    assert message in capsys.readouterr().err


def test_the_demo_names_its_device_and_prints_both_times_and_the_error(capsys):
    assert main(["demo"]) == 0
    device, line, experts = capsys.readouterr().out.splitlines()
    assert "on the CPU" in device
    assert experts.startswith("experts ")
    error = re.fullmatch(r"attention .*: [\d.]+ ms; PyTorch .*: [\d.]+ ms; error against float64: (.+)", line)
    assert 0 < float(error[1]) < 1e-5


def test_the_demo_takes_a_gpu_that_the_benchmark_does_not(monkeypatch, capsys):
    monkeypatch.setattr("tilesieve.bench._machine.usable_gpu", lambda: "NVIDIA A100")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 0))
    for family in ("_attention", "_moe"):
        monkeypatch.setattr(f"tilesieve.bench.{family}.demo.demo", lambda device: (device, True))
    assert main(["demo"]) == 0
    heading, *devices = capsys.readouterr().out.splitlines()
    assert "A100" in heading
    assert devices == ["cuda", "cuda"]


@pytest.mark.usefixtures("wrong_scale")
def test_the_demo_fails_on_a_wrong_result(capsys):
    assert main(["demo"]) == 1
    assert "WRONG RESULT" in capsys.readouterr().out
