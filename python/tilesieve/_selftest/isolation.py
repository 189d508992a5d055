"""Runs cases in a child process, so that a hang or a crash is a result like any other."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from tilesieve._selftest.results import Case, CaseResult, Outcome

_SECONDS_TO_DIE = 10  # a process that is stuck in the driver can outlive SIGKILL
_DEVICE_LOST = 70  # the child's exit status


class Suite(Protocol):
    """It is pickled, and its methods run in the child."""

    def prepare(self) -> list[Case]: ...

    def synchronize(self) -> None:
        """Wait for the device, and raise if it can no longer be used."""


def run_isolated(suite: Suite, seconds: float, on_progress: Callable[[Outcome], None]) -> Outcome:
    """`on_progress` is called as each case starts."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    receiver, sender = context.Pipe(duplex=False)
    outcome, deadline = Outcome(), time.monotonic() + seconds
    with tempfile.NamedTemporaryFile(prefix="tilesieve-selftest-") as log, receiver:
        child = context.Process(target=_child_main, args=(suite, sender, log.name))
        with sender:
            child.start()
        try:
            _collect(receiver, outcome, deadline, on_progress)
            child.join(max(deadline - time.monotonic(), 0))
            outcome.accident = _accident(child.exitcode, outcome, seconds)
        finally:
            child.kill()
            child.join(_SECONDS_TO_DIE)
        outcome.output = Path(log.name).read_text(errors="replace")
    return outcome


def _collect(
    receiver: Connection, outcome: Outcome, deadline: float, on_progress: Callable[[Outcome], None]
) -> None:
    while receiver.poll(max(deadline - time.monotonic(), 0)):
        try:
            message = receiver.recv()
        except (EOFError, OSError):  # the second, if the child died within a message
            return
        if isinstance(message, CaseResult):
            outcome.results.append(message)
        else:
            outcome.planned = message
        if outcome.unfinished:
            on_progress(outcome)


def _accident(status: int | None, outcome: Outcome, seconds: float) -> str:
    if not outcome.planned:
        when = "before its first case"
    elif outcome.unfinished:
        when = f"in {outcome.unfinished[0]}"
    else:
        when = "after its last case"
    if status is None:
        return f"timed out after {seconds:g} s {when}"
    if status < 0:
        return f"crashed with signal {-status} ({signal.strsignal(-status)}) {when}"
    if status == _DEVICE_LOST:
        return f"lost its CUDA context {when}"
    if status or outcome.unfinished or not outcome.planned:
        return f"exited with status {status} {when}"
    return ""


def _child_main(suite: Suite, sender: Connection, log_name: str) -> None:
    with Path(log_name).open("ab") as log:
        for descriptor in (1, 2):  # the library and the driver write to these directly
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    cases = suite.prepare()
    sender.send([case.name for case in cases])
    for case in cases:
        sender.send(_attempt(suite, case))


def _end_with_parent() -> None:
    """If the command is killed, a hung kernel must not keep the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(suite: Suite, case: Case) -> CaseResult:
    try:
        checks = case.run()
        suite.synchronize()  # or a kernel's fault would be blamed on the next case
        return CaseResult(case.name, checks)
    except Exception as error:
        traceback.print_exc()
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
    try:
        suite.synchronize()
    except Exception:
        sys.exit(_DEVICE_LOST)
    return CaseResult(case.name, [], summary)
