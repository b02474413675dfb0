"""An epoch's rows from logs, which may grow and lose shards meanwhile.

A log has a checksum for each commit, so a row is verified before it is given. That is done in
blocks of rows, each once. The oldest local shards are held open, so that retention cannot take them
from an epoch that has begun: up to 512 of them, or an eighth of the descriptor limit.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from itertools import chain, dropwhile, islice, zip_longest

import numpy as np

from .._core import FormatError, SourceChangedError, TruncatedError, byte_view, yield_gil
from .._log import LogFolder, OffsetError, Shard, journal_name, log_folder, read_marker, shard_files
from .._runtime import FifoLock, Proactor
from .access import FileAccess
from .files import changed, exact_version
from .log_shards import sample_of
from .picks import WASTE, Pick, extent, fetch, take_all
from .table import Column, Committed, File, Indices, Log, LogShard, Segment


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
        except (OffsetError, TruncatedError) as error:  # the scan found these rows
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

    def forget(self) -> None:
        """Have the next read check again that the shard is the one that was scanned."""
        self._shard = None

    def _due_among(self, picks: Sequence[Pick]) -> Indices:
        blocks = np.flatnonzero(self.due)
        starts, hit = self.scanned.start + blocks * self._block_bytes, np.zeros(len(blocks), bool)
        for pick in picks if len(blocks) else ():
            hit |= pick.meets(starts, self._block_bytes) > 0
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

    async def read(self, file: File, picks: Sequence[Pick]) -> None:
        """The picks of its file of rows, or of a file of values, which were verified with those."""
        assert isinstance(file.version, Committed)
        shard, name = await self._open(), file.version.name
        with self._explaining():
            if name == shard.name and len(due := self._due_among(picks)):
                if await self._read_and_verify(shard, picks, due):
                    return
                await self.verify(picks)
            await fetch(self.folder.proactor, picks, partial(shard.fill, name))

    async def _read_and_verify(self, shard: Shard, picks: Sequence[Pick], due: Indices) -> bool:
        """If the rows lie together, read them once, for all their columns and their checksums."""
        (start, stop, dense), size = extent(picks), shard.row.itemsize
        low, high = (start - shard.start) // size, -((shard.start - stop) // size)
        if not dense or await shard.rows_to_verify(low, high) > WASTE * (high - low):
            return False
        rows, start = byte_view(await shard.rows(low, high)), shard.start + low * size
        for block in due.tolist():
            if not await shard.rows_to_verify(*self._rows_of(block, block)):
                self._verified[block], self.due[block] = True, False
        await self.folder.proactor.offload(take_all, [(pick, rows, start) for pick in picks])
        return True


class LogRows:
    """For one epoch. The constructor blocks, but opens nothing."""

    def __init__(self, columns: Sequence[Column], access: FileAccess, proactor: Proactor) -> None:
        self._folders: dict[Log, LogFolder] = {}
        self._readers: dict[LogShard, _Reader] = {}
        for column in columns:
            for segment in column.segments:
                if (shard := segment.file.shard) is not None and not segment.coded:
                    if shard.log not in self._folders:
                        own = access(segment.file)
                        self._folders[shard.log] = log_folder(shard.log.where, own, proactor)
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

    def forget(self) -> None:
        for reader in self._readers.values():
            reader.forget()

    async def aclose(self) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            for folder in self._folders.values():
                steps.push_async_callback(folder.aclose)
