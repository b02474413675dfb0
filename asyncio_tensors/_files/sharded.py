"""A sharded checkpoint as one source: its shards end to end, under one header."""

import math
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from functools import partial

from .._core import (
    NOTHING,
    Blob,
    FormatError,
    Index,
    SourceChangedError,
    StoredTensor,
    check_header_bytes,
    index_of,
    quote,
)
from .._engine import BUFFER_BYTES, Cursor, Transfer
from .._formats import INDEX_LIMIT, SHARD_FORMAT, by_content, parse_index
from .._io import JoinedSource, OpenSources, RangeSource, Source
from .._runtime import map_bounded, pace, wait_detached
from .headers import check_fit, parse_header, sniff, with_source_name

_OPEN_AT_ONCE = 8


class MissingShardError(FileNotFoundError):
    """Its text names the shard."""


async def read_shard_index(transfer: Transfer, cursor: Cursor) -> dict[str, str]:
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
        return await wait_detached(
            transfer.proactor.waiters.submit(parse_index, data, transfer.limits)
        )


async def _open_shard(
    transfer: Transfer, index: Source, shards: OpenSources, tell: Callable[[str], object], file: str
) -> tuple[RangeSource, Index]:
    assert index.beside is not None
    try:
        shard = await index.beside(file)
    except FileNotFoundError as error:
        message = f"{index.label} lists the shard {quote(file)}, which is missing"
        raise MissingShardError(error.errno, message, error.filename) from None
    try:
        if not isinstance(shard, RangeSource):
            raise FormatError(f"{shard.label}: a shard must be a file of known size")
        cursor = Cursor(shard, transfer.pool, horizon=math.inf)
        head = await sniff(cursor)
        with with_source_name(shard):
            if not head:
                raise FormatError("the shard is empty")
            format = by_content(head, SHARD_FORMAT)
        header = await parse_header(transfer, cursor, format)
        await check_fit(cursor, format, header, tell)
    except BaseException:
        await shard.aclose()
        raise
    return await shards.add(shard, partial(index.beside, file)), header


async def open_sharded(
    transfer: Transfer,
    cursor: Cursor,
    wanted: Collection[str] | None,
    cleanup: AsyncExitStack,
    tell: Callable[[str], object],
) -> tuple[JoinedSource, Index]:
    """Open the shards that hold `wanted`, or all of them. `cleanup` closes them."""
    index = cursor.source
    files = listed_files = await read_shard_index(transfer, cursor)
    if wanted is not None and all(name in files for name in wanted):
        files = {name: files[name] for name in wanted}
    names = sorted(set(files.values()))
    shards = OpenSources(len(names), local=index.local)
    cleanup.push_async_callback(shards.aclose)

    async def check_one_version() -> None:
        if await index.replaced():
            raise SourceChangedError(f"{index.label}: the checkpoint was replaced during the read")

    try:
        opened = await map_bounded(
            partial(_open_shard, transfer, index, shards, tell), names, _OPEN_AT_ONCE
        )
    except FileNotFoundError:
        await check_one_version()
        raise
    await check_one_version()
    source = JoinedSource([shard for shard, _ in opened], index.label, index.proactor)
    found: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    left_out = {}
    for file, start, (_, header) in zip(names, source.starts, opened, strict=False):
        metadata, own, moved = {**header.metadata, **metadata}, None, Blob(0, 0)
        for stored in header.stored:
            if files.get(stored.name) == file:  # a shard may also hold stale tensors
                if stored.blob is not own:
                    own, moved = (
                        stored.blob,
                        stored.blob._replace(offset=stored.blob.offset + start),
                    )
                found[stored.name] = stored._replace(blob=moved)
            elif stored.name not in listed_files:
                left_out[stored.name] = f"is in the shard {quote(file)}, but not in the index"
            await pace()
    listed, lacking = [], []
    for name, file in files.items():
        if name not in found:
            why = f"is not in the shard {quote(file)}, where the index puts it"
            lacking.append(StoredTensor.at(name, NOTHING, 0, why))
        listed.append(found.get(name) or lacking[-1])
        await pace()
    in_order = [*lacking, *found.values()]
    return source, index_of(
        SHARD_FORMAT.name,
        listed,
        source.size,
        stored=in_order,
        metadata=metadata,
        left_out=left_out,
    )
