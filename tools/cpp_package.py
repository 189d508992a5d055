"""The installation for C++ users, and its check."""

import subprocess
import tempfile
from pathlib import Path

from tools import native
from tools.environment import ROOT, output, run, variables


def install(prefix: Path) -> None:
    native.compile_target("tilesieve_shared")
    output("cmake", "--install", native.TREE, "--prefix", prefix)
    print(f"Installed in {prefix}")


def check(*, gpu: bool) -> None:
    """Run examples/cpp against a prefix that has been moved since it was installed."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        install(scratch / "installed")
        prefix = (scratch / "installed").rename(scratch / "moved prefix")
        _require_self_contained(prefix)

        tree = scratch / "example"
        definitions = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit={not gpu}")
        output("cmake", "-S", ROOT / "examples" / "cpp", "-B", tree, "-GNinja", *definitions)
        run("cmake", "--build", tree)
        for flags in ([], ["--gpu"]) if gpu else ([],):
            _run_example([str(tree / "example"), *flags], prefix)


def _require_self_contained(prefix: Path) -> None:
    """The checkout and the Python packages are still here, so the example would not miss them."""
    for file in prefix.rglob("*"):
        if file.is_symlink() and not file.resolve().is_relative_to(prefix):
            raise SystemExit(f"{file} links out of the prefix")
        if file.suffix == ".cmake" and f'"{ROOT}/' in file.read_text().replace(";", '"'):
            raise SystemExit(f"{file} names the checkout")
    (library,) = prefix.rglob("libtilesieve.so")
    needed = output("ldd", library)
    if any(name in needed for name in ("libpython", "libtvm", "libcuda", "libnvrtc")):
        raise SystemExit(f"{library} should need only the C++ runtime, but needs\n{needed}")


def _run_example(command: list[str], prefix: Path) -> None:
    result = subprocess.run(command, env=variables(), stdout=subprocess.PIPE, text=True)
    print(result.stdout, end="")
    result.check_returncode()
    sources = Path(result.stdout.splitlines()[0].partition(" are in ")[2])
    wanted = ("kernels/masks/mask.h", "third_party/versions", "third_party/cccl/cuda/std/cstdint")
    if not sources.is_relative_to(prefix) or not all((sources / name).is_file() for name in wanted):
        raise SystemExit(f"The library did not find its kernels' sources in {prefix}")
