"""The virtual environment in .venv, which borrows the PyTorch of the Python that made it."""

import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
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
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

Command = Sequence[str | Path]


def variables(**extra: str) -> dict[str, str]:
    """The process environment with .venv's programs first, then those of the Python that it borrows from."""
    path = os.pathsep.join([str(VENV / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]])
    return {**os.environ, "PATH": path, **extra}


def run(*command: str | Path, **extra_variables: str) -> None:
    subprocess.run(command, check=True, cwd=ROOT, env=variables(**extra_variables))


def output(*command: str | Path, **extra_variables: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, env=variables(**extra_variables), text=True)


def pip(*arguments: str | Path, **extra_variables: str) -> None:
    run(PYTHON, "-m", "pip", "--disable-pip-version-check", *arguments, **extra_variables)


def create() -> None:
    if (SITE_PACKAGES / "borrowed.pth").exists():
        return
    has_torch = importlib.util.find_spec("torch") is not None
    has_pip = importlib.util.find_spec("pip") is not None
    venv.create(VENV, clear=True, symlinks=True, with_pip=not (has_torch and has_pip))
    lines = []
    if has_torch:
        # A nested environment sees only the base interpreter's packages, so name the folders outright.
        # cuda-pathfinder looks for NVRTC under site.PREFIXES.
        folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        lines = [f"import site; site.addsitedir({folder!r})" for folder in folders + site.getsitepackages()]
        lines.append(f"import site; site.PREFIXES.append({sys.prefix!r})")
    (SITE_PACKAGES / "borrowed.pth").write_text("\n".join(lines))


def install(*groups: str) -> None:
    """Make sure of the run-time dependencies and of these dependency groups."""
    create()
    wanted = {*PROJECT["project"]["dependencies"]}.union(*(PROJECT["dependency-groups"][g] for g in groups))
    record = VENV / "installed.txt"
    installed = set(record.read_text().splitlines()) if record.exists() else set()
    if not wanted <= installed:
        print("Setting up .venv", flush=True)
        pip("install", "--quiet", *sorted(wanted))
        record.write_text("\n".join(sorted(installed | wanted)))
