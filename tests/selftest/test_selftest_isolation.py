"""Real child processes that pass, err, crash and hang."""

import multiprocessing
from types import SimpleNamespace

import pytest

from selftest.accidents import Suite
from tilesieve._selftest import isolation
from tilesieve._selftest.report import section


def run(accident, on_progress=lambda _: None):
    others = set(multiprocessing.active_children())  # the distributed tests keep their ranks alive
    try:
        outcome = isolation.run_isolated(Suite(accident), 100, on_progress)
    finally:
        assert set(multiprocessing.active_children()) <= others
    return outcome, section("gpu", outcome)


def test_a_pass_shows_each_case_as_it_starts_and_reports_its_figures():
    started = []
    outcome, text = run("none", lambda so_far: started.append(so_far.unfinished[0]))
    assert outcome.passed
    assert started == ["first", "second", "third"]
    assert text.startswith("gpu: passed, 3 of 3")
    assert text.count("error 1.0e-03  bound 2.0e-02") == 3


@pytest.mark.parametrize(
    ("accident", "words"),
    [
        ("wrong", "error 5.0e-01  bound 2.0e-02  d_q: 3 of [4] wrong"),
        ("nan", "error nan"),
        ("no_checks", "FAIL  second"),
        ("exception", "| and its long log"),
    ],
)
def test_a_failed_case_does_not_stop_the_next(accident, words):
    outcome, text = run(accident)
    assert [result.passed for result in outcome.results] == [True, False, True]
    assert text.startswith("gpu: FAILED, 2 of 3")
    assert words in text


@pytest.mark.parametrize(
    ("accident", "words"),
    [
        ("crash", ["crashed with signal 11", "in second", "| last words", "in crash", "Not run: third"]),
        ("quiet_exit", ["exited with status 0 in second"]),
        ("late_fault", ["lost its CUDA context in second", "an illegal memory access"]),
        ("no_start", ["exited with status 1 before its first case", "no such library"]),
    ],
)
def test_an_early_end_is_named_with_its_case(accident, words):
    outcome, text = run(accident)
    assert not outcome.passed
    assert [each for each in words if each not in text] == []


def test_a_hang_is_ended_at_the_limit(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(isolation, "time", clock)

    def run_out_of_time(so_far):
        if so_far.results:
            clock.monotonic = lambda: 99.9

    outcome, text = run("hang", run_out_of_time)
    assert not outcome.passed
    assert "timed out after 100 s in second" in text


def test_an_interrupt_leaves_no_child():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("hang", interrupt)
