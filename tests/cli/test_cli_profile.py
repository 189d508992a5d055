import re

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from tilesieve._profile import norms, plans, report
from tilesieve._profile.backend import Backend
from tilesieve._profile.trace import launches
from tilesieve.bench._attention.decode_cases import DecodeCase
from tilesieve.bench._moe.cases import Case as ExpertsCase
from tilesieve.bench._moe.cases import Model
from tilesieve.bench._norm.cases import Case as NormCase

HEADS = "--heads 2 --kv-heads 1 --head-size 64"
NORM = "norm --rows 8 --width 128"


def differences(printed):
    return {name: float(error) for name, error in re.findall(r"^(\S+) .* differs by (\S+)$", printed, re.M)}


@pytest.mark.parametrize(
    ("flags", "peer", "operator"),
    [
        (f"attention --documents 40 90 --causal {HEADS} --backward", "sdpa", "attention_backward"),
        (f"attention --tokens 99 --window 9 --global-tokens 3 {HEADS} --value-size 32", "sdpa", "attention"),
        (
            f"attention --tokens 130 --pattern shared_question {HEADS} --backward --deterministic",
            "sdpa",
            "attention",
        ),
        (
            f"neighborhood --grid 8 10 --window 3 4 --dilation 2 1 --causal 0 1 {HEADS} --backward",
            "sdpa",
            "neighborhood",
        ),
        (f"decode --tokens 70 --batch 2 --page-size 16 {HEADS}", "sdpa", "decode"),
        (
            "experts --tokens 4 --experts 2 --top-k 2 --hidden 1024 --inner 512 --no-quantize-activations",
            "bf16",
            "sparse_experts",
        ),
        (f"{NORM} --operator scored --experts 3 --backward", "eager", "poly_norm"),
    ],
    ids=lambda value: value.split()[0] if " " in value else "",
)
def test_each_family_is_traced_beside_a_peer_that_agrees(command, device, flags, peer, operator):
    printed = command(f"profile {flags} --device {device} --warmup-steps 1 --backends tilesieve {peer}")
    assert differences(printed)[peer] < 0.05
    assert f"tilesieve::{operator if device == 'cpu' else ''}" in printed
    passes = 2 if "--backward" in flags else 1
    assert len(re.findall(r"\d  total$", printed, re.M)) == 2 * passes
    assert printed.count("Fastest: ") == passes


@pytest.mark.parametrize(
    ("flags", "departure"),
    [
        ("attention --tokens 64 --softcap 5 --sink --backward", "no softcap, no sinks"),
        ("attention --tokens 64 --dtype fp8", "in bfloat16"),
        ("neighborhood --grid 8 8 --window 3 --extra-keys 4 --backward", "no mask, no extra keys"),
    ],
)
def test_a_peer_that_solves_another_problem_says_so(command, device, flags, departure):
    printed = command(
        f"profile {flags} {HEADS} --device {device} --warmup-steps 1 --backends tilesieve flash"
    )
    assert re.search(rf"^flash .*x  {departure}$", printed, re.M)
    assert "Fastest" not in printed


def test_each_launch_of_ours_has_a_row():
    ours = "void tilesieve::sweep<Config>(tilesieve::Params)"
    call = [(ours, 1000), ("fill", 10), (ours, 3000), ("fill", 30)]
    events = [
        FunctionEvent(index, name, 0, 1e4 * index, 1e4 * index + time, device_type=DeviceType.CUDA)
        for index, (name, time) in enumerate(2 * call)
    ]
    events.append(FunctionEvent(9, "cuLaunchKernelEx", 0, 0, 5))
    sweep = "tilesieve::sweep<Config>"
    assert launches(events[::-1], calls=2) == [(sweep, 1, 1), ("fill", 2, 0.04), (sweep, 1, 3)]


def test_the_fastest_is_one_that_solves_the_problem():
    def result(name, median, departure=None):
        timing = {"median": median, "lower_quartile": median, "upper_quartile": median, "calls": 5}
        return report.Result(Backend(name, "", None, departure=departure), timing, None)

    assert report.comparison([result("a", 3), result("b", 1, "no mask"), result("c", 2)])[-1] == "Fastest: c"


@pytest.mark.gpu
def test_all_back_ends_run_on_a_gpu(command):
    names = "tilesieve cudnn flash efficient varlen sdpa"
    printed = command(f"profile attention --documents 300 500 --causal --backward --backends {names}")
    assert "failed" not in printed
    assert max(differences(printed).values()) < 0.05


def test_a_dry_run_lists_back_ends_and_plans(command, device):
    printed = command(f"profile neighborhood --grid 32 32 --window 17 --dry-run --device {device}")
    assert re.search(r"^tilesieve: .*\n +pass .*\n +forward ", printed, re.M)
    assert "varlen: unusable" in printed
    assert "median" not in printed


def test_a_dry_run_names_a_gpus_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    experts = ExpertsCase(Model("", 4, 2, 256, 128), 8)
    hopper, warp_level = (plans.experts_plan(experts, True, warp_level=forced) for forced in (False, True))
    assert any("sm90" in name for name in hopper)
    assert not any("sm90" in name for name in warp_level)
    assert any("merge" in name for name in plans.decoding_plan(DecodeCase("", (300,))))
    assert [name.split(".")[0] for name in plans.norm_plan(NormCase("rms", 8, 128), True)] == [
        "norm_rms_forward",
        "norm_rms_backward",
        "norm_sum_terms",
    ]


def test_a_peers_failure_leaves_our_figures(command, monkeypatch):
    def broken(_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(norms, "compiled", broken)
    printed = command(f"profile {NORM} --device cpu --backends all")
    assert "compiled failed: RuntimeError: no compiler" in printed
    assert "Fastest" in printed


def test_our_own_failure_is_the_commands(command):
    command("profile attention --tokens 9 --softcap -1 --device cpu", status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{NORM} --backends cudnn", "takes tilesieve, eager, compiled, liger and all"),
        (f"{NORM} --operator grouped", "--experts is needed"),
        (f"{NORM} --device gpu", "--device gpu cannot be used"),
        ("attention --tokens 9 --device cpu --backends cudnn", "it needs a GPU"),
        ("attention --tokens 9 --dtype fp8 --backward", "no gradients"),
        ("experts --tokens 1 --experts 2 --top-k 3 --hidden 32 --inner 32", "--top-k is 3"),
        ("experts --tokens 1 --experts 2 --top-k 1 --hidden 33 --inner 32", "multiple of 32"),
    ],
)
def test_bad_flags_are_named(command, flags, message):
    assert message in command(f"profile {flags}", status=1)
