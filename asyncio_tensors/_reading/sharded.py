"""A sharded checkpoint, or a split file, as one source: its files end to end, under one header.

The index decides which shard gives each tensor, and cannot point outside its folder, though
symbolic links there are followed. An entry that its shard lacks is unreadable, and so is a tensor
that the index omits.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

from .._core import (
    NOTHING,
    Blob,
    FormatError,
    Index,
    Limits,
    SourceChangedError,
    StoredTensor,
    check_header_bytes,
    index_of,
    quote,
)
from .._engine import BUFFER_BYTES, Cursor, Transfer
from .._formats import INDEX_LIMIT, SAFETENSORS, by_content, by_name, parse_index
from .._io import (
    CONNECTIONS,
    JoinedSource,
    OpenFiles,
    RangeSource,
    ReopenedSource,
    Source,
    file_allowance,
)
from .._runtime import map_bounded, pace, wait_detached
from .headers import check_fit, format_of, parse_header, sniff, with_source_name

T = TypeVar("T")

_OPEN_AT_ONCE = 8

HeaderOf: TypeAlias = Callable[[str, RangeSource], Awaitable[Index]]
"""Gives a file's header, from its name and its bytes."""


class MissingShardError(FileNotFoundError):
    """A shard that the index lists is not there."""


async def read_shard_index(transfer: Transfer, cursor: Cursor) -> dict[str, str]:
    return await read_json(transfer, cursor, parse_index)


async def read_json(
    transfer: Transfer, cursor: Cursor, parse: Callable[[memoryview, Limits], T]
) -> T:
    """Read a whole file that lists shards, and `parse` it."""
    source = cursor.source
    with with_source_name(source):
        check_header_bytes(transfer.limits, source.size or 0, INDEX_LIMIT)
    if source.size is not None:
        data = await cursor.take(source.start, source.size - source.start)
    else:  # a server that compresses its reply does not give the length
        size = BUFFER_BYTES
        while len(data := await cursor.need(size)) >= size:
            with with_source_name(source):
                check_header_bytes(transfer.limits, len(data), INDEX_LIMIT)
            size *= 2
    with with_source_name(source):
        return await wait_detached(transfer.proactor.waiters.submit(parse, data, transfer.limits))


async def _open_shard(index: Source, file: str, cleanup: AsyncExitStack) -> RangeSource:
    assert index.beside is not None
    try:
        shard = await index.beside(file)
    except FileNotFoundError as error:
        message = f"{index.label} lists the shard {quote(file)}, which is missing"
        raise MissingShardError(error.errno, message, error.filename) from None
    cleanup.push_async_callback(shard.aclose)
    if not isinstance(shard, RangeSource):
        raise FormatError(f"{shard.label}: a shard must be a file of known size")
    return shard


async def shard_header(
    transfer: Transfer, tell: Callable[[str], object], _: str, shard: Source
) -> Index:
    """That of a shard which is one file of any format. `tell` hears of stray bytes."""
    cursor = Cursor(shard, transfer.pool, horizon=math.inf)
    head = await sniff(cursor)
    with with_source_name(shard):
        if not head:
            raise FormatError("the shard is empty")
        format = by_content(head, None)
        if format.repeats or format.has_library:
            raise FormatError(f"a shard cannot be {format.name}")
    header = await parse_header(transfer, cursor, format)
    await check_fit(cursor, format, header, tell)
    return header


async def _open_all(
    index: Source, names: Sequence[str], cleanup: AsyncExitStack, header_of: HeaderOf
) -> list[tuple[RangeSource, Index]]:
    """If they are too many, only those that were read last stay open."""
    most = max(2, 2 * file_allowance() // (1 if index.local else CONNECTIONS))
    files = OpenFiles[RangeSource](most)
    cleanup.push_async_callback(files.aclose)

    async def open_one(name: str) -> tuple[RangeSource, Index]:
        async with files.use(name, partial(_open_shard, index, name)) as shard:
            header = await header_of(name, shard)
        if len(names) <= most:
            return shard, header
        assert index.beside is not None
        return ReopenedSource(files, name, shard, partial(index.beside, name)), header

    return await map_bounded(open_one, names, _OPEN_AT_ONCE)


def _check_formats(opened: Sequence[tuple[RangeSource, Index]], format: str) -> None:
    for source, header in opened:
        format_of(source, header, by_name(format))


def moved(tensors: Iterable[StoredTensor], start: int) -> Iterator[StoredTensor]:
    """As they lie in a source where their file begins at `start`."""
    own, shifted = None, Blob(0, 0)
    for stored in tensors:
        if stored.blob is not own:
            own, shifted = stored.blob, stored.blob._replace(offset=stored.blob.offset + start)
        yield stored._replace(blob=shifted)


async def open_split(
    transfer: Transfer,
    first: tuple[RangeSource, Index],
    names: Sequence[str],
    cleanup: AsyncExitStack,
    tell: Callable[[str], object],
) -> tuple[JoinedSource, Index]:
    """Open the other parts of a split file, which lie beside the first. `cleanup` closes them."""
    head, header = first
    opened = [first, *await _open_all(head, names, cleanup, partial(shard_header, transfer, tell))]
    _check_formats(opened, header.format)
    source = JoinedSource([part for part, _ in opened], head.label, head.proactor)
    found: dict[str, StoredTensor] = {}
    for start, (part, own) in zip(source.starts, opened, strict=False):
        for stored in moved(own.tensors, start):
            if found.setdefault(stored.name, stored) is not stored:
                raise FormatError(f"{part.label}: an earlier part has {quote(stored.name)} too")
            await pace()
    tensors = list(found.values())
    stored_order = sorted(tensors, key=lambda each: each.start)
    return source, replace(header, tensors=tensors, stored=stored_order, end=source.size)


async def _check_one_version(index: Source) -> None:
    if await index.replaced():
        what = "the checkpoint was removed or replaced during the read"
        raise SourceChangedError(f"{index.label}: {what}")


async def open_shards(
    index: Source, names: Sequence[str], cleanup: AsyncExitStack, header_of: HeaderOf
) -> tuple[JoinedSource, list[tuple[RangeSource, Index]]]:
    """Open files that `index` lists: all as one source, and each with its own header."""
    try:
        opened = await _open_all(index, names, cleanup, header_of)
    except FileNotFoundError:
        await _check_one_version(index)
        raise
    await _check_one_version(index)
    return JoinedSource([shard for shard, _ in opened], index.label, index.proactor), opened


async def open_sharded(
    transfer: Transfer,
    cursor: Cursor,
    wanted: Collection[str] | None,
    cleanup: AsyncExitStack,
    tell: Callable[[str], object],
) -> tuple[JoinedSource, Index]:
    """Open the shards that hold `wanted`, or all of them. `cleanup` closes them."""
    others: list[str] = []
    listed_files = await read_json(transfer, cursor, partial(parse_index, others=others))
    files, skipped = listed_files, [f"the index's {quote(key)}" for key in others]
    if wanted is not None and all(name in files for name in wanted):
        needed = [*wanted, *(f"{name}.offsets" for name in wanted)]  # for rows of varying length
        files = {name: files[name] for name in needed if name in files}
    names = sorted(set(files.values()))
    header_of = partial(shard_header, transfer, tell)
    source, opened = await open_shards(cursor.source, names, cleanup, header_of)
    format = opened[0][1].format if opened else SAFETENSORS.name
    _check_formats(opened, format if by_name(format).shardable else SAFETENSORS.name)
    found: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    left_out: dict[str, str] = {}
    for file, start, (_, header) in zip(names, source.starts, opened, strict=False):
        skipped += header.skipped
        for key, value in header.metadata.items():
            if metadata.setdefault(key, value) != value:
                skipped.append(f"the metadata {quote(key)} of {quote(file)}, which differs")
        left_out |= header.left_out
        for stored in moved(header.stored, start):
            if files.get(stored.name) == file:  # a shard may also hold stale tensors
                found[stored.name] = stored
            elif stored.name not in listed_files:
                left_out[stored.name] = f"is in the shard {quote(file)}, but not in the index"
            await pace()
    listed, lacking = [], []
    for name, file in files.items():
        if name not in found:
            why = f"is not in the shard {quote(file)}, where the index puts it"
            lacking.append(StoredTensor.at(name, NOTHING, 0, left_out.pop(name, why)))
        listed.append(found.get(name) or lacking[-1])
        await pace()
    in_order = [*lacking, *found.values()]
    return source, index_of(
        format,
        listed,
        source.size,
        stored=in_order,
        metadata=metadata,
        left_out=left_out,
        skipped=skipped,
    )
