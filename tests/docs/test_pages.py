"""The manual's links lead somewhere, and its settings and records can be read."""

import json

import pytest

from lhotse_ext.config import load_yaml
from tests.docs.pages import PAGES, ROOT, SHELLS, anchors, blocks, links, pages_with, prose


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests(page):
    """As one would that is marked ``py``, has no language or is never closed."""
    assert {block.language for block in blocks(page)} <= {"python", "yaml", "json", "text", *SHELLS}
    assert "```" not in prose(page) and "~~~" not in prose(page)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_can_be_reached_from_the_readme():
    reached = [(ROOT / "README.md").resolve()]
    for page in reached:
        for link in links(page):
            target = (page.parent / link.partition("#")[0]).resolve()
            target = target / "README.md" if target.is_dir() and not link.startswith("#") else target
            if target.suffix == ".md" and target.exists() and target not in reached:
                reached.append(target)
    assert not [page for page in PAGES if (ROOT / page).resolve() not in reached]


@pytest.mark.parametrize("page", pages_with("yaml", "json"))
def test_yaml_and_json_lines_parse(page, tmp_path):
    for block in blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(block.text, encoding="utf-8")
        assert load_yaml(tmp_path / "config.yaml")
    for block in blocks(page, "json"):
        assert all(json.loads(line) for line in block.text.splitlines())
