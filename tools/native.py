"""The development build: incremental, and with Python files and kernels read from the checkout."""

import os
import shutil

from tools import environment
from tools.environment import BUILD, PROJECT, PYTHON, ROOT, SITE_PACKAGES, output, pip, run

TREE = BUILD / "native"
# Kept out of .venv, where their CUDA headers could shadow those that match PyTorch's NVRTC.
REQUIREMENTS = BUILD / "requirements"
HEADER_PACKAGES = [
    name for name in PROJECT["build-system"]["requires"] if name.startswith(("apache", "nvidia"))
]


def install_requirements() -> None:
    environment.install("build")
    record = REQUIREMENTS / "installed.txt"
    if not record.exists() or record.read_text().splitlines() != HEADER_PACKAGES:
        shutil.rmtree(REQUIREMENTS, ignore_errors=True)
        shutil.rmtree(TREE, ignore_errors=True)
        pip("install", "--quiet", "--no-deps", "--no-compile", "--target", REQUIREMENTS, *HEADER_PACKAGES)
        record.write_text("\n".join(HEADER_PACKAGES))


def build_variables() -> dict[str, str]:
    launcher = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(ROOT)}
    return {"PYTHONPATH": str(REQUIREMENTS), **(launcher if shutil.which("ccache") else {})}


def compile_targets(*targets: str) -> None:
    install_requirements()
    if not (TREE / "build.ninja").exists():
        options = ["CMAKE_BUILD_TYPE=Release", "CMAKE_EXPORT_COMPILE_COMMANDS=ON", "TILESIEVE_TESTS=ON"]
        definitions = [f"-D{option}" for option in (*options, f"Python_EXECUTABLE={PYTHON}")]
        run(
            "cmake",
            "-S",
            ROOT,
            "-B",
            TREE,
            "-GNinja",
            "--log-level=WARNING",
            *definitions,
            **build_variables(),
        )
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    run("cmake", "--build", TREE, "--parallel", jobs, "--target", *targets, **build_variables())


def build() -> None:
    """Build the library, and make .venv import the package from the checkout."""
    compile_targets("tilesieve")
    (TREE / "bundle" / "version").write_text(output(PYTHON, "-m", "setuptools_scm"))
    link = ROOT / "python" / "tilesieve" / "_bundle"
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(TREE / "bundle", link.parent))
    (SITE_PACKAGES / "tilesieve.pth").write_text(str(ROOT / "python"))
