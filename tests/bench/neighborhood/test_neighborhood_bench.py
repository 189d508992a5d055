"""`tilesieve bench neighborhood`, end to end on small cases."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tilesieve
from bench.harness import run_without_a_gpu, use_cases
from neighborhood.windows import Grid
from tilesieve._native import library
from tilesieve.bench._attention.cases import Case as DenseCase
from tilesieve.bench._neighborhood import ahead, recorded, run
from tilesieve.bench._neighborhood.cases import Case, cases
from tilesieve.bench._neighborhood.measure import measure
from tilesieve.bench._neighborhood.ours import Ours
from tilesieve.cli import main

COMPLETE = Path("benchmarks/results/neighborhood-cpu.json")
SMALL = Case("small", 2, 2, 32, (9, 13), (4, 3), (2, 1), 2, group="cpu", dtype=torch.float32, device="cpu")
JOINT = replace(SMALL, name="joint", text=5, group="joint", yardstick=SMALL)
WARP = DenseCase("warp", "warp", "causal", 150, 1, 2, 2, 32, torch.float32, "cpu", ("flash",))
CARD = replace(WARP, name="card-full-8k", group="card", mask="full", peers=("cudnn",))


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def with_cases(*chosen, options=()):
        use_cases(monkeypatch, run, *chosen)
        return main(["bench", "neighborhood", *options])

    run_without_a_gpu(monkeypatch, tmp_path)
    return with_cases


@pytest.mark.parametrize(
    "case", [SMALL, JOINT, replace(SMALL, grid=(7, 8, 6), window=(3, 4, 2), stride=None)]
)
def test_the_checks_mask_is_the_window_and_the_flops_count_it(case):
    index = torch.arange(case.tokens + case.text)
    expected = Grid(case.grid, case.window, case.strides, case.dilation).entries() >= 0
    expected = torch.nn.functional.pad(expected, (0, case.text) * 2, value=True)
    assert torch.equal(case.visible(index[:, None], index), expected)
    assert case.flops()["forward"] == 4 * 32 * 2 * 2 * expected.sum()


def test_every_recorded_time_has_its_case():
    by_group = {
        group: [c.name for c in cases().values() if c.group == group] for group in ("recorded", "card")
    }
    assert by_group == {"recorded": list(recorded.NATTEN), "card": list(recorded.CUDNN)}


def test_joint_cases_get_slices_of_one_tensor():
    q, k, v, *_ = Ours(JOINT).inputs
    assert not q.is_contiguous()
    assert v.data_ptr() - k.data_ptr() == k.data_ptr() - q.data_ptr() == 2 * 32 * 4


def test_a_complete_run_of_every_kind_of_case_reaches_the_page(bench):
    like_natten = replace(SMALL, name="nat-7", group="recorded", dtype=torch.bfloat16)
    flash_alone = replace(CARD, name="card-flash", peers=("flash",))
    assert bench(CARD, like_natten, JOINT, WARP, replace(SMALL, peers=("sdpa",))) == 0
    rows = {row["case"]: row for row in json.loads(COMPLETE.read_text())["rows"]}
    assert {name: list(row["timings"]) for name, row in rows.items()} == {
        "card-full-8k": [],
        "nat-7": ["tilesieve"],
        "joint": ["tilesieve"],
        "warp": ["tilesieve", "flash"],
        "small": ["tilesieve", "sdpa"],
    }
    assert rows["joint"]["yardstick"]["case"] == "small"
    assert list(measure(flash_alone, ["flash"])["timings"]) == ["flash"]
    assert main(["bench", "report"]) == 0
    assert "cuDNN in `card-full-8k`" in Path("docs/performance.md").read_text()  # the CPU has none


def test_peers_can_be_left_out(bench, capsys):
    assert bench(CARD, WARP, replace(SMALL, peers=("sdpa",)), options=["--peers"]) == 0
    assert not COMPLETE.exists()
    assert "against" not in capsys.readouterr().out.split("float64")[1]


@pytest.mark.parametrize(
    ("case", "operator", "fault"),
    [
        (SMALL, "neighborhood_attention", {"stride": 1}),
        (JOINT, "joint_attention", {"text_mask": torch.arange(5).expand(2, 5) < 4}),
    ],
)
def test_a_wrong_result_fails_the_run(bench, monkeypatch, case, operator, fault):
    right = getattr(tilesieve, operator)
    monkeypatch.setattr(tilesieve, operator, lambda *x, **options: right(*x, **options | fault))
    assert bench(case) == 1
    assert not COMPLETE.exists()


def test_only_the_warp_cases_are_held_to_the_warp_level_kernels(monkeypatch):
    attention, forced = tilesieve.attention, set()

    def watching(*x, **options):
        forced.add(bool(library().warp_level_forced()))
        return attention(*x, **options)

    monkeypatch.setattr(tilesieve, "attention", watching)
    before = library().warp_level_forced()
    measure(WARP, [])
    ahead._run_once(WARP)
    assert (forced, library().warp_level_forced()) == ({True}, before)


def test_compiling_ahead_runs_each_case_and_survives_a_failure(capsys, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    ahead.compile_ahead([JOINT, replace(SMALL, name="too wide", window=(40, 3)), WARP, CARD])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("too wide did not compile ahead: ValueError")


@pytest.mark.gpu
def test_a_joint_case_needs_no_tensor_sized_scratch_on_a_gpu():
    video = Case("video", 1, 4, 128, (8, 40, 48), (4, 16, 16))
    row = measure(replace(video, name="joint", text=40, yardstick=video), [])
    assert row["correct"], row["errors"]
    assert row["memory"]["scratch"] < video.tokens * 4 * 128 * 2 / 4
