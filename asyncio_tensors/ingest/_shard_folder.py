"""The folder that a `ShardWriter` keeps, in version 1 of its format. Everything here blocks.

The count in a shard's header is the commit record: rows are synced before it covers them, and it is
synced before they are acknowledged. It lies in the file's first 64 bytes, so the disk writes it
whole or not at all.
"""

import errno
import io
import json
import os
import re
from contextlib import suppress

import numpy as np

from .._core.dtypes import DType, HostArray
from .._core.errors import FormatError, TensorIOError, TruncatedError
from .._core.text import quote, quote_path
from .._formats.row_shards import SUFFIX
from .._streams.file_sinks import lock_exclusively, make_folder, sync_folder, unlock
from .._streams.vectored_io import sync_file, write_at
from ._shard_format import COUNT_AT, MOST_HEADER_BYTES, count_field, header, parse_header
from ._stats import log

_VERSION = 1
_FORMAT = "asyncio_tensors.shards"
MARKER, _LOCK, _UNFINISHED = ".shards.json", ".lock", ".unfinished"
_SHARD = re.compile(r"[0-9]{8,}" + re.escape(SUFFIX))


def check_marker(folder: str) -> None:
    marker = os.path.join(folder, MARKER)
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


def shard_names(folder: str) -> list[str]:
    """In the order of their rows."""
    return sorted(filter(_SHARD.fullmatch, os.listdir(folder)), key=_number)


def read_shard(file: io.FileIO, label: str) -> tuple[DType, range, int]:
    """A row's dtype, the bytes of the committed rows, and the file's size."""
    try:
        row, committed = parse_header(file.read(MOST_HEADER_BYTES))
    except (TypeError, ValueError) as error:
        raise FormatError(f"{label} is not a shard: {error}") from None
    size = os.fstat(file.fileno()).st_size  # after the header, which a commit writes last
    if size < committed.stop:
        raise TruncatedError(f"{label}: expected {committed.stop:,} bytes, found {size:,}")
    return row, committed, size


def _sync(file: io.FileIO) -> None:
    sync_file(file.fileno(), times=False)


class ShardFolder:
    """Holds the folder's lock, and appends to its newest shard.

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
        os.replace(self._at(_UNFINISHED), self._at(MARKER))
        sync_folder(self._path)

    def _recover(self) -> None:
        try:
            check_marker(self._path)
        except FileNotFoundError:
            self._mark()
        with suppress(FileNotFoundError):
            os.unlink(self._at(_UNFINISHED))
        if not (names := shard_names(self._path)):
            return
        last = names[-1]
        self._number = _number(last) + 1
        label = quote_path(self._at(last))
        with io.FileIO(self._at(last), "r+") as file:
            self.row, committed, size = read_shard(file, label)
            end = committed.stop
            if size > end:
                log.warning("%s: removing %d bytes that were never committed", label, size - end)
                file.truncate(end)
            _sync(file)

    def commit(self, rows: HostArray) -> None:
        """Append to the open shard, or to a new one. If this raises, the rows are not committed."""
        if self._doubt is not None:
            raise TensorIOError(
                f"{quote_path(self._path)}: the writer is broken, because the disk failed during "
                f"a commit ({self._doubt}); open a new one"
            )
        views = [rows.view(np.uint8).data] if rows.nbytes else []
        if self._file is None:
            views.insert(0, memoryview(header(rows.dtype)))
            self._file = io.FileIO(self._at(_UNFINISHED), "w")
        file, count = self._file, self._rows + len(rows)
        try:
            write_at(file.fileno(), views, self.size)
            if self.size:  # a new shard is hidden, and needs no order between rows and count
                _sync(file)
            else:
                self._write_count(count)
                os.rename(self._at(_UNFINISHED), self._at(f"{self._number:08}{SUFFIX}"))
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
