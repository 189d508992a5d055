"""`make test-sanitized`: the host code under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
from pathlib import Path

from tools import native
from tools.environment import BUILD, CPUS, PYTHON, ROOT, output, run

_TREE = BUILD / "sanitized"
_FLAGS = (
    "-O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS "
    "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
)
_DEFINITIONS = ("-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS={_FLAGS}")
_FOLDERS = ("attention", "compat", "decoding", "masks", "moe", "neighborhood", "norm", "robustness")


def check(python_tests: list[str]) -> None:
    os.environ.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")
    native.compile_target("check", _TREE, _DEFINITIONS)
    native.compile_target("tilesieve", _TREE, _DEFINITIONS)
    tests = python_tests or [f"tests/{folder}" for folder in _FOLDERS]
    # Were stderr captured too, a report would be lost with the process.
    pytest = ["pytest", "-q", "--capture=sys", f"--numprocesses={CPUS}", "--dist=worksteal", "-m", "not gpu"]
    run(
        PYTHON,
        *("-m", *pytest, *tests),
        PYTHONPATH=str(_link_package()),
        # Python itself is not instrumented, and the runtime must find C++'s `throw` as it starts.
        LD_PRELOAD=" ".join(map(_compilers_library, ("libasan.so", "libstdc++.so"))),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",  # Python frees little at its exit
    )


def _link_package() -> Path:
    """A folder from which the checkout's Python files are imported with the sanitized library."""
    package = _TREE / "python" / "tilesieve"
    shutil.rmtree(package, ignore_errors=True)
    package.mkdir(parents=True)
    for path in (ROOT / "python" / "tilesieve").iterdir():
        if path.name not in ("_bundle", "__pycache__"):
            (package / path.name).symlink_to(path)
    native.link_bundle(_TREE, package)
    return package.parent


def _compilers_library(name: str) -> str:
    return output(os.environ.get("CXX", "c++"), f"-print-file-name={name}").strip()
