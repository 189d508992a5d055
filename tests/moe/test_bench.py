"""`tilesieve bench moe` and the experts' line of the demo, end to end on a tiny model."""

import re
from pathlib import Path

import pytest
import torch

from bench.harness import rows, run_without_a_gpu, use_cases
from tilesieve.bench import _machine
from tilesieve.bench._moe import demo, measure, peers, replay, run
from tilesieve.bench._moe.cases import Case, Model, cases
from tilesieve.bench._moe.check import Reference
from tilesieve.bench._moe.weights import Weights
from tilesieve.cli import main
from tilesieve.nn import SparseExperts

COMPLETE = Path("benchmarks/results/moe-cpu.json")
PARTIAL = Path("benchmarks/results/moe-cpu.partial.json")
TINY = Model("tiny", 6, 2, 128, 64, "cpu")
MB = 10**6


@pytest.fixture
def small_machine(monkeypatch, tmp_path):
    run_without_a_gpu(monkeypatch, tmp_path)
    monkeypatch.setattr(measure, "_MILLISECONDS_EACH", 0)
    chosen = [Case(TINY, 1), Case(TINY, 20, skewed=True), Case(TINY._replace(name="gpu", device="cuda"), 1)]
    use_cases(monkeypatch, run, *chosen)
    monkeypatch.setitem(demo._CASES, "cpu", chosen[1])


def trial(case):
    tokens = case.inputs()
    return replay.Trial(Weights(case.model), tokens, case.shape(tokens)["active_experts"])


@pytest.mark.usefixtures("small_machine")
def test_a_complete_run_is_published_and_reaches_the_page(capsys):
    assert main(["bench", "moe"]) == 0
    assert re.search(r"tiny-1 +w4a4 [\d.]+ +w4a16 [\d.]+ +bf16 [\d.]+ +fp32", capsys.readouterr().out)
    assert list(rows(COMPLETE)) == ["tiny-1", "tiny-skewed-20"]
    assert main(["bench", "report"]) == 0
    median = rows(COMPLETE)["tiny-skewed-20"]["timings"]["w4a16"]["layer"]["median"]
    assert f"| {1e3 * median:.1f} " in Path("docs/performance.md").read_text()


@pytest.mark.usefixtures("small_machine")
def test_flags_choose_cases_and_peers(capsys):
    assert main(["bench", "moe", "--cases", "*-1", "--peers", "fp32"]) == 0
    assert {name: list(row["timings"]) for name, row in rows(PARTIAL).items()} == {
        "tiny-1": ["w4a4", "w4a16", "fp32"]
    }
    assert main(["bench", "moe", "--peers", "cudnn"]) == 1
    assert "'cudnn', but the peers are warp, bf16, fp8, fp32, or all" in capsys.readouterr().err


@pytest.mark.usefixtures("small_machine")
def test_a_wrong_peer_is_recorded_and_the_row_is_kept(monkeypatch):
    monkeypatch.setattr(peers, "silu", torch.relu)
    assert main(["bench", "moe"]) == 0
    row = rows(COMPLETE)["tiny-1"]
    assert list(row["timings"]) == ["w4a4", "w4a16"]
    assert "differs from float64" in row["failures"]["bf16"]


def next_expert(forward):
    return lambda self, x, ids, weights: forward(self, x, (ids + 1) % TINY.experts, weights)


def nan_in_one_place(forward):
    return lambda *a: forward(*a).index_put_(
        (torch.tensor(0), torch.tensor(5)), torch.tensor(torch.nan).bfloat16()
    )


def broken(forward):
    return lambda *a: 1 / 0


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("fault", [next_expert, nan_in_one_place, broken])
def test_a_fault_of_ours_fails_the_run_and_the_demo_but_keeps_the_other_times(monkeypatch, fault):
    monkeypatch.setattr(SparseExperts, "forward", fault(SparseExperts.forward))
    assert main(["bench", "moe"]) == 1
    assert not COMPLETE.exists()
    assert [list(row["timings"]) for row in rows(PARTIAL).values()] == [["bf16", "fp32"]] * 2
    line, correct = demo.demo("cpu")
    assert not correct
    assert "W4A4 failed with" in line


@pytest.mark.parametrize("name", ["w4a4", "w4a16"])
def test_neither_mode_passes_for_the_other(name):
    given, entry = trial(Case(TINY, 20)), measure.CONTENDERS[name]
    out = entry.set_up(given).out
    own, other = (
        Reference(given.weights, given.tokens, quantized=mode).error(out)
        for mode in (entry.quantized, not entry.quantized)
    )
    assert own < 1e-2 < entry.tolerance < other


@pytest.mark.usefixtures("small_machine")
def test_the_demo_prints_both_modes_beside_pytorch():
    line, correct = demo.demo("cpu")
    times = r"W4A4 [\d.]+ ms, W4A16 [\d.]+ ms; PyTorch bf16 [\d.]+ ms, PyTorch fp32 [\d.]+ ms"
    error = re.fullmatch(rf"experts over 20 tokens.*: {times}; error against float64: (.+)", line)
    assert correct
    assert 0 < float(error[1]) < 1e-2


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_fp8_peer_computes_the_layer_within_its_operators_rules(monkeypatch, tokens):
    scaled_grouped_mm = torch._scaled_grouped_mm

    def on_the_cpu(*tensors, **options):
        scaled_grouped_mm(*(each.to("meta") for each in tensors), **options)  # checks layouts and types
        a, b, a_scales, b_scales, ends = tensors
        assert ends[-1] == len(a)
        assert not (ends % 16).any()
        return torch._grouped_mm(
            a.float() * a_scales[:, None], b.float() * b_scales[:, None], ends
        ).bfloat16()

    monkeypatch.setattr(torch, "_scaled_grouped_mm", on_the_cpu)
    given = trial(Case(TINY, tokens))
    error = Reference(given.weights, given.tokens, quantized=False).error(peers.fp8(given).out)
    assert 0.01 < error < measure.CONTENDERS["fp8"].tolerance


@pytest.mark.parametrize("active", [13 * MB, 50 * MB, 100 * MB, 4000 * MB])
def test_twice_the_cache_is_read_between_two_uses_of_a_copy(active):
    copies, laps = replay.rotation(active, 4000 * MB, 50 * MB)
    assert (copies - 2) * active <= 100 * MB < (copies - 1) * active
    assert laps * copies * active >= 800 * MB


def test_no_copy_is_read_twice_where_memory_allows():
    assert replay.rotation(100 * MB, 200 * MB, 50 * MB) == (8, 1)


def test_copies_share_no_memory_and_are_made_once():
    weights = Weights(TINY)
    copies = weights.copies(3, peers.dense_weights, torch.float32)
    assert len({matrix.data_ptr() for copy in copies for matrix in copy}) == 6
    assert copies[2][0].stride() == copies[0][0].stride()
    assert weights.copies(2, peers.dense_weights, torch.float32)[1] is copies[1]


def test_a_replays_time_is_shared_among_its_calls():
    timing = {"median": 8.0, "lower_quartile": 4.0, "upper_quartile": 12.0, "calls": 5}
    shared = replay.Replay(torch.zeros, [1, 2, 3, 4]).per_call(timing)
    assert shared == {"median": 2, "lower_quartile": 1, "upper_quartile": 3, "calls": 5}


def test_skewed_routing_is_skewed_and_uniform_routing_is_not():
    model = cases()["qwen3-30b-8192"].model._replace(hidden=32, device="cpu")
    uniform, skewed = (Case(model, 8192, skewed) for skewed in (False, True))
    assert uniform.shape(uniform.inputs())["busiest_expert"] < 1.25 * 512
    assert skewed.shape(skewed.inputs())["busiest_expert"] > 5 * 512


@pytest.mark.gpu
def test_every_contender_is_captured_checked_and_timed_on_a_gpu(monkeypatch):
    if not _machine.served_gpu():
        pytest.skip("the benchmark needs a Hopper GPU")
    monkeypatch.setattr(replay, "rotation", lambda *_: (2, 2))
    monkeypatch.setattr(measure, "_COPY_BYTES", 2**24)
    case = Case(Model("small", 8, 2, 512, 256), 3)
    row = measure.measure(case, Weights(case.model), case.peers)
    assert row["failures"] == {}
    both = ["layer", "products"]
    expected = dict.fromkeys(["w4a4", "w4a16", "w4a4-warp", "w4a16-warp", "bf16"], both)
    assert {name: list(phases) for name, phases in row["timings"].items()} == expected | {"fp8": ["products"]}
    assert 0 < row["memory"]["scratch"] < row["memory"]["peak"]
