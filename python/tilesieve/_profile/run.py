"""Choose the back ends, then time and trace each."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch

from tilesieve._profile import attention, decoding, experts, norms, report
from tilesieve._profile.backend import Backend, Passes, Subject
from tilesieve._profile.trace import trace
from tilesieve.bench._attention.contenders import _deterministic_algorithms
from tilesieve.bench._measure import failure_text, worst_row_error
from tilesieve.bench._timing import Call, per_call, time_in_turn

_FAMILIES = {
    "attention": attention.masked,
    "neighborhood": attention.neighborhood,
    "decode": decoding.decode,
    "experts": experts.experts,
    "norm": norms.norm,
}


def profile(flags: Namespace, device: str) -> bool:
    """Returns whether every back end of ours ran, and any at all."""
    ordering = _deterministic_algorithms() if flags.deterministic else nullcontext()
    with torch.set_grad_enabled(flags.backward), ordering:
        subject = _FAMILIES[flags.family](flags, device)
        chosen = _chosen(subject.backends, flags.backends)
        place = (
            torch.cuda.get_device_name()
            if device == "cuda"
            else f"the CPU (threads: {torch.get_num_threads()})"
        )
        print(f"{subject.title}\nOn {place}", flush=True)
        if flags.dry_run:
            listed = chosen if flags.backends else subject.backends
            plans = {each.name: each.plan() for each in listed if each.plan and not each.obstacle}
            print("", *report.offers(listed, plans), sep="\n")
            return True

        ready = {}
        for backend in chosen:
            print(f"Warming up {backend.name}", file=sys.stderr, flush=True)
            try:
                ready[backend.name] = _warmed_up(backend, flags)
            except Exception as error:  # whatever befalls one, the others' figures are still wanted
                print(f"{backend.name} failed: {failure_text(error)}", flush=True)
        if ready:
            _measure(subject, ready, flags, device)
        return bool(ready) and all(backend.name in ready for backend in chosen if backend.is_ours)


def _chosen(backends: Sequence[Backend], names: Sequence[str] | None) -> list[Backend]:
    if names is None or "all" in names:
        return [each for each in backends if not each.obstacle and (names or each.is_default)]
    known = {backend.name: backend for backend in backends}
    for name in names:
        if name not in known:
            raise ValueError(f"--backends names {name!r}, but takes {', '.join(known)} and all")
        if known[name].obstacle:
            raise ValueError(f"--backends names {name}, but {known[name].obstacle}")
    return [backend for backend in backends if backend.name in names]


def _calls(passes: Passes, flags: Namespace) -> dict[str, Call]:
    backward = {"Backward": passes.backward} if flags.backward and passes.backward else {}
    return {"Forward": passes.forward, **backward}


def _warmed_up(backend: Backend, flags: Namespace) -> Passes:
    passes = backend.set_up()
    for _ in range(flags.warmup_steps):
        for call in _calls(passes, flags).values():
            call()
    return passes


def _differences(backends: Sequence[Backend], ready: Mapping[str, Passes]) -> dict[str, float]:
    def rows(backend: Backend) -> torch.Tensor:
        return ready[backend.name].out.detach().flatten(0, -2).float()

    solvers = [backend for backend in backends if backend.departure is None]
    return {backend.name: worst_row_error(rows(backend), rows(solvers[0])) for backend in solvers[1:]}


def _measure(subject: Subject, ready: Mapping[str, Passes], flags: Namespace, device: str) -> None:
    backends = [backend for backend in subject.backends if backend.name in ready]
    differences = _differences(backends, ready)
    phases: dict[str, dict[str, Call]] = {}
    for name, passes in ready.items():
        for phase, call in _calls(passes, flags).items():
            phases.setdefault(phase, {})[name] = call
    # All timing comes first: the profiler slows every launch after it has once started.
    timings = {phase: time_in_turn(calls, device, flush=subject.flush) for phase, calls in phases.items()}
    for phase, calls in phases.items():
        for name, call in calls.items():
            kernels = report.kernel_table(trace(call, ready[name].calls, device), device)
            print(f"\n{phase}, one call of {name}", *kernels, sep="\n", flush=True)
    for phase, timing in timings.items():
        results = [
            report.Result(
                each, per_call(timing[each.name], ready[each.name].calls), differences.get(each.name)
            )
            for each in backends
            if each.name in timing
        ]
        print(f"\n{phase}, side by side", *report.comparison(results), sep="\n")
