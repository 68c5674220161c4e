"""Reads the README and docs/ as a Markdown renderer does."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    code: str


def blocks(page: str) -> Iterator[Block]:
    heading, tokens = "", _tokens(page)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif token.type == "fence":
            yield Block(page, heading, token.info, token.content)


def links(page: str) -> list[str]:
    """The targets of its links and images."""
    targets = (span.attrs.get("href") or span.attrs.get("src") for span in _spans(page))
    return [str(target) for target in targets if target]


def code_spans(page: str) -> list[str]:
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def anchors(page: str) -> set[str]:
    """As GitHub makes them, with a number after a heading that repeats."""
    tokens = _tokens(page)
    headings = Counter(
        "".join(span.content for span in tokens[index + 1].children)
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    )
    return {
        re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") + (f"-{copy}" if copy else "")
        for heading, count in headings.items()
        for copy in range(count)
    }


@cache
def _tokens(page: str) -> list[Token]:
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def _spans(page: str) -> Iterator[Token]:
    return (span for token in _tokens(page) for span in token.children or ())
