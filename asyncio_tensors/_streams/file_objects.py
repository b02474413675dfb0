"""The caller's binary file objects.

One of the standard library's own, over a regular file or a pipe, is read through its descriptor.
Any other is a foreign call that may block for ever: it gets a private buffer, and a thread that
cancellation abandons.
"""

import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .._core.buffers import Ranges, copy_bytes
from .._core.errors import SourceChangedError
from .._runtime.proactor import Proactor
from .._runtime.tasks import complete, join, wait
from .base import INLINE_BYTES, Sink, Source
from .channels import ChannelSource, PipeChannel
from .file_store import FileStore
from .sinks import PieceSink
from .sources import PieceSource, StoreSource
from .stores import MemoryStore

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

_PIECE_BYTES = 4 * INLINE_BYTES
_STANDARD = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def _unwrapped(file: Any) -> Any:
    """The real file of what `tempfile.NamedTemporaryFile` gives."""
    return file.file if type(file).__name__ == "_TemporaryFileWrapper" else file


def _mode(file: Any) -> int:
    """The kind of file under an object that is known to pass its bytes through, else 0."""
    if type(file) in _STANDARD and type(getattr(file, "raw", file)) is io.FileIO:
        return os.fstat(file.fileno()).st_mode
    return 0


async def _abandonable(proactor: Proactor, call: Callable[..., T], *args: object) -> T:
    job = proactor.waiters.submit(call, *args)
    try:
        return await wait(job)
    finally:
        job.cancel()


def _blocked(label: str) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, f"{label} is in non-blocking mode")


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
    file = _unwrapped(file)
    if type(file) is io.BytesIO:
        return StoreSource(
            MemoryStore(memoryview(file.getvalue()), label), file.tell(), _seeker(file)
        )
    mode = _mode(file)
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

    async def _read_piece(self, size: int) -> Any:
        piece = await _abandonable(self.proactor, self._read, min(size, _PIECE_BYTES))
        if piece is None:
            raise _blocked(self.label)
        return piece or None

    def _bounds(self, consumed: int) -> tuple[int, int] | None:
        try:
            start = self._file.tell() - consumed
            self._file.seek(0, os.SEEK_END)
            return start, self._file.tell()
        except (AttributeError, OSError):
            return None

    async def by_ranges(self, consumed: int) -> Source | None:
        bounds = await _abandonable(self.proactor, self._bounds, consumed + self.available())
        return (
            None if bounds is None else _SeekingSource(self._file, self._read, self.label, *bounds)
        )


class _SeekingSource(Source):
    def __init__(
        self, file: Any, read: Callable[[int], Any], label: str, start: int, size: int
    ) -> None:
        self.label, self.start, self.size = label, start, size
        self._file = file
        self._read = read
        self._lock = threading.Lock()

    def _piece(self, offset: int, size: int) -> Any:
        with self._lock:
            self._file.seek(offset)
            return self._read(size)

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        for offset, view in ranges:
            done = 0
            while done < len(view):
                size = min(len(view) - done, _PIECE_BYTES)
                piece = await _abandonable(self.proactor, self._piece, offset + done, size)
                if not piece:
                    raise SourceChangedError(f"{self.label} now ends at offset {offset + done:,}")
                copy_bytes(view[done : done + len(piece)], memoryview(piece))
                done += len(piece)


def _write_all(file: Any, data: bytes | memoryview, label: str) -> None:
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise _blocked(label)
        if count is None or count >= len(data):
            return
        data = memoryview(data)[count:]


class ForeignSink(PieceSink):
    def __init__(self, file: Any, label: str) -> None:
        super().__init__(self._write_piece, label)
        self._file = file

    async def _write_piece(self, piece: bytes) -> None:
        await _abandonable(self.proactor, _write_all, self._file, piece, self.label)

    async def flush(self) -> None:
        if hasattr(self._file, "flush"):
            await _abandonable(self.proactor, self._file.flush)


def _rewritable_from(file: Any) -> int | None:
    """Its position, unless it appends whatever the position is."""
    if type(file) is not io.BytesIO and (
        sys.platform == "win32" or fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND
    ):
        return None
    return int(file.tell())


class LocalFileSink(Sink):
    """A file object whose writes are sure to return, so it is given the bytes where they lie."""

    local = True

    def __init__(
        self, file: Any, label: str, *, owned: bool = False, durable: bool = False
    ) -> None:
        self.label = label
        self._durable = durable
        self._start = _rewritable_from(file)
        self._file = file
        self._owned = owned

    def _write(self, views: list[memoryview]) -> None:
        # BytesIO copies under the GIL.
        step = _PIECE_BYTES if type(self._file) is io.BytesIO else sys.maxsize
        for view in views:
            for start in range(0, len(view), step):
                self.written += len(view[start : start + step])
                _write_all(self._file, view[start : start + step], self.label)

    async def write(self, views: list[memoryview]) -> None:
        await join(self.proactor.workers.submit(self._write, views))

    @property
    def can_rewrite(self) -> bool:
        return self._start is not None

    def _rewrite(self, patches: Ranges) -> None:
        assert self._start is not None
        try:
            for offset, view in patches:
                self._file.seek(self._start + offset)
                _write_all(self._file, view, self.label)
        finally:
            self._file.seek(self._start + self.written)

    async def rewrite(self, patches: Ranges) -> None:
        await join(self.proactor.workers.submit(self._rewrite, patches))

    def _flush(self) -> None:
        self._file.flush()
        if self._durable and type(self._file) is not io.BytesIO:
            os.fsync(self._file.fileno())

    async def flush(self) -> None:
        await join(self.proactor.workers.submit(self._flush))

    async def aclose(self) -> None:
        if self._owned:
            await complete(self.proactor.workers.submit(self._file.close))


def file_sink(file: Any, label: str, *, durable: bool) -> Sink:
    """This blocks."""
    file = _unwrapped(file)
    if type(file) is io.BytesIO or stat.S_ISREG(_mode(file)):
        if not file.writable():
            raise io.UnsupportedOperation(f"{label} is not writable")
        return LocalFileSink(file, label, durable=durable)
    return ForeignSink(file, label)
