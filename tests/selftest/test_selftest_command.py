"""The command: which back ends it runs, what it prints, and when it keeps the record."""

import getpass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tilesieve
from tilesieve._native import library
from tilesieve._selftest import backends, environment, run
from tilesieve._selftest.results import CaseResult, Check, Outcome
from tilesieve.cli import main

RIGHT, WRONG = (CaseResult("case", [Check("out", error, 0.02)]) for error in (0.001, 1.0))
FAILURES = {
    "wrong": Outcome(["case"], [WRONG]),
    "hang": Outcome(["case", "next"], [RIGHT], "timed out after 900 s in next"),
    "crash at exit": Outcome(["case"], [RIGHT], "crashed with signal 11 after its last case"),
    "no case": Outcome(),
}


@pytest.fixture
def machine(monkeypatch):
    """Two Blackwell GPUs, whose back ends pass unless `outcomes` says otherwise."""
    machine = SimpleNamespace(capability=(12, 0), gpus=2, outcomes={}, ran=[], library=mock.Mock())
    machine.record = machine.library.moe_record_native_fp4
    machine.record.return_value = "/cache/record"

    def run_isolated(backend, *_):
        machine.ran.append(backend)
        return machine.outcomes.get(backend.name, Outcome(["case"], [RIGHT]))

    gpu = SimpleNamespace(name="Some GPU", major=12, minor=0, multi_processor_count=170, total_memory=2**35)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: machine.gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: machine.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(backends, "_has_native_fp4", lambda _: machine.capability >= (10, 0))
    monkeypatch.setattr(run, "library", lambda: machine.library)
    monkeypatch.setattr(run, "run_isolated", run_isolated)
    return machine


def test_a_back_end_passes_in_a_real_child(capsys, monkeypatch):
    monkeypatch.setattr(backends, "offered", lambda _: [backends.Backend("decoding", "cpu")])  # the quickest
    monkeypatch.setenv("TILESIEVE_LINE_INFO", "1")
    monkeypatch.setenv("TILESIEVE_TOKEN", "hunter2")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests have the other cores
    status = main(["selftest", "--device", "cpu"])
    report, progress = capsys.readouterr()
    assert status == 0, report
    facts = tilesieve.__version__, torch.__version__, "only the CPU", "TILESIEVE_LINE_INFO=1"
    assert [each for each in (*facts, "ok    decoding-paged", "Passed: ") if each not in report] == []
    assert "hunter2" not in report
    assert "decoding: [2/2] decoding-paged" in progress


@pytest.mark.parametrize(
    ("capability", "gpus", "names"),
    [
        ((8, 0), 0, "cpu"),
        ((8, 0), 1, "cpu warp-level decoding emulated-fp4"),
        ((9, 0), 1, "cpu hopper warp-level decoding emulated-fp4"),
    ],
)
def test_only_the_native_kernels_are_recorded(machine, capsys, capability, gpus, names):
    machine.capability, machine.gpus = capability, gpus
    assert main(["selftest"]) == 0
    assert [backend.name for backend in machine.ran] == names.split()
    machine.record.assert_not_called()
    assert "Nothing was recorded" in capsys.readouterr().out


def test_a_native_pass_is_recorded_for_the_chosen_gpu(machine, capsys):
    assert main(["selftest", "--device", "cuda:1", "--only", "native-fp4"]) == 0
    assert machine.ran == [("native-fp4", "cuda:1")]
    machine.record.assert_called_once_with(1, True)
    report = capsys.readouterr().out
    assert "Recorded in /cache/record" in report
    assert "cuda:1, Some GPU, sm_120" in report


@pytest.mark.parametrize("failure", FAILURES)
def test_any_native_failure_removes_the_record(machine, capsys, failure):
    machine.outcomes["native-fp4"] = FAILURES[failure]
    assert main(["selftest"]) == 1
    machine.record.assert_called_once_with(0, False)
    assert capsys.readouterr().out.endswith("FAILED: native-fp4\n")


def test_the_others_run_after_a_failure(machine, capsys):
    machine.outcomes["warp-level"] = FAILURES["hang"]
    assert main(["selftest"]) == 1
    machine.record.assert_called_once_with(0, True)
    assert capsys.readouterr().out.endswith("FAILED: warp-level\n")


def test_a_record_that_cannot_be_written_is_a_failure(machine, capsys):
    machine.record.side_effect = RuntimeError("the folder is read-only")
    assert main(["selftest"]) == 1
    assert "could not be written: the folder is read-only" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--device cuda:2", "sees only cpu, cuda, cuda:0, cuda:1"),
        ("--only hopper", "the back ends here are cpu, warp-level"),
        ("--timeout 0", "--timeout is 0"),
        ("--timeout nan", "--timeout is nan"),
        ("--timeout inf", "--timeout is inf"),
    ],
)
def test_bad_arguments_run_nothing(machine, capsys, arguments, words):
    assert main(["selftest", *arguments.split()]) == 1
    assert words in capsys.readouterr().err
    assert machine.ran == []


def test_an_old_gpu_is_refused(machine, capsys):
    machine.capability = (7, 5)
    assert main(["selftest"]) == 1
    assert "sm_75" in capsys.readouterr().err


def test_a_gpu_that_cannot_be_opened_is_named():
    with pytest.raises(RuntimeError, match=r"cuda:99 cannot be used: \w"):
        backends._has_native_fp4(99)


def test_the_report_names_no_user(machine, capsys, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", "/scratch/ada_cache")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    machine.outcomes["cpu"] = Outcome(output='File "/home/ada/env/x.py"')
    machine.record.return_value = "/home/ada/.cache/record"
    main(["selftest"])
    report = capsys.readouterr().out
    assert "ada" not in report
    assert all(each in report for each in ("/scratch/USER_cache", '"~/env/x.py"', "~/.cache/record"))
    assert environment.anonymous("ada in /home/adam") == "ada in /home/adam"


@pytest.mark.parametrize(
    ("name", "warp_level", "native_use"),
    [
        ("hopper", False, "off"),
        ("warp-level", True, "off"),
        ("emulated-fp4", False, "emulated"),
        ("native-fp4", False, "forced"),
    ],
)
def test_a_back_end_sets_both_switches(monkeypatch, name, warp_level, native_use):
    switches = mock.Mock()
    monkeypatch.setattr(backends, "library", lambda: switches)
    monkeypatch.setattr(torch.cuda, "set_device", switches.set_device)
    backends.Backend(name, "cuda:1").prepare()
    assert switches.mock_calls == [
        mock.call.set_device("cuda:1"),
        mock.call.set_warp_level_forced(warp_level),
        mock.call.set_native_fp4_use(native_use),
    ]


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["hopper", "warp-level", "decoding", "emulated-fp4", "native-fp4"])
def test_a_back_end_of_this_gpu_passes(capsys, monkeypatch, tmp_path, name):
    if name == "hopper" and torch.cuda.get_device_capability(0) != (9, 0):
        pytest.skip("needs Hopper")
    if name == "native-fp4":
        if not library().moe_has_native_fp4(0):
            pytest.skip("needs Blackwell")
        monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path))  # a record would change other tests' kernels
    assert main(["selftest", "--only", name]) == 0, capsys.readouterr()
    assert name != "native-fp4" or library().moe_native_fp4_passed(0)
