"""An epoch's rows from logs, which may grow and lose shards meanwhile.

A log has a checksum for each commit, so a row is verified before it is given. That is done in
blocks of rows, each once. The oldest local shards are held open, so that retention cannot take them
from an epoch that has begun.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import chain, dropwhile, islice, zip_longest
from operator import itemgetter

import numpy as np

from .._core import FormatError, HostArray, Ranges, SourceChangedError, byte_view, yield_gil
from .._files import (
    LogFolder,
    OffsetError,
    Shard,
    journal_name,
    log_folder,
    read_marker,
    shard_files,
)
from .._io import Access
from .._runtime import FifoLock, Proactor
from .files import changed, exact_version
from .log_shards import sample_of
from .picks import Pick
from .table import Column, File, Indices, Log, LogShard, Segment

_WASTE = 2
"""Rows are read in one piece if that is at most this many times what is wanted."""


def _offsets(pick: Pick, start: int) -> Indices:
    return pick.segment.offset - start + pick.rows * pick.segment.stride


def _ranges(picks: Sequence[Pick]) -> Ranges:
    return sorted((each for pick in picks for each in pick.ranges()), key=itemgetter(0))


def _finish(picks: Sequence[Pick]) -> None:
    for pick in picks:
        pick.finish()


def _scatter(picks: Sequence[Pick], rows: HostArray, start: int) -> None:
    """`rows` are the file's bytes from `start` on."""
    for pick in picks:
        numbers, first = pick.rows - pick.rows[0], int(_offsets(pick, start)[0])
        shape, strides = (int(numbers[-1]) + 1, pick.target.width), (pick.segment.stride, 1)
        own = np.ndarray(shape, np.uint8, byte_view(rows), first, strides)
        pick.target.put(pick.places, own, numbers)
        yield_gil()


class _Reader:
    """One shard.

    Attributes:
        due: For each block, whether the epoch has rows in it that are yet to be verified.
    """

    def __init__(self, scanned: LogShard, file: File, folder: LogFolder) -> None:
        self.scanned, self._file, self.folder = scanned, file, folder
        self._step = scanned.block_rows or scanned.count
        self._block_bytes = self._step * scanned.row.itemsize
        self.due = np.zeros(-(-scanned.count // self._step), bool)
        self._verified = np.full(len(self.due), scanned.block_rows is None)
        self._shard: Shard | None = None
        self._mutex = FifoLock()

    def want(self, segment: Segment, width: int) -> None:
        first = segment.offset - self.scanned.start + segment.first * segment.stride
        last = first + (segment.rows - 1) * segment.stride + width - 1
        blocks = slice(first // self._block_bytes, last // self._block_bytes + 1)
        self.due[blocks] = True

    @contextmanager
    def _explaining(self, *kinds: type[Exception]) -> Iterator[None]:
        try:
            yield
        except OffsetError as error:
            raise SourceChangedError(f"{error}; scan the log again") from None
        except FileNotFoundError:
            raise changed(self._file, "its log is gone, or is not on this machine") from None
        except kinds as error:
            raise changed(self._file, str(error)) from None

    def _recall(self) -> None:
        """Skip what an earlier epoch has verified, unless the files were written to since."""
        scanned = self.scanned
        names = shard_files(scanned.number, scanned.row) if self.folder.local else []
        version = [exact_version(self.folder.at(name)) for name in names]
        if scanned.verified is None or scanned.verified[0] != version:
            scanned.verified = version, self._verified
        self._verified = scanned.verified[1]
        self.due &= ~self._verified

    async def _open(self) -> Shard:
        async with self._mutex:
            if self._shard is None:
                scanned = self.scanned
                with self._explaining(FormatError):
                    marker = await read_marker(self.folder)
                    shard = Shard(self.folder, marker, scanned.number, scanned.offset)
                    shard.row, shard.start, shard.count = scanned.row, scanned.start, scanned.count
                    if scanned.log.id not in (None, marker.id):
                        raise changed(self._file, "its folder holds another log")
                    if await sample_of(shard) != scanned.sample:
                        raise changed(self._file, "its bytes differ")
                await self.folder.proactor.offload(self._recall)
                self._shard = shard
            return self._shard

    def _due_among(self, picks: Sequence[Pick]) -> Indices:
        blocks = np.flatnonzero(self.due)
        starts, hit = blocks * self._block_bytes, np.zeros(len(blocks), bool)
        for pick in picks if len(blocks) else ():
            offsets = _offsets(pick, self.scanned.start)
            first = np.searchsorted(offsets, starts - pick.target.width, "right")
            hit |= first < np.searchsorted(offsets, starts + self._block_bytes)
        return blocks[hit]

    def _rows_of(self, first: int, last: int) -> tuple[int, int]:
        return first * self._step, min((last + 1) * self._step, self.scanned.count)

    async def verify(self, picks: Sequence[Pick]) -> None:
        if not self.due.any():
            return
        shard = await self._open()
        async with self._mutex:
            blocks = self._due_among(picks)
            runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
            for run in filter(len, runs):
                with self._explaining():
                    await shard.verify(*self._rows_of(int(run[0]), int(run[-1])))
                self._verified[run], self.due[run] = True, False

    async def read(self, picks: Sequence[Pick]) -> None:
        """Rows that lie together are read once, for all their columns and their checksums."""
        shard, offload = await self._open(), self.folder.proactor.offload
        size, due = shard.row.itemsize, self._due_among(picks)
        spans = [(_offsets(pick, shard.start), pick.target.width) for pick in picks]
        low = min(int(offsets[0]) for offsets, _ in spans) // size
        high = -(-max(int(offsets[-1]) + width for offsets, width in spans) // size)
        dense = (high - low) * size <= _WASTE * sum(len(each) * width for each, width in spans)
        with self._explaining():
            if (
                len(due)
                and dense
                and await shard.rows_to_verify(low, high) <= _WASTE * (high - low)
            ):
                rows = await shard.rows(low, high)
                for block in due.tolist():
                    if not await shard.rows_to_verify(*self._rows_of(block, block)):
                        self._verified[block], self.due[block] = True, False
            else:
                if len(due):
                    await self.verify(picks)
                if not dense or len(picks) == 1:
                    await shard.fill(shard.name, await offload(_ranges, picks))
                    await offload(_finish, picks)
                    return
                rows = await shard.raw_rows(low, high)
        await offload(_scatter, picks, rows, shard.start + low * size)

    async def fill(self, name: str, ranges: Ranges) -> None:
        shard = await self._open()
        with self._explaining():
            await shard.fill(name, ranges)


class LogRows:
    """For one epoch. The constructor blocks, but opens nothing."""

    def __init__(self, columns: Sequence[Column], access: Access, proactor: Proactor) -> None:
        self._folders: dict[Log, LogFolder] = {}
        self._readers: dict[LogShard, _Reader] = {}
        for column in columns:
            for segment in column.segments:
                if (shard := segment.file.shard) is not None and not segment.coded:
                    if shard.log not in self._folders:
                        self._folders[shard.log] = log_folder(shard.log.where, access, proactor)
                    if shard not in self._readers:
                        folder = self._folders[shard.log]
                        self._readers[shard] = _Reader(shard, segment.file, folder)
                    self._readers[shard].want(segment, column.width)
                yield_gil()
        self._unverified = list(self._readers.values())

    def __bool__(self) -> bool:
        return bool(self._readers)

    def __getitem__(self, file: File) -> _Reader:
        assert file.shard is not None
        return self._readers[file.shard]

    @property
    def pending(self) -> bool:
        """Whether any rows are yet to be verified."""
        self._unverified = left = list(dropwhile(lambda each: not each.due.any(), self._unverified))
        return bool(left)

    async def pin(self, most: int) -> None:
        """Hold up to `most` files open: those of each local log's oldest shards."""
        files: dict[LogFolder, list[tuple[LogFolder, str]]] = defaultdict(list)
        for shard in sorted(self._readers, key=lambda each: each.number):
            if (folder := self._folders[shard.log]).local and len(files[folder]) < most:
                names = *shard_files(shard.number, shard.row), journal_name(shard.number)
                files[folder] += ((folder, name) for name in names)
        for folder, name in islice(filter(None, chain(*zip_longest(*files.values()))), most):
            await folder.pin(name)

    async def aclose(self) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            for folder in self._folders.values():
                steps.push_async_callback(folder.aclose)
