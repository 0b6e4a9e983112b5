"""Finding the manual's pages, and the blocks, links and headings in them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
#: Paths from the root, in an order that every test process agrees on.
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/**/*.md", "recipes/**/README.md")
    for path in ROOT.glob(pattern)
)
SHELLS = ("sh", "bash", "console")

_FENCED = re.compile(
    r"^(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$", re.M | re.S
)


class Block(NamedTuple):
    language: str
    text: str
    #: The lines of the page that come before ``text``.
    offset: int


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    """The page's fenced blocks in these languages, or all of them."""
    content = read(page)
    return [
        Block(
            match["language"],
            re.sub(f"(?m)^{match['indent']}", "", match["text"]),
            content.count("\n", 0, match.start("text")),
        )
        for match in _FENCED.finditer(content)
        if match["language"] in languages or not languages
    ]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page, *languages)]


def prose(page):
    """The page without its fenced blocks."""
    return _FENCED.sub("", read(page))


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def links(page):
    """The targets of the page's links, but for those to other sites."""
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    """The names that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}
