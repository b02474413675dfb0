"""`info`."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence

from .._core import StoredTensor
from .._reading import TRAILING
from . import terminal
from .contents import Contents
from .process import run_transfer

_SHOWN_CHARACTERS = 1000  # of a value such as a vocabulary


async def _look(contents: Contents) -> tuple[Contents, Sequence[StoredTensor]]:
    if contents.index is not None:
        return contents, contents.index.tensors
    tensors = []
    async for tensor in contents.walk():
        tensors.append(tensor)
        contents.records.check_count(len(tensors))
    return contents, tensors


def _parameters(tensors: list[StoredTensor]) -> int:
    """How many values they have. Those that several names share are counted once."""
    distinct = {
        (each.blob.offset, each.offset, each.layout, each.strides)
        if each.plain
        else each.name: each
        for each in tensors
    }
    return sum(
        each.packed.values if each.packed else math.prod(each.layout.shape)
        for each in distinct.values()
    )


def _as_json(
    contents: Contents, readable: list[StoredTensor], refused: dict[str, str]
) -> Iterator[str]:
    tensors = [
        {
            "name": each.name,
            "dtype": str(each.layout.dtype),
            "shape": each.layout.shape,
            "nbytes": each.layout.nbytes,
            **({"packed": each.packed.name} if each.packed else {}),
        }
        for each in readable
    ]
    yield json.dumps(
        {
            "format": contents.format.name,
            "nbytes": sum(each.layout.nbytes for each in readable),
            "parameters": _parameters(readable),
            "metadata": dict(contents.metadata),
            "tensors": tensors,
            "unreadable": [{"name": name, "reason": why} for name, why in refused.items()],
        }
    )


def _as_text(
    contents: Contents, readable: list[StoredTensor], refused: dict[str, str]
) -> Iterator[str]:
    total = terminal.size(sum(each.layout.nbytes for each in readable))
    counts = (
        terminal.counted(len(readable), "tensor"),
        terminal.counted(_parameters(readable), "parameter"),
    )
    yield f"{contents.format.name}, {counts[0]}, {total}, {counts[1]}"
    rows = [("name", "dtype", "shape", "size")]
    for each in readable:
        dtype, shape, nbytes, _ = each.layout
        kind = f"{each.packed.name}, as {dtype}" if each.packed else str(dtype)
        rows.append((terminal.name(each.name), kind, str(list(shape)), terminal.size(nbytes)))
    if readable:
        yield from terminal.table(rows)
    for key, value in contents.metadata.items():
        more = len(value) - _SHOWN_CHARACTERS
        shown = terminal.name(value[:_SHOWN_CHARACTERS]) + f"... and {more:,} more" * (more > 0)
        yield f"metadata: {terminal.name(key)} = {shown}"
    for name, why in refused.items():
        yield f"unreadable: {terminal.name(name)} {why}"
    if contents.skipped:
        yield f"not read: {contents.not_read}"


def run(options: Namespace) -> int:
    contents, tensors = run_transfer(options, _look, options.source, progress=False)
    readable = [tensor for tensor in tensors if tensor.error is None]
    refused = dict(contents.unreadable)
    if stray := contents.records.stray:
        refused[TRAILING] = f"are not read: {stray[0]}"
    terminal.show((_as_json if options.json else _as_text)(contents, readable, refused))
    return 0
