"""`info`."""

import json
from argparse import Namespace
from collections.abc import Iterator

from .._formats.base import Extent
from .._transfer.context import Transfer
from . import terminal
from .contents import Contents, open_contents, run_transfer


async def _look(transfer: Transfer, source: object) -> tuple[Contents, list[Extent]]:
    async with open_contents(transfer, source) as contents:
        if contents.extents is not None:
            return contents, contents.extents
        extents = []
        async for extent in contents.walk():
            extents.append(extent)
            contents.records.check_count(len(extents))
        return contents, extents


def _as_json(contents: Contents, readable: list[Extent], refused: list[Extent]) -> Iterator[str]:
    tensors = [
        {
            "name": each.name,
            "dtype": str(each.layout.dtype),
            "shape": each.layout.shape,
            "nbytes": each.layout.nbytes,
        }
        for each in readable
    ]
    yield json.dumps(
        {
            "format": contents.kind,
            "nbytes": sum(each.layout.nbytes for each in readable),
            "metadata": contents.metadata,
            "tensors": tensors,
            "unreadable": [{"name": each.name, "reason": each.refusal} for each in refused],
        }
    )


def _as_text(contents: Contents, readable: list[Extent], refused: list[Extent]) -> Iterator[str]:
    total = terminal.size(sum(each.layout.nbytes for each in readable))
    yield f"{contents.kind}, {terminal.counted(len(readable), 'tensor')}, {total}"
    rows = [("name", "dtype", "shape", "size")]
    for each in readable:
        dtype, shape, nbytes, _ = each.layout
        rows.append((terminal.name(each.name), str(dtype), str(list(shape)), terminal.size(nbytes)))
    if readable:
        yield from terminal.table(rows)
    for key, value in contents.metadata.items():
        yield f"metadata: {terminal.name(key)} = {terminal.name(value)}"
    for each in refused:
        yield f"unreadable: {terminal.name(each.name)} {each.refusal}"
    if contents.passed_over:
        yield f"not read: {contents.left_out()}"


def run(options: Namespace) -> int:
    source = terminal.endpoint(options.source, writing=False)
    contents, extents = run_transfer(options, _look, source, progress=False)
    readable = [extent for extent in extents if extent.refusal is None]
    refused = [extent for extent in extents if extent.refusal is not None]
    terminal.show((_as_json if options.json else _as_text)(contents, readable, refused))
    return 0
