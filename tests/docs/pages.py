"""The project's Markdown, parsed as GitHub parses it."""

import ast
import asyncio
import inspect
from itertools import pairwise

from markdown_it import MarkdownIt

from ..support.children import ROOT

README = ROOT / "README.md"
PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *(
            page
            for folder in ROOT.glob("[!.]*/")
            if not (folder / "pyvenv.cfg").exists()
            for page in folder.rglob("*.md")
        ),
    ]
)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def fences(page):
    """Each fenced block's language and text. The text keeps its line numbers, for tracebacks."""
    blocks = [token for token in tokens(page) if token.type == "fence"]
    return [(block.info, "\n" * (block.map[0] + 1) + block.content) for block in blocks]


def table_rows(page):
    """Each row of each table's body, as a list of its cells' inline tokens."""
    rows = []
    for before, token in pairwise(tokens(page)):
        if token.type == "td_open" and before.type == "tr_open":
            rows.append([])
        elif before.type == "td_open":
            rows[-1].append(token.children)
    return rows


def compiled(code, page, mode="exec"):
    return compile(code, page, mode, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def evaluate(code, names):
    """Run compiled code as `python -m asyncio` would, with `await` allowed at the top."""
    result = eval(code, names)
    return asyncio.run(result) if code.co_flags & inspect.CO_COROUTINE else result
