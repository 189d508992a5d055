"""`make lint`: every linter runs, and any finding fails it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from tools import environment, native
from tools.environment import CPUS, PYTHON, ROOT, variables


def _files(folders: tuple[str, ...], suffixes: tuple[str, ...]) -> list[str]:
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def _passes(name: str, command: list[str]) -> bool:
    result = subprocess.run(
        command, cwd=ROOT, env=variables(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(f"ok      {name}" if result.returncode == 0 else f"FAILED  {name}\n{result.stdout}")
    return result.returncode == 0


def check() -> None:
    environment.install("demo", "optional", "lint")
    native.configure()
    cpp_files = _files(("examples", "include", "kernels", "src", "tests"), (".h", ".cuh", ".cpp"))
    commands = {
        "ruff check": ["ruff", "check"],
        "ruff format": ["ruff", "format", "--check"],
        "clang-format": ["clang-format", "--dry-run", "--Werror", *cpp_files],
        "mypy": [str(PYTHON), "-m", "mypy"],
    }
    for source in _files(("examples", "src", "tests"), (".cpp",)):
        commands[f"clang-tidy {source}"] = ["clang-tidy", "--quiet", "-p", str(native.TREE), source]
    with ThreadPoolExecutor(CPUS) as pool:
        failures = list(pool.map(_passes, commands, commands.values())).count(False)
    if failures:
        raise SystemExit(f"{failures} of {len(commands)} checks failed")
