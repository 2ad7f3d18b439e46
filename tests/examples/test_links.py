"""The links between the pages of the manual."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.support.markdown_examples import REPOSITORY_ROOT, parse_page

MANUAL_PAGES = sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))
OTHER_PAGES = [
    REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "examples/README.md")
]


@cache
def list_anchors(page):
    return {
        re.sub(r"[^\w -]", "", inline.content.lower()).replace(" ", "-")
        for token, inline in pairwise(parse_page(page))
        if token.type == "heading_open"
    }


def list_internal_links(page):
    """Returns (target path, anchor) for each relative link and image."""
    urls = [
        urlsplit(child.attrs.get("href") or child.attrs["src"])
        for token in parse_page(page)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


@pytest.mark.parametrize(
    "page", OTHER_PAGES + MANUAL_PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT))
)
def test_every_internal_link_resolves(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in list_internal_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]

    assert not broken_links


def test_table_of_contents_lists_every_page():
    contents_page = REPOSITORY_ROOT / "docs/README.md"

    linked_pages = {target for target, _ in list_internal_links(contents_page)}

    assert set(MANUAL_PAGES) - linked_pages == {contents_page}
