import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from .pages import PAGES, README, ROOT, name_of, tokens


def anchors(page):
    seen = Counter()
    for before, token in pairwise(tokens(page)):
        if before.type == "heading_open":
            title = "".join(child.content for child in token.children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def local_links(page):
    """The file and the anchor of each link or image that stays in the project."""
    for token in tokens(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                url = urlsplit(child.attrs.get("href", child.attrs.get("src")))
                if not url.scheme:
                    target = page.parent / unquote(url.path) if url.path else page
                    yield target.resolve(), unquote(url.fragment)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in local_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    pages = {page.resolve() for page in ROOT.glob("docs/*.md")}
    assert pages <= {target for target, _ in local_links(README)}


def test_every_example_is_linked():
    linked = {target for page in PAGES for target, _ in local_links(page)}
    assert {path.resolve() for path in ROOT.glob("examples/[!._]*")} <= linked
