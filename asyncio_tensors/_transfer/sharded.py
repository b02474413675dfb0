"""A sharded checkpoint as one source: its shards end to end, under one header."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from itertools import accumulate, groupby

from .._core.buffers import Ranges
from .._core.errors import FormatError, SourceChangedError
from .._core.limits import check_header_bytes
from .._core.text import quote
from .._formats import SAFETENSORS, by_content
from .._formats.base import SNIFF_BYTES, Header
from .._formats.shards import INDEX_LIMIT, parse_index
from .._runtime.pacing import Pacer
from .._runtime.tasks import together, wait
from .._streams.base import Source
from .context import Transfer
from .cursor import BUFFER_BYTES, Cursor
from .headers import blame, check_fit, parse_header

_OPEN_AT_ONCE = 8


class MissingShardError(FileNotFoundError):
    """Its text names the shard."""


class JoinedSource(Source):
    """It does not own its shards."""

    whole = True
    size: int

    def __init__(self, index: Source, shards: Sequence[Source]) -> None:
        self.label = index.label
        self.proactor = index.proactor
        self.local = all(shard.local for shard in shards)
        self.starts = list(accumulate((shard.size or 0 for shard in shards), initial=0))
        self.size = self.starts[-1]
        self.shards = shards

    @property
    def lanes(self) -> int:
        return max((shard.lanes for shard in self.shards), default=1)

    @property
    def chunk_bytes(self) -> int:
        return self.shards[0].chunk_bytes if self.shards else super().chunk_bytes

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        pieces = []
        for offset, view in ranges:
            done = 0
            while done < len(view):
                index = bisect_right(self.starts, offset + done) - 1
                piece = view[done : self.starts[index + 1] - offset]
                pieces.append((index, (offset + done - self.starts[index], piece)))
                done += len(piece)
        for index, group in groupby(pieces, key=lambda each: each[0]):
            # Lanes would multiply the descriptors of many shards, and rarely meet in one.
            own_lane = lane if len(self.shards) <= _OPEN_AT_ONCE else 0
            await self.shards[index].read_ranges([each[1] for each in group], own_lane)


async def read_index(transfer: Transfer, cursor: Cursor) -> dict[str, str]:
    source = cursor.source
    with blame(source):
        check_header_bytes(transfer.limits, source.size or 0, INDEX_LIMIT)
    if source.size is not None:
        data = await cursor.take(source.start, source.size - source.start)
    else:  # a server that compresses its reply does not give the length
        size = BUFFER_BYTES
        while len(data := await cursor.need(size)) >= size:
            with blame(source):
                check_header_bytes(transfer.limits, len(data), INDEX_LIMIT)
            size *= 2
    with blame(source):
        return await wait(transfer.proactor.waiters.submit(parse_index, data, transfer.limits))


async def _open_shard(
    transfer: Transfer, index: Source, file: str, cleanup: AsyncExitStack
) -> tuple[Source, Header]:
    assert index.beside is not None
    try:
        shard = await index.beside(file, transfer.proactor)
    except FileNotFoundError as error:
        message = f"{index.label} lists the shard {quote(file)}, which is missing"
        raise MissingShardError(error.errno, message, error.filename) from None
    cleanup.push_async_callback(shard.aclose)
    if shard.size is None:
        raise FormatError(f"{shard.label}: a shard must be a file of known size")
    cursor = Cursor(shard, transfer.pool, horizon=math.inf)
    head = bytes((await cursor.need(SNIFF_BYTES))[:SNIFF_BYTES])
    with blame(shard):
        if not head:
            raise FormatError("the shard is empty")
        by_content(head, SAFETENSORS)
    header = await parse_header(transfer, cursor, SAFETENSORS)
    check_fit(shard, SAFETENSORS, header)
    return shard, header


async def open_sharded(
    transfer: Transfer, cursor: Cursor, wanted: Collection[str] | None, cleanup: AsyncExitStack
) -> tuple[Source, Header]:
    """Open the shards that hold `wanted`, or all of them. `cleanup` closes them."""
    index = cursor.source
    files = await read_index(transfer, cursor)
    if wanted is not None and all(name in files for name in wanted):
        files = {name: files[name] for name in wanted}
    names = sorted(set(files.values()))
    waiting, opened = deque(names), dict[str, tuple[Source, Header]]()

    async def open_some() -> None:
        while waiting:
            file = waiting.popleft()
            opened[file] = await _open_shard(transfer, index, file, cleanup)

    async def check_one_version() -> None:
        if await index.replaced():
            raise SourceChangedError(f"{index.label}: the checkpoint was replaced during the read")

    try:
        await together([open_some] * min(len(names), _OPEN_AT_ONCE))
    except FileNotFoundError:
        await check_one_version()
        raise
    await check_one_version()
    source = JoinedSource(index, [opened[file][0] for file in names])
    joined, found, pacer = Header([], [], source.size), {}, Pacer()
    for file, start in zip(names, source.starts, strict=False):
        header = opened[file][1]
        joined.metadata = header.metadata | joined.metadata
        for extent in header.stored:
            if files.get(extent.name) == file:  # a shard may also hold stale tensors
                extent.offset += start
                found[extent.name] = extent
                joined.stored.append(extent)
            await pacer.step()
    for name, file in files.items():
        if name not in found:
            raise FormatError(
                f"{index.label} puts tensor {quote(name)} in {quote(file)}, which lacks it"
            )
        joined.extents.append(found[name])
        await pacer.step()
    return source, joined
