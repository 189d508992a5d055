"""The virtual environment in .venv, which borrows the PyTorch of the Python that made it."""

import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterable
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
SITE_PACKAGES = VENV / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
WHEELHOUSE = ROOT / "wheelhouse"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
CPUS = len(os.sched_getaffinity(0))


def variables(**extra: str) -> dict[str, str]:
    """The process's variables, with .venv's programs first on the path and then those that it borrows."""
    path = os.pathsep.join([*(f"{prefix}/bin" for prefix in (VENV, *site.PREFIXES)), os.environ["PATH"]])
    return {**os.environ, "PATH": path, **extra}


def run(*command: str | Path, **extra_variables: str) -> None:
    subprocess.run(command, check=True, cwd=ROOT, env=variables(**extra_variables))


def output(*command: str | Path, **extra_variables: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, env=variables(**extra_variables), text=True)


def pip(*arguments: str | Path, **extra_variables: str) -> None:
    run(PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments, **extra_variables)


def wheel_folder(python_version: str = sysconfig.get_python_version()) -> Path:
    return WHEELHOUSE / f"python{python_version}"


def has_wheelhouse() -> bool:
    return wheel_folder().is_dir()


def pip_install(*arguments: str | Path) -> None:
    command = ("install", "--no-compile", *arguments)  # most of PyTorch is never imported
    if has_wheelhouse():
        try:
            return pip(*command, "--no-index", "--find-links", wheel_folder())
        except subprocess.CalledProcessError:
            print("wheelhouse/ lacks that, so trying the package index")
    return pip(*command)


def _create() -> None:
    print(f"Making .venv from {sys.executable}")
    venv.create(VENV, symlinks=True)
    if importlib.util.find_spec("torch") is not None:
        # A nested environment can inherit only the base interpreter's packages, so name the folders outright.
        folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        lines = [f"import site; site.addsitedir({folder!r})" for folder in folders + site.getsitepackages()]
        lines.append(f"import site; site.PREFIXES.append({sys.prefix!r})")  # where cuda-pathfinder looks
        # Path files are read in order of name, and ours must come before an installed Tilesieve.
        (SITE_PACKAGES / "zz_borrowed.pth").write_text("\n".join(lines))


def requirements(*groups: str) -> list[str]:
    """The run-time dependencies, and those of these groups in pyproject.toml."""
    grouped = (name for group in groups for name in PROJECT["dependency-groups"][group])
    return [*PROJECT["project"]["dependencies"], *grouped]


def install(*groups: str, also: Iterable[str] = ()) -> None:
    if not PYTHON.exists():
        _create()
    wanted = {*requirements(*groups), *also}
    record = VENV / "installed.txt"
    installed = set(record.read_text().splitlines()) if record.exists() else set()
    if missing := sorted(wanted - installed):
        print("Making sure of", ", ".join(missing))
        if subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode != 0:
            output(PYTHON, "-m", "ensurepip")
        pip_install(*sorted(wanted))
        record.write_text("\n".join(sorted(installed | wanted)))


def import_package_from(folder: Path) -> None:
    (SITE_PACKAGES / "tilesieve.pth").write_text(str(folder))
