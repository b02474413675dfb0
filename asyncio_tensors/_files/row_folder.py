"""The folder that a `ShardWriter` keeps, in version 1 of its format: writing it, and reading it.

The count in a shard's header is the commit record: rows are synced before it covers them, and it is
synced before they are acknowledged. It lies in the file's first 64 bytes, so the disk writes it
whole or not at all.
"""

import errno
import io
import json
import logging
import os
import re
from contextlib import suppress

import numpy as np

from .._core import (
    DType,
    EndOfTensors,
    FormatError,
    HostArray,
    Index,
    Ranges,
    TensorIOError,
    TruncatedError,
    quote,
    quote_path,
)
from .._engine import Cursor, Transfer
from .._formats import (
    COUNT_AT,
    MOST_HEADER_BYTES,
    NPY,
    ROWS_SUFFIX,
    Format,
    by_content,
    count_field,
    parse_rows_header,
    rows_header,
    rows_index,
)
from .._io import (
    FileStore,
    JoinedSource,
    RangeSource,
    Source,
    has_name,
    lock_exclusively,
    make_folder,
    sync_file,
    sync_folder,
    unlock,
    write_at,
)
from .._runtime import Proactor
from .headers import parse_header, sniff, with_source_name

_log = logging.getLogger("asyncio_tensors.ingest")

_VERSION = 1
_FORMAT = "asyncio_tensors.shards"
_MARKER, _LOCK, _UNFINISHED = ".shards.json", ".lock", ".unfinished"
_SHARD = re.compile(r"[0-9]{8,}" + re.escape(ROWS_SUFFIX))


def _check_marker(folder: str) -> None:
    marker = os.path.join(folder, _MARKER)
    try:
        with open(marker, "rb") as file:
            found = json.loads(file.read(4096))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or found.get("format") != _FORMAT:
        raise FormatError(f"{quote_path(marker)} is not the marker of a folder of shards")
    if found.get("version") != _VERSION:
        raise FormatError(
            f"{quote_path(marker)}: the folder has version {quote(found.get('version'))} of "
            f"the format, but this release knows only version {_VERSION}"
        )


def _number(name: str) -> int:
    return int(name.partition(".")[0])


def _shard_names(folder: str) -> list[str]:
    """In the order of their rows."""
    return sorted(filter(_SHARD.fullmatch, os.listdir(folder)), key=_number)


def _read_shard(file: io.FileIO, label: str) -> tuple[DType, range, int]:
    """A row's dtype, the bytes of the committed rows, and the file's size."""
    try:
        row, committed = parse_rows_header(file.read(MOST_HEADER_BYTES))
    except (TypeError, ValueError) as error:
        raise FormatError(f"{label} is not a shard: {error}") from None
    size = os.fstat(file.fileno()).st_size  # after the header, which a commit writes last
    if size < committed.stop:
        raise TruncatedError(f"{label}: expected {committed.stop:,} bytes, found {size:,}")
    return row, committed, size


def _sync(file: io.FileIO) -> None:
    sync_file(file.fileno(), times=False)


class ShardFolder:
    """Holds the folder's lock, and appends to its newest shard. All its methods block.

    Attributes:
        row: The dtype of a row, if the folder had any when it was opened.
        size: The committed size of the shard that is open, or 0 if none is.
    """

    def __init__(self, path: str) -> None:
        self.row: DType | None = None
        self.size = 0
        self._path = os.path.abspath(path)
        self._file: io.FileIO | None = None
        self._rows = self._number = 0
        self._doubt: OSError | None = None
        make_folder(self._path, durable=True)
        self._lock = io.FileIO(self._at(_LOCK), "a")
        try:
            self._take_lock()
            self._recover()
        except BaseException:
            self._lock.close()
            raise

    def _at(self, name: str) -> str:
        return os.path.join(self._path, name)

    def _take_lock(self) -> None:
        try:
            lock_exclusively(self._lock.fileno(), self._path, required=True)
        except BlockingIOError:
            message = "Another ShardWriter is writing to the folder"
            raise BlockingIOError(errno.EAGAIN, message, self._path) from None

    def _mark(self) -> None:
        with io.FileIO(self._at(_UNFINISHED), "w") as file:
            text = json.dumps({"format": _FORMAT, "version": _VERSION}) + "\n"
            write_at(file.fileno(), [memoryview(text.encode())], 0)
            _sync(file)
        os.replace(self._at(_UNFINISHED), self._at(_MARKER))
        sync_folder(self._path)

    def _recover(self) -> None:
        try:
            _check_marker(self._path)
        except FileNotFoundError:
            self._mark()
        with suppress(FileNotFoundError):
            os.unlink(self._at(_UNFINISHED))
        if not (names := _shard_names(self._path)):
            return
        last = names[-1]
        self._number = _number(last) + 1
        label = quote_path(self._at(last))
        with io.FileIO(self._at(last), "r+") as file:
            self.row, committed, size = _read_shard(file, label)
            end = committed.stop
            if size > end:
                _log.warning("%s: removing %d bytes that were never committed", label, size - end)
                file.truncate(end)
            _sync(file)

    def commit(self, rows: HostArray) -> None:
        """Append to the open shard, or to a new one. If this raises, the rows are not stored."""
        if self._doubt is not None:
            raise TensorIOError(
                f"{quote_path(self._path)}: the writer is broken, because the disk failed during "
                f"a commit ({self._doubt}); open a new one"
            )
        if self._file is not None and not self._is_in_place(self._file, self._newest):
            _log.warning(
                "%s was moved or removed; beginning a new shard", quote_path(self._at(self._newest))
            )
            self.finish_shard()
        if self._file is None and not self._is_in_place(self._lock, _LOCK):
            message = "The folder or its lock was moved or removed; open a new ShardWriter"
            raise FileNotFoundError(errno.ENOENT, message, self._path)
        views = [rows.view(np.uint8).data] if rows.nbytes else []
        if self._file is None:
            views.insert(0, memoryview(rows_header(rows.dtype)))
            self._file = io.FileIO(self._at(_UNFINISHED), "w")
        file, count = self._file, self._rows + len(rows)
        try:
            write_at(file.fileno(), views, self.size)
            if self.size:  # a new shard is hidden, and needs no order between rows and count
                _sync(file)
            else:
                self._write_count(count)
                os.rename(self._at(_UNFINISHED), self._at(f"{self._number:08}{ROWS_SUFFIX}"))
        except OSError:
            self._roll_back()
            raise
        try:
            if self.size:
                self._write_count(count)
            else:
                self._number += 1
                sync_folder(self._path)
        except OSError as error:  # readers may have seen the rows, so they cannot be taken back
            self._doubt = error
            raise
        self._rows = count
        self.size += sum(map(len, views))
        if not self._is_in_place(file, self._newest):
            message = "The shard was moved or removed during the commit"
            raise FileNotFoundError(errno.ENOENT, message, self._at(self._newest))

    @property
    def _newest(self) -> str:
        return f"{self._number - 1:08}{ROWS_SUFFIX}"

    def _is_in_place(self, file: io.FileIO, name: str) -> bool:
        return has_name(file.fileno(), self._at(name))

    def _write_count(self, rows: int) -> None:
        assert self._file is not None
        write_at(self._file.fileno(), [memoryview(count_field(rows))], COUNT_AT)
        _sync(self._file)

    def _roll_back(self) -> None:
        assert self._file is not None
        try:
            if self.size:
                self._file.truncate(self.size)
            else:
                self.finish_shard()
                os.unlink(self._at(_UNFINISHED))
        except OSError as error:
            self._doubt = error

    def finish_shard(self) -> None:
        file, self._file = self._file, None
        self._rows = self.size = 0
        if file is not None:
            file.close()

    def close(self) -> None:
        with self._lock:
            self.finish_shard()
            unlock(self._lock.fileno())


class _CommittedRows(RangeSource):
    """Of one shard. It is open only during a read, since there may be thousands."""

    local = True

    def __init__(self, path: str, proactor: Proactor) -> None:
        super().__init__(quote_path(path), proactor)
        self._path = path
        with io.FileIO(path) as file:
            self.row, committed, _ = _read_shard(file, self.label)
        self.start, self.size = committed.start, committed.stop

    def _read(self, ranges: Ranges) -> None:
        with io.FileIO(self._path) as file:
            FileStore(file, self.label).read(ranges)

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self.proactor.offload(self._read, ranges)


def holds_rows(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, _MARKER))


class RowsSource(JoinedSource):
    """The rows of all shards end to end, in which each column is a strided tensor.

    Committed rows never change, so the folder may be in use. Making one blocks.
    """

    def __init__(self, folder: str, proactor: Proactor) -> None:
        _check_marker(folder)
        paths = (os.path.join(folder, name) for name in _shard_names(folder))
        shards = [_CommittedRows(path, proactor) for path in paths]
        if not shards:
            raise ValueError(f"{quote_path(folder)} has no rows yet")
        for shard in shards:
            if shard.row != shards[0].row:
                raise FormatError(f"{shard.label} has other columns than {shards[0].label}")
        super().__init__(shards, quote_path(folder), proactor)
        self.index = rows_index(shards[0].row, range(self.size))


def is_row_shard(name: str) -> bool:
    return name.endswith(ROWS_SUFFIX)


async def row_shard_index(
    transfer: Transfer, source: Source, expected: Format | None
) -> Index | None:
    """The columns of one shard, which may be growing. None if only its name is that of one."""
    cursor = Cursor(source, transfer.pool, horizon=4096)
    if not (head := await sniff(cursor)):
        raise EndOfTensors(f"{source.label}: there is no data")
    with with_source_name(source):
        if by_content(head, expected) is not NPY:
            return None
    [rows] = (await parse_header(transfer, cursor, NPY)).tensors
    if rows.layout.dtype.names is None or len(rows.layout.shape) != 1:
        return None
    return rows_index(rows.layout.dtype, range(rows.start, rows.end))
