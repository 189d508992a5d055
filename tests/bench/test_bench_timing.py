"""The timing loop, against a clock that the test moves."""

from types import SimpleNamespace

import pytest
import torch

from tilesieve.bench import _timing
from tilesieve.bench._timing import time_in_turn


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, log="")

    def call_taking(name, milliseconds):
        def call():
            clock.seconds += milliseconds / 1e3
            clock.log += name

        return call

    clock.call_taking = call_taking
    monkeypatch.setattr(_timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    return clock


def test_contenders_take_turns_and_keep_their_own_times(clock):
    costs = {"a": 100, "b": 200, "c": 400}
    timings = time_in_turn({name: clock.call_taking(name, cost) for name, cost in costs.items()}, "cpu")
    assert {name: timing["median"] for name, timing in timings.items()} == costs
    assert clock.log.removeprefix("abc") == "abcacbabcacbabc"


@pytest.mark.parametrize(("milliseconds", "calls"), [(0.01, 50), (7, 21), (1000, 5)])
def test_slower_calls_are_repeated_less(clock, milliseconds, calls):
    assert time_in_turn({"a": clock.call_taking("a", milliseconds)}, "cpu")["a"]["calls"] == calls


@pytest.mark.gpu
def test_the_gpu_loop_times_every_call_that_it_makes():
    count = torch.zeros((), device="cuda")
    timing = time_in_turn({"a": lambda: count.add_(1)}, "cuda")["a"]
    assert count.item() == 1 + timing["calls"]
    assert 0 < timing["lower_quartile"] <= timing["median"] <= timing["upper_quartile"]
