"""Sources over the caller's blocking file objects."""

import io
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .base import PIECE_BYTES, Source
from .channels import ChannelSource, PipeChannel
from .file_objects import abandonable, blocked, plain_mode, unwrapped
from .file_store import FileStore
from .sources import PieceSource, SeekingSource, StoreSource
from .stores import MemoryStore


def _read_ahead(file: io.BufferedReader) -> int:
    blocking = os.get_blocking(file.fileno())
    os.set_blocking(file.fileno(), False)
    try:
        return len(file.peek())
    finally:
        os.set_blocking(file.fileno(), blocking)


def _seeker(file: Any) -> Callable[[int], None]:
    def seek(position: int) -> None:
        with suppress(ValueError):  # the caller has closed it
            file.seek(position)

    return seek


def file_source(file: Any, label: str) -> Source:
    """This blocks."""
    file = unwrapped(file)
    if type(file) is io.BytesIO:
        return StoreSource(
            MemoryStore(memoryview(file.getvalue()), label), file.tell(), _seeker(file)
        )
    mode = plain_mode(file)
    if mode and not file.readable():
        raise io.UnsupportedOperation(f"{label} is not readable")
    if stat.S_ISREG(mode):
        file.flush()
        start = file.tell()
        store = FileStore(io.FileIO(os.dup(file.fileno())), label, guard=True)
        return StoreSource(store, start, _seeker(file), owned=True)
    if stat.S_ISFIFO(mode) and sys.platform != "win32":
        buffered = None if type(file) is io.FileIO else (file, _read_ahead(file))
        return ChannelSource(PipeChannel(io.FileIO(os.dup(file.fileno()))), label, buffered)
    return ForeignSource(_reading_method(file), label, file)


def _reading_method(file: Any) -> Callable[[int], Any]:
    def through_readinto(size: int) -> bytearray | None:
        buffer = bytearray(size)
        count = file.readinto(buffer)
        return None if count is None else buffer[:count]

    # read1 returns what has arrived, but the base class's only raises.
    if getattr(type(file), "read1", None) not in (None, io.BufferedIOBase.read1):
        return file.read1  # type: ignore[no-any-return]
    return getattr(file, "read", through_readinto)


class ForeignSource(PieceSource):
    def __init__(self, read: Callable[[int], Any], label: str, file: Any = None) -> None:
        super().__init__(self._read_piece, label)
        self._read = read
        self._file = file
        self._seeking = threading.Lock()

    async def _read_piece(self, size: int) -> Any:
        piece = await abandonable(self.proactor, self._read, min(size, PIECE_BYTES))
        if piece is None:
            raise blocked(self.label)
        return piece or None

    def _bounds(self, consumed: int) -> tuple[int, int] | None:
        try:
            start = self._file.tell() - consumed
            self._file.seek(0, os.SEEK_END)
            return start, self._file.tell()
        except (AttributeError, OSError):
            return None

    def _seek_and_read(self, offset: int, size: int, abandoned: threading.Event) -> Any:
        with self._seeking:
            if not abandoned.is_set():
                self._file.seek(offset)
            return None if abandoned.is_set() else self._read(size)

    async def _piece_at(self, offset: int, size: int) -> Any:
        abandoned = threading.Event()  # the file is the caller's again, so no more calls may begin
        try:
            return await abandonable(self.proactor, self._seek_and_read, offset, size, abandoned)
        finally:
            abandoned.set()

    async def by_ranges(self, consumed: int) -> Source | None:
        bounds = await abandonable(self.proactor, self._bounds, consumed + self.available())
        return None if bounds is None else SeekingSource(self._piece_at, self.label, *bounds)
