"""`make gpu-check`: the GPU tests and compute-sanitizer side by side, then the benchmark on a quiet GPU."""

import ctypes
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.environment import CPUS, PYTHON, ROOT, variables

MAX_WORKERS = 12  # each holds a CUDA context
# The folders of tests/ that exercise each family, without their subfolders.
_FAMILIES = {
    "attention": ("attention", "decoding", "masks", "compat", "integrations", "examples", "bench", "runtime"),
    "moe": ("moe", "selftest"),
    "neighborhood": ("neighborhood", "compat/natten", "integrations/diffusers", "bench/neighborhood"),
    "norm": ("norm", "compat/activation", "bench/norm"),
    "parallel": ("distributed",),
}
_LINES_SHOWN = 40


class Step(NamedTuple):
    name: str
    command: list[str]
    variables: dict[str, str]


def chosen_families(name: str) -> list[str]:
    if name and name not in _FAMILIES:
        raise SystemExit(f"FAMILY is {name!r}, but must be one of: {', '.join(_FAMILIES)}")
    return [name] if name else list(_FAMILIES)


def require_gpu() -> None:
    try:
        found = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        found = False
    if not found:
        raise SystemExit("gpu-check needs an NVIDIA GPU, and found none. `make test` runs without one.")


def _test_steps(families: list[str]) -> list[Step]:
    folders = {ROOT / "tests" / folder for family in families for folder in _FAMILIES[family]}
    files = sorted(file for folder in folders for file in folder.glob("test_*.py"))
    # A signal cannot interrupt a wait for a hung kernel, so the time limit ends the process from a thread.
    pytest = [str(PYTHON), "-m", "pytest", "-q", "--tb=short", "--timeout-method=thread", "--require-gpu"]
    limit = {"PYTEST_TIMEOUT": os.environ.get("PYTEST_TIMEOUT", "120")}
    on_ranks = [file for file in files if file.parent.name == "distributed"]
    steps = []
    # Each worker starts four ranks of its own for those.
    for name, chosen, workers in (
        ("tests", set(files) - set(on_ranks), MAX_WORKERS),
        ("ranks", set(on_ranks), 3),
    ):
        spread = [f"--numprocesses={min(CPUS, workers)}", "--dist=worksteal", "--max-worker-restart=2"]
        if chosen:
            steps.append(
                Step(name, [*pytest, *spread, "-m", "gpu", "--durations=5", *map(str, sorted(chosen))], limit)
            )

    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    sanitizer = shutil.which("compute-sanitizer") or str(toolkit / "bin" / "compute-sanitizer")
    # Only our kernels are instrumented, and PyTorch probes the driver with calls that may fail.
    options = ["--kernel-name", "kns=tilesieve", "--report-api-errors", "no"]
    options += ["--error-exitcode", "1", "--print-limit", "10", "--launch-timeout", "300"]
    # Inside the caching allocator's large blocks, an overrun would go unseen.
    uncached = {**limit, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # Importing the other files, and the models that they use, would be slow under a sanitizer.
    marked = ["-m", "gpu and sanitize", *(str(file) for file in files if "mark.sanitize" in file.read_text())]
    # racecheck needs every lane to arrive on a barrier for itself, as they do in a debug build.
    for tool, extra in (("memcheck", {}), ("racecheck", {"TILESIEVE_DEBUG": "1"})):
        command = [sanitizer, "--tool", tool, *options, *pytest, *marked]
        steps.append(Step(tool, command, uncached | extra))
    return steps


def _run_logged(step: Step, logs: Path) -> bool:
    log = logs / f"{step.name}.log"
    start = time.monotonic()
    if shutil.which(step.command[0]) is None:
        print(f"== {step.name} FAILED: {step.command[0]} is missing; it comes with the CUDA toolkit")
        return False
    with log.open("w") as file:
        status = subprocess.call(
            step.command, cwd=ROOT, env=variables(**step.variables), stdout=file, stderr=file
        )
    passed = status == 0
    tail = log.read_text(errors="replace").splitlines()[-(2 if passed else _LINES_SHOWN) :]
    heading = f"== {step.name} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s ({log})"
    print("\n".join([heading, *tail]))
    return passed


def check(families: list[str], bench_flags: list[str], logs: Path) -> None:
    """Every step runs even if another fails, since time on a GPU is often scarce."""
    logs.mkdir(parents=True, exist_ok=True)
    steps = _test_steps(families)
    print(f"Running {', '.join(step.name for step in steps)}; their output goes to {logs}")
    with ThreadPoolExecutor(len(steps)) as pool:
        outcomes = list(pool.map(lambda step: _run_logged(step, logs), steps))
    failed = [step.name for step, passed in zip(steps, outcomes, strict=True) if not passed]
    for family in families:
        if subprocess.call(
            [PYTHON, "-m", "tilesieve", "bench", family, *bench_flags], cwd=ROOT, env=variables()
        ):
            failed.append(f"bench {family}")
    if failed:
        raise SystemExit(f"gpu-check failed: {', '.join(failed)}")
    print("gpu-check passed")
