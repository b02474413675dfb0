"""`info`."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from .._core import FormatError, StoredTensor, TensorIOError
from .._reading import TRAILING, decode_state
from . import terminal
from .contents import Contents
from .process import run_transfer
from .steps import Listed, as_json, plain_values, steps_of

_SHOWN_CHARACTERS = 1000  # of a value such as a vocabulary
_SHOWN_OF_A_STATE = 200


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


def _values(contents: Contents) -> list[tuple[str, Any]]:
    """A step's plain values."""
    manifest = contents.records.manifest
    return list(plain_values(decode_state(manifest.state))) if manifest else []


def _metrics(contents: Contents) -> dict[str, Any]:
    manifest = contents.records.manifest
    return {name: decode_state(each) for name, each in manifest.metrics.items()} if manifest else {}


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
    step = {"metrics": as_json(_metrics(contents)), "values": as_json(dict(_values(contents)))}
    yield json.dumps(
        {
            "format": contents.format.name,
            "nbytes": sum(each.layout.nbytes for each in readable),
            "parameters": _parameters(readable),
            "metadata": dict(contents.metadata),
            "tensors": tensors,
            "unreadable": [{"name": name, "reason": why} for name, why in refused.items()],
            **(step if contents.records.manifest else {}),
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
    for name, value in _metrics(contents).items():
        yield f"metric: {terminal.name(name)} = {value}"
    for name, value in _values(contents):
        text = as_json(value) if isinstance(value, bytes) else repr(value)
        cut = "..." * (len(text) > _SHOWN_OF_A_STATE)
        yield f"value: {terminal.name(name)} = {text[:_SHOWN_OF_A_STATE]}{cut}"
    for name, why in refused.items():
        yield f"unreadable: {terminal.name(name)} {why}"
    if contents.skipped and not contents.records.manifest:
        yield f"not read: {contents.not_read}"


def _run_as_json(steps: list[Listed]) -> Iterator[str]:
    yield json.dumps({"format": "run", "steps": [as_json(each._asdict()) for each in steps]})


def _run_as_text(steps: list[Listed]) -> Iterator[str]:
    yield f"run, {terminal.counted(len(steps), 'step')}, in the order of their commits"
    names = list(dict.fromkeys(name for each in steps for name in each.metrics or ()))
    rows = [("step", "folder", *map(terminal.name, names))]
    for step, folder, metrics in steps:
        rows.append((str(step), folder, *(str((metrics or {}).get(name, "")) for name in names)))
    yield from terminal.table(rows)
    for each in steps:
        if each.metrics is None:
            yield f"unreadable: the manifest of step {each.step}"


def run(options: Namespace) -> int:
    try:
        contents, tensors = run_transfer(options, _look, options.source, progress=False)
    except (IsADirectoryError, FileNotFoundError):
        try:
            steps = steps_of(options)
        except FormatError:  # its steps are another writer's
            raise
        except (OSError, ValueError, TensorIOError):  # it is no folder that can be listed
            steps = []
        if not steps:
            raise
        terminal.show((_run_as_json if options.json else _run_as_text)(steps))
        return 0
    readable = [tensor for tensor in tensors if tensor.error is None]
    refused = dict(contents.unreadable)
    if stray := contents.records.stray:
        refused[TRAILING] = f"are not read: {stray[0]}"
    terminal.show((_as_json if options.json else _as_text)(contents, readable, refused))
    return 0
