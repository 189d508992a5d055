"""The README and docs/*.md, read into code blocks, links and anchors.

A fence names its language, and may say more after it:

    python              runs, after the page's earlier blocks and with the names from preludes.py
    python signature    is compared with the real function
    cpp                 is compiled
    cpp FILE            is an excerpt of FILE, as may be a block in any language
    sh, console         has its commands checked, and under `console` their output
    text                is not code
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^ *(```+|~~~+)(.*?)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    section: str
    kind: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def source_file(self):
        """The file of which this is an excerpt, if any."""
        return ROOT / self.kind.split()[-1] if "/" in self.kind else None


def prose(page):
    """With every other character where it was."""
    return _FENCED.sub(lambda block: re.sub(".", " ", block[0]), page.read_text())


def headings(text):
    return re.findall(r"^#+ (.*)", text, re.MULTILINE)


def _blocks_of(page):
    text, outside = page.read_text(), prose(page)
    for found in _FENCED.finditer(text):
        line = text.count("\n", 0, found.start(3)) + 1
        section = headings(outside[: found.start()])[-1]
        yield Block(page, line, section, found[2].strip(), textwrap.dedent(found[3]))


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]


def blocks(*kinds):
    return [block for block in BLOCKS if block.kind in kinds]
