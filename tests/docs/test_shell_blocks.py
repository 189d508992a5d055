"""The commands in shell blocks. Ours run, or go as far as they can without their long work."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from docs import small_models
from docs.pages import ROOT, blocks
from tilesieve import cli
from tools.environment import PROJECT


def commands_of(block):
    """Each with the output that the page shows, if any."""
    if block.kind == "console":
        parts = (part.partition("\n") for part in re.split(r"^\$ ", block.code, flags=re.MULTILINE)[1:])
        return [(shlex.split(line), shown) for line, _, shown in parts]
    lines = (shlex.split(line, comments=True) for line in block.code.replace("\\\n", "").splitlines())
    return [(words, None) for words in lines if words]


def check_tilesieve(words):
    words = words[: words.index(">")] if ">" in words else words
    if words == ["--version"]:
        with pytest.raises(SystemExit, match="0"):
            cli.main(words)
        return
    cli._parser().parse_args(words)
    if words[0] in ("bench", "demo", "selftest"):
        return
    if words[0] == "compress":
        small_models.save_qwen(words[1])
        words = ["cpu" if word == "cuda" else word for word in words]
    if "--model" in words:
        small_models.save_llama(words[words.index("--model") + 1])
    instead_of_the_work = {"profile": ["--dry-run", "--device=cpu"], "precompile": ["--list"]}
    assert cli.main(words + instead_of_the_work.get(words[0], [])) == 0


def check_make(words):
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", "")
    targets, variables = (
        re.search(f"^{line} (.*)", makefile, re.M)[1].split() for line in ("TASKS =", "export")
    )
    for word in words:
        assert word.split("=")[0] in ([*variables, "PYTHON", "GTEST_FILTER"] if "=" in word else targets)


def check_pip(words):
    assert words[0] == "install"
    pinned = {word for word in words if "==" in word}
    assert pinned <= set(PROJECT["build-system"]["requires"])


def check_python(words):
    pytest.importorskip("transformers")
    runpy.run_path(ROOT / words[0])["parse_arguments"](words[1:])


def check_cmake(words):
    if "-S" in words:
        assert (ROOT / words[words.index("-S") + 1] / "CMakeLists.txt").exists()


def check_cpp_example(words):
    source = (ROOT / "examples/cpp/main.cpp").read_text()
    assert all(f'"{flag}"' in source for flag in words)


CHECKS = {
    "tilesieve": check_tilesieve,
    "make": check_make,
    "pip": check_pip,
    "python": check_python,
    "cmake": check_cmake,
    "example": check_cpp_example,
}
COMMANDS = [
    pytest.param(words, shown, id=f"{block}-{index}")
    for block in blocks("sh", "console")
    for index, (words, shown) in enumerate(commands_of(block))
]


@pytest.mark.parametrize(("words", "shown"), COMMANDS)
def test_the_command_is_valid(words, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))
    CHECKS[Path(words[0]).name](words[1:])
    if shown is not None:
        assert capsys.readouterr().out.strip() == shown.strip()
