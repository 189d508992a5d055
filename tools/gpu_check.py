"""`make gpu-check`: the GPU tests and compute-sanitizer side by side, then the benchmark on a quiet GPU."""

import ctypes
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tools import kernel_coverage, sanitizers
from tools.environment import CPUS, PYTHON, ROOT, variables

MAX_WORKERS = 12  # each holds a CUDA context
_TESTS = ROOT / "tests"
# The folders of tests/ that exercise each family, without their subfolders. The rest run with every family.
_FAMILIES = {
    "attention": ("attention", "decoding", "masks", "compat", "integrations", "examples", "bench", "runtime"),
    "models": ("bench/models",),
    "moe": ("moe", "selftest"),
    "neighborhood": ("neighborhood", "compat/natten", "integrations/diffusers", "bench/neighborhood"),
    "norm": ("norm", "compat/activation", "bench/norm"),
    "parallel": ("distributed",),
}
_STEPS = {
    **{name: (name,) for name in ("tests", "random", *sanitizers.TOOLS, "bench")},
    "sanitizers": tuple(sanitizers.TOOLS),
}
# A signal cannot interrupt a wait for a hung kernel, so the time limit ends the process from a thread.
_PYTEST = [str(PYTHON), "-m", "pytest", "-q", "--tb=short", "--timeout-method=thread", "--require-gpu"]
_COMPILER_OUTPUT = re.compile(r"\.*tilesieve: \S+ for sm_|ptxas info|\s+\d+ bytes stack frame|$")
_OUTCOME = re.compile(r"\d+ passed|SUMMARY")
_LINES_SHOWN = 40

Job = Callable[[], list[str]]  # returns the names of what failed


def chosen_families(name: str) -> list[str]:
    if name and name not in _FAMILIES:
        raise SystemExit(f"FAMILY is {name!r}, but must be one of: {', '.join(_FAMILIES)}")
    return [name] if name else list(_FAMILIES)


def chosen_steps(names: list[str]) -> set[str]:
    for name in names:
        if name not in _STEPS:
            raise SystemExit(f"STEPS has {name!r}, but may have only: {', '.join(_STEPS)}")
    return {step for name in names or _STEPS for step in _STEPS[name]}


def require_gpu() -> str:
    """Returns the first one's architecture."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        status = driver.cuInit(0) or driver.cuDeviceComputeCapability(*map(ctypes.byref, (major, minor)), 0)
    except OSError:
        status = 1
    if status != 0:
        raise SystemExit("gpu-check needs an NVIDIA GPU, and found none. `make test` runs without one.")
    return f"sm_{major.value}{minor.value}"


def files_of(families: list[str]) -> list[Path]:
    others = {_TESTS / folder for family in _FAMILIES.keys() - families for folder in _FAMILIES[family]}
    others.add(_TESTS / "paddle_front")
    return sorted(file for file in _TESTS.rglob("test_*.py") if file.parent not in others)


def _mentioning(text: str, files: list[Path]) -> list[Path]:
    """Importing the other files, and the models that they use, takes time."""
    return [file for file in files if text in file.read_text()]


def _run(command: list[str], log: Path, extra_variables: dict[str, str]) -> int:
    limit = {"PYTEST_TIMEOUT": os.environ.get("PYTEST_TIMEOUT", "120")}
    with log.open("w") as file:
        environment = variables(**limit, **extra_variables)
        return subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)


def _report(log: Path, passed: bool, start: float, notes: Iterable[str] = ()) -> list[str]:
    lines = [
        line for line in log.read_text(errors="replace").splitlines() if not _COMPILER_OUTPUT.match(line)
    ]
    heading = f"== {log.stem} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s ({log})"
    shown = [line for line in lines if _OUTCOME.search(line)] if passed else lines[-_LINES_SHOWN:]
    print("\n".join([heading, *shown, *notes]))
    return [] if passed else [log.stem]


def _test(log: Path, files: list[Path], marks: str, workers: int) -> list[str]:
    if not files:
        return []
    start = time.monotonic()
    spread = [f"--numprocesses={min(CPUS, workers)}", "--dist=worksteal", "--max-worker-restart=2"]
    status = _run([*_PYTEST, *spread, "-m", marks, "--durations=5", *map(str, files)], log, {})
    return _report(log, status == 0, start)


def _test_jobs(steps: set[str], files: list[Path], logs: Path) -> list[Job]:
    on_ranks = [file for file in files if file.parent.name == "distributed"]
    alone = [file for file in files if file not in on_ranks]

    def in_turn() -> list[str]:
        failed = []
        if "random" in steps:
            failed += _test(logs / "random.log", _mentioning("@seeds(", alone), "gpu and seeded", MAX_WORKERS)
        if "tests" in steps:
            failed += _test(logs / "tests.log", alone, "gpu and not seeded", MAX_WORKERS)
        return failed

    # Each worker starts four ranks of its own for these.
    return [in_turn, partial(_test, logs / "ranks.log", on_ranks if "tests" in steps else [], "gpu", 3)]


def _under_sanitizer(tool: str, slot: int, program: list[str], log: Path) -> tuple[int, sanitizers.Findings]:
    reports = log.with_suffix(".reports")
    reports.write_text("")
    command = [*sanitizers.command(tool, reports, slot), *program]
    status = _run(command, log, sanitizers.variables(tool) | kernel_coverage.RECORDING)
    findings = sanitizers.read_findings(reports.read_text(errors="replace"))
    reports.unlink()
    with log.open("a") as file:
        file.write(findings.digest)
    return status, findings


def _sanitize(tool: str, files: list[Path], log: Path, slot: int) -> list[str]:
    start = time.monotonic()
    tests = [*_PYTEST, "--capture=no", f"--sanitizer={tool}", "-m", "gpu and sanitize", *map(str, files)]
    status, findings = _under_sanitizer(tool, slot, tests, log)
    passed = status == 0 or (status == sanitizers.FOUND_ERRORS and findings.are_excused(tool))
    notes = (
        f"{count} {'excused ' if sanitizers.is_excused(kernel, tool) else ''}reports in {kernel}"
        for kernel, count in findings.counts.items()
    )
    return _report(log, passed, start, notes)


def _find_planted_fault(tool: str, architecture: str, log: Path, slot: int) -> list[str]:
    start = time.monotonic()
    program = [str(PYTHON), "-m", "tools.planted_faults", tool, architecture]
    status, findings = _under_sanitizer(tool, slot, program, log)
    found = status == sanitizers.FOUND_ERRORS and findings.counts["tilesieve_planted"] > 0
    return _report(log, found and not findings.are_excused(tool), start)


def _shares(tool: str, files: list[Path]) -> dict[str, list[Path]]:
    """A process for each folder. The debug kernels are seldom cached, so those get one for each file."""
    by_file = "TILESIEVE_DEBUG" in sanitizers.variables(tool)
    shares: dict[str, list[Path]] = {}
    for file in _mentioning("mark.sanitize", files):
        part = (file.with_suffix("") if by_file else file.parent).relative_to(_TESTS)
        shares.setdefault("-".join((tool, *part.parts)), []).append(file)
    return shares


def _sanitizer_jobs(tools: list[str], files: list[Path], architecture: str, logs: Path) -> list[Job]:
    runs = [
        partial(_sanitize, tool, share, logs / f"{name}.log")
        for tool in sorted(tools, key=lambda tool: tool != "racecheck")  # the slowest first
        for name, share in _shares(tool, files).items()
    ]
    runs += [partial(_find_planted_fault, tool, architecture, logs / f"planted-{tool}.log") for tool in tools]
    return [partial(run, slot) for slot, run in enumerate(runs)]


def _check_coverage(tools: list[str], families: list[str], architecture: str, logs: Path) -> list[str]:
    kernels = {
        each for each in kernel_coverage.listed(architecture) if kernel_coverage.family_of(each) in families
    }
    failed = []
    for tool in tools:
        texts = (
            (logs / f"{name}.log").read_text(errors="replace") for name in _shares(tool, files_of(families))
        )
        missing = kernel_coverage.unreached(kernels, "".join(texts))
        print(f"== {tool} reached {len(kernels) - len(missing)} of {len(kernels)} kernels")
        if missing:
            print("No test marked `sanitize` launched", ", ".join(map(str, missing)))
            failed.append(f"{tool}'s coverage")
    return failed


def check(families: list[str], steps: set[str], bench_flags: list[str], logs: Path) -> None:
    """Every step runs even if another fails, since time on a GPU is often scarce."""
    architecture, files, logs = require_gpu(), files_of(families), ROOT / logs
    logs.mkdir(parents=True, exist_ok=True)
    print(f"The steps' output goes to {logs}")
    failed = []
    tools = [tool for tool in sanitizers.TOOLS if tool in steps]
    if tools and shutil.which(sanitizers.program()) is None:
        print(f"== {sanitizers.program()} is missing; it comes with the CUDA toolkit")
        failed, tools = tools, []

    jobs = _test_jobs(steps, files, logs) + _sanitizer_jobs(tools, files, architecture, logs)
    with ThreadPoolExecutor(max(min(CPUS, MAX_WORKERS) if steps & {"tests", "random"} else CPUS, 3)) as pool:
        failed += [name for names in pool.map(lambda job: job(), jobs) for name in names]
    if tools:
        failed += _check_coverage(tools, families, architecture, logs)
    for family in families if "bench" in steps else ():
        command = [str(PYTHON), "-m", "tilesieve", "bench", family, *bench_flags]
        if subprocess.call(command, cwd=ROOT, env=variables()):
            failed.append(f"bench {family}")
    if failed:
        raise SystemExit(f"gpu-check failed: {', '.join(failed)}")
    print("gpu-check passed")
