"""The development build: incremental, and with Python files and kernels read from the checkout."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from tools import environment
from tools.environment import BUILD, CPUS, PROJECT, PYTHON, ROOT, output, pip, pip_install, run

TREE = BUILD / "native"
_RELEASE = ("-DCMAKE_BUILD_TYPE=Release",)
# Kept out of .venv, where their CUDA headers could shadow those that match PyTorch's NVRTC.
HEADERS = BUILD / "requirements"
_REQUIRES: list[str] = PROJECT["build-system"]["requires"]
HEADER_PACKAGES = [
    *(name for name in _REQUIRES if name.startswith(("apache-tvm-ffi", "nvidia-"))),
    "nvidia-cuda-crt==13.0.*",  # for the tests that compile CUTLASS on the host
]
BACKEND_PACKAGES = [name for name in _REQUIRES if name not in HEADER_PACKAGES]


def _install_requirements() -> None:
    environment.install("build", also=BACKEND_PACKAGES)
    record = HEADERS / "installed.txt"
    if not record.exists() or record.read_text().splitlines() != HEADER_PACKAGES:
        print("Fetching", ", ".join(HEADER_PACKAGES))
        shutil.rmtree(HEADERS, ignore_errors=True)
        shutil.rmtree(TREE, ignore_errors=True)
        pip_install("--no-deps", "--target", HEADERS, *HEADER_PACKAGES)
        record.write_text("\n".join(HEADER_PACKAGES))


def _build_variables() -> dict[str, str]:
    ccache = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(ROOT)}
    return {
        "PYTHONPATH": str(HEADERS),
        "CXX": os.environ.get("CXX", "c++"),  # one name in both builds, so that ccache serves the second
        "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(CPUS)),
        **(ccache if shutil.which("ccache") else {}),
    }


def configure(tree: Path = TREE, flavour: Sequence[str] = _RELEASE) -> None:
    _install_requirements()
    definitions = (
        *flavour,
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        "-DTILESIEVE_TESTS=ON",
        f"-DPython_EXECUTABLE={PYTHON}",
    )
    output("cmake", "-S", ROOT, "-B", tree, "-GNinja", *definitions, **_build_variables())


def compile_target(target: str, tree: Path = TREE, flavour: Sequence[str] = _RELEASE) -> None:
    configure(tree, flavour)
    run("cmake", "--build", tree, "--target", target, **_build_variables())


def link_bundle(tree: Path, package: Path) -> None:
    (tree / "bundle" / "version").write_text(output(PYTHON, "-m", "setuptools_scm"))
    link = package / "_bundle"
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(tree / "bundle", package))


def build() -> None:
    """Build the library, and make .venv import the package from the checkout."""
    compile_target("tilesieve")
    link_bundle(TREE, ROOT / "python" / "tilesieve")
    environment.import_package_from(ROOT / "python")


def build_wheel(folder: Path) -> None:
    _install_requirements()
    print("Building the wheel")
    for old in folder.glob("tilesieve-*.whl"):
        old.unlink()
    options = ("--no-deps", "--no-build-isolation", f"--config-settings=build-dir={BUILD / 'wheel'}")
    pip("wheel", *options, "--wheel-dir", folder, ROOT, **_build_variables())
