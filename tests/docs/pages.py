"""The README and the manual, as a Markdown renderer sees them."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def spans(page):
    return [token.content for token in inline(page, "code_inline")]


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in inline(page, "link_open", "image")]


def anchors(page):
    """As GitHub makes them."""
    found = []
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            found.append(re.sub(r"[^\w\- ]", "", "".join(one.content for one in token.children).lower()))
    return {
        name.replace(" ", "-") + (f"-{repeats}" if (repeats := found[:at].count(name)) else "")
        for at, name in enumerate(found)
    }


def first_column(page, heading):
    """The code spans in the first column of the table that starts with this heading, a list for each row."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE)[1]
    return [re.findall(r"`(.*?)`", row.split(" | ")[0]) for row in rows.splitlines()]


BLOCKS = [
    Block(page, token.map[0] + 1, token.info.strip(), token.content)
    for page in PAGES
    for token in tokens(page)
    if token.type in ("fence", "code_block")
]
