"""Links, excerpts, and that no block escapes the other tests here."""

import json
import re

import pytest

from docs.pages import BLOCKS, PAGES, ROOT, blocks, headings, prose
from docs.preludes import PRELUDES
from moe.checkpoint_files import random_layer, write_checkpoint
from tilesieve.nn import SparseExperts

KINDS = {"python", "python signature", "cpp", "sh", "console", "json", "text"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them."""
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings(prose(page))]
    return {f"{name}-{n}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.is_relative_to(ROOT) and target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@each_page
def test_the_files_that_it_names_exist(page):
    paths = re.findall(r"`((?:examples|kernels|python|src|tests|tools)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_block_is_of_a_kind_that_is_checked():
    assert [str(block) for block in BLOCKS if block.kind not in KINDS and not block.source_file] == []
    assert [page.name for page in PAGES if "```" in prose(page)] == []


def test_every_prelude_has_a_block():
    places = {(block.page.name, section) for block in blocks("python") for section in (None, block.section)}
    assert PRELUDES.keys() - places == set()


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.source_file], ids=str)
def test_an_excerpt_is_in_its_file(block):
    assert " ".join(block.code.split()) in " ".join(block.source_file.read_text().split())


@pytest.mark.parametrize("block", blocks("json"), ids=str)
def test_a_checkpoint_with_this_configuration_loads(block, tmp_path):
    entries, _ = random_layer("model.layers.0.mlp.experts", experts=2, hidden=32, inner=32)
    write_checkpoint(tmp_path, entries, {"quantization_config": json.loads(block.code)})
    assert SparseExperts.from_pretrained(tmp_path, 0, device="cpu").quantize_activations
