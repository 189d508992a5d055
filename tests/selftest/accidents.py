"""A suite whose second case goes wrong on request. It needs no PyTorch, so its process starts quickly."""

import ctypes
import os
import resource
import signal
import sys
from dataclasses import dataclass

from tilesieve._selftest.results import Case, Check


def right():
    return [Check("out", 0.001, 0.02)]


@dataclass
class Suite:
    accident: str
    device_is_lost: bool = False

    def prepare(self):
        if self.accident == "no_start":
            raise ImportError("no such library")
        return [Case("first", right), Case("second", getattr(self, self.accident)), Case("third", right)]

    def synchronize(self):
        if self.device_is_lost:
            raise RuntimeError("an illegal memory access")

    def none(self):
        return right()

    def wrong(self):
        return [*right(), Check("d_q", 0.5, 0.02, "3 of [4] wrong")]

    def nan(self):
        return [Check("out", float("nan"), 0.02)]

    def no_checks(self):
        return []

    def exception(self):
        raise RuntimeError("no such kernel\nand its long log")

    def crash(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(1, b"last words \xff\n")
        ctypes.string_at(0)

    def quiet_exit(self):
        sys.exit(0)

    def late_fault(self):
        self.device_is_lost = True
        return right()

    def hang(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pause()
