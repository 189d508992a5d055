"""How compute-sanitizer's four tools are run, and what their reports amount to."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

FOUND_ERRORS = 86  # the status of a program that succeeded, but in which the tool found errors
_FIRST_PORT = 49152
_PORTS_EACH = 16
_FOREIGN = "PyTorch's kernels"
_PREFIX = "========="
_REPORTS_KEPT = 3  # for each kernel: every thread makes a report of its own


class Tool(NamedTuple):
    options: tuple[str, ...]
    variables: dict[str, str]
    excused: tuple[str, ...] = ()  # the kernels whose reports are expected


_ONLY_OURS = ("--kernel-name", "kns=tilesieve")
TOOLS = {
    "memcheck": Tool(_ONLY_OURS, {}),
    # It needs every lane to arrive on a barrier for itself, as they do in a debug build.
    "racecheck": Tool(_ONLY_OURS, {"TILESIEVE_DEBUG": "1"}),
    # It sees only the writes of the kernels that it instruments, so PyTorch's must be among them, though what
    # they read is not our concern. The products fetch tokens in groups, and drop the spare rows' sums.
    "initcheck": Tool(
        ("--check-api-memory-access", "no"),
        {},
        excused=(_FOREIGN, "sm80_product", "sm90_product", "sm120_product"),
    ),
    # Loops set most barriers up, so their number is given. A warp ended at a report would hang the others.
    "synccheck": Tool(
        (*_ONLY_OURS, "--num-cuda-barriers", "128", "--missing-barrier-init-is-fatal", "no"), {}
    ),
}


def program() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("compute-sanitizer") or str(toolkit / "bin" / "compute-sanitizer")


def command(tool: str, reports: Path, slot: int) -> list[str]:
    """What goes before the program to check. Runs side by side need different slots."""
    return [
        program(),
        *("--tool", tool, *TOOLS[tool].options),
        *("--report-api-errors", "no"),  # PyTorch probes the driver with calls that may fail
        *("--error-exitcode", str(FOUND_ERRORS), "--log-file", str(reports)),
        *("--print-limit", "500000", "--show-backtrace", "device", "--demangle", "no"),
        *("--launch-timeout", "300", "--port", str(_FIRST_PORT + slot * _PORTS_EACH)),
    ]


def variables(tool: str) -> dict[str, str]:
    # Inside the caching allocator's large and reused blocks, an overrun or a stale read would go unseen.
    return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **TOOLS[tool].variables}


class Findings(NamedTuple):
    counts: Counter[str]  # of reports, by the kernel's symbol
    total: int | None  # by the tool's own count, if it got that far
    digest: str  # the first few reports of each kernel

    def are_excused(self, tool: str) -> bool:
        return self.total == sum(count for kernel, count in self.counts.items() if is_excused(kernel, tool))


def is_excused(kernel: str, tool: str) -> bool:
    return any(name in kernel for name in TOOLS[tool].excused)


def read_findings(reports: str) -> Findings:
    counts: Counter[str] = Counter()
    kept = []
    for report in re.split(rf"^{_PREFIX} *\n", reports, flags=re.MULTILINE):
        if " at " in report:
            ours = re.search(r"\w*tilesieve\w*", report)
            kernel = ours[0] if ours else _FOREIGN
            counts[kernel] += 1
            if counts[kernel] > _REPORTS_KEPT:
                continue
        kept.append(report)
    total = re.search(r"SUMMARY: (\d+) (?:error|hazard)", reports)
    return Findings(counts, int(total[1]) if total else None, f"{_PREFIX}\n".join(kept))
