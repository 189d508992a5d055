"""`python -m tools TASK`. The Makefile describes the tasks and the variables that they read."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tools import cpp_package, environment, gpu_check, host_sanitizers, lint, native, wheelhouse
from tools.environment import CPUS, PYTHON, ROOT, run


def install_package(*, from_source: bool = False) -> None:
    wheelhouse.use_kernels()
    if not from_source and wheelhouse.is_usable():
        wheelhouse.install()
    else:
        native.build()


def install_test_tools() -> None:
    # The optional packages are too large for a wheelhouse.
    environment.install("demo", "test", *(() if environment.has_wheelhouse() else ("optional",)))


def setup() -> None:
    install_test_tools()
    install_package()


def build() -> None:
    install_test_tools()
    install_package(from_source=True)


def demo() -> None:
    environment.install("demo")
    install_package()
    run(PYTHON, "-m", "tilesieve", "demo")


def test_cpp() -> None:
    native.compile_target("check")
    cpp_package.check(gpu=False)


def check_cpp_on_gpu() -> None:
    gpu_check.require_gpu()
    cpp_package.check(gpu=True)


def test() -> None:
    setup()
    if wheelhouse.is_usable():
        print("Skipping the C++ tests, since the library comes built. `make test-cpp` runs them.")
    else:
        test_cpp()
    run(PYTHON, "-m", "pytest", f"--numprocesses={min(CPUS, gpu_check.MAX_WORKERS)}", "--dist=worksteal")


def test_sanitized() -> None:
    install_test_tools()
    host_sanitizers.check(shlex.split(os.environ["TESTS"]))


def test_paddle() -> None:
    setup()
    environment.install("paddle")
    run(PYTHON, "-m", "pytest", "tests/paddle_front", "tests/docs/test_paddle_blocks.py", "--require-paddle")


def check_gpu() -> None:
    families = gpu_check.chosen_families(os.environ["FAMILY"])
    steps = gpu_check.chosen_steps(os.environ["STEPS"].split())
    gpu_check.require_gpu()
    setup()
    gpu_check.check(families, steps, shlex.split(os.environ["BENCH_FLAGS"]), Path(os.environ["LOGS"]))


def fill_wheelhouse() -> None:
    wheelhouse.fill(os.environ["FOR_PYTHON"], os.environ["GPU_ARCH"], os.environ["KERNELS"].split())


TASKS = {
    "build": build,
    "demo": demo,
    "gpu-check": check_gpu,
    "gpu-check-cpp": check_cpp_on_gpu,
    "install": lambda: cpp_package.install(Path(os.environ["PREFIX"]).expanduser().resolve()),
    "lint": lint.check,
    "setup": setup,
    "test": test,
    "test-cpp": test_cpp,
    "test-paddle": test_paddle,
    "test-sanitized": test_sanitized,
    "wheel": lambda: native.build_wheel(ROOT / "dist"),
    "wheelhouse": fill_wheelhouse,
}

os.environ["PYTHONUNBUFFERED"] = "1"
try:
    TASKS[sys.argv[1]]()
except subprocess.CalledProcessError as error:
    sys.exit(f"Failed: {shlex.join(map(str, error.cmd))}")
