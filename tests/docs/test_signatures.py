"""Blocks that give a function's parameters."""

import ast
import importlib
import inspect
import operator
import re

import pytest

from docs.pages import blocks

# Where a page's functions are, if not in `tilesieve`, its `masks` or its `nn`.
MODULES = {
    "activation.md": "tilesieve.compat.activation",
    "diffusers.md": "tilesieve.integrations.diffusers",
    "flashmask.md": "tilesieve.compat.flashmask.frontend.torch",
}
PADDLE_SECTION = "Paddle, and the dispatcher"


def find(name, page):
    for module in [MODULES[page]] if page in MODULES else ["tilesieve", "tilesieve.masks", "tilesieve.nn"]:
        if name.split(".")[0] in importlib.import_module(module).__all__:
            return operator.attrgetter(name)(importlib.import_module(module))
    pytest.fail(f"{name} is not public")


def without_annotations(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def assert_signatures_match(block, find):
    entries = re.split(r"\n(?=\w)", block.code)
    for entry in entries:
        name, parameters = re.match(r"(?:[\w, ]+ = )?([\w.]+)(\(.*)", entry, re.DOTALL).groups()
        real = without_annotations(find(name, block.page.name))
        if ", *, ...)" in parameters:  # the keywords are given elsewhere
            parameters = parameters.replace(", *, ...)", ")")
            real = inspect.Signature([p for p in real.parameters.values() if p.kind < p.KEYWORD_ONLY])
        call = parameters[: parameters.rindex(")") + 1]
        assert ast.unparse(ast.parse(f"def f{call}: ...")) == ast.unparse(ast.parse(f"def f{real}: ..."))


@pytest.mark.parametrize(
    "block", [block for block in blocks("python signature") if block.section != PADDLE_SECTION], ids=str
)
def test_a_signature_is_the_real_one(block):
    if block.page.name == "diffusers.md":
        pytest.importorskip("diffusers")
    assert_signatures_match(block, find)
