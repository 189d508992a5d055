"""Every command, in a process where PyTorch cannot be imported."""

import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilesieve import cli
from tilesieve.bench._page import FAMILIES
from tilesieve.bench._results import RESULTS_FOLDER

ROOT = Path(__file__).parents[2]
ABSENT = "import sys; sys.modules['torch'] = None"
WORKING = {
    "info": "Cache",
    "cache list": "0 kernels",
    "cache clear": "Deleted 0 kernels",
    "precompile --arch sm_80 --list": "mask_sum_lengths",
    "bench report": "Wrote docs/performance.md",
}
REFUSED = [
    *(f"bench {family}" for family in FAMILIES),
    "compress model out",
    "demo",
    "explain attention --tokens 8",
    "precompile --arch sm_80 --model model",
    "profile norm --rows 1 --width 8",
    "selftest",
]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))

    def run(line, prelude=ABSENT):
        program = [sys.executable, "-c", f"{prelude}\nimport tilesieve.__main__", *line.split()]
        return subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)

    return run


def facts_of(result):
    assert result.returncode == 0, result.stderr
    rows = (line.split("  ", 1) for line in result.stdout.splitlines())
    return {name: fact.strip() for name, fact in rows}


def test_no_command_is_left_out():
    commands = {module.name for module in pkgutil.iter_modules(cli.__path__) if module.name[0] != "_"}
    assert {line.split()[0] for line in (*WORKING, *REFUSED)} == commands


@pytest.mark.parametrize(("line", "printed"), WORKING.items())
def test_a_command_that_needs_no_framework_works(command, tmp_path, line, printed):
    shutil.copytree(ROOT / RESULTS_FOLDER, tmp_path / RESULTS_FOLDER)
    (tmp_path / "docs").mkdir()
    result = command(line)
    assert (result.returncode, result.stderr) == (0, "")
    assert printed in result.stdout


@pytest.mark.parametrize("line", REFUSED)
def test_another_names_the_package_that_it_lacks(command, line):
    result = command(line)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "tilesieve: this command needs the Python package torch, which is missing\n"


def test_info_says_what_it_cannot_know(command):
    facts = facts_of(command("info"))
    assert facts["PyTorch"] == "not installed"
    assert "needs PyTorch" in facts["GPU"]
    assert facts["Cache"].startswith("0 kernels")


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_info_shows_why_pytorch_is_broken(command, tmp_path, error):
    (tmp_path / "torch.py").write_text(f"raise {error}('libtorch.so: no such file')")
    facts = facts_of(command("info", "import sys; sys.path.insert(0, '.')"))
    assert facts["PyTorch"] == "unusable: libtorch.so: no such file"
