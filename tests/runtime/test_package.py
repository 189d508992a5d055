import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilesieve
from tilesieve._native import library
from tilesieve.torch._library import library_for

ROOT = Path(__file__).parents[2]


def without_pytorch(code):
    program = f"import sys; sys.modules['torch'] = None\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_loads_without_pytorch_and_opens_no_cuda_library():
    result = without_pytorch(
        "import tilesieve._native as n; n.library(); print(open('/proc/self/maps').read())"
    )
    assert "libtilesieve.so" in result.stdout, result.stderr
    assert not re.search(r"libcuda|libnvrtc", result.stdout)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_version_names_a_commit():
    printed = subprocess.check_output([sys.executable, "-m", "tilesieve", "--version"], text=True)
    assert printed == f"tilesieve {tilesieve.__version__}\n"
    commit = re.search(r"\+g([0-9a-f]+)", printed)[1]
    assert subprocess.check_output(["git", "cat-file", "-t", commit], cwd=ROOT) == b"commit\n"


def test_public_names_resolve_and_others_do_not():
    assert all(hasattr(tilesieve, name) for name in tilesieve.__all__)
    assert not hasattr(tilesieve, "atention")


@pytest.mark.parametrize("header", sorted((ROOT / "include").rglob("*.h")), ids=lambda path: path.name)
def test_a_public_header_serves_users_of_the_installed_library(header):
    text = header.read_text()
    assert all(name.startswith("tilesieve/") for name in re.findall(r'#include "(.*)"', text))
    # The shared library hides whatever is declared without this.
    assert set(re.findall(r"^namespace (.*)tilesieve", text, re.MULTILINE)) == {
        '[[gnu::visibility("default")]] '
    }


def test_cpu_threads_follow_pytorch():
    before = torch.get_num_threads()
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            assert library_for(torch.empty(0)).worker_count() == threads
    finally:
        torch.set_num_threads(before)


def test_an_invalid_argument_becomes_a_value_error():
    with pytest.raises(ValueError, match="CPU threads is 0, but must be at least 1"):
        library().set_worker_count(0)
