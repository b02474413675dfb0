"""The caller's binary file objects.

One of the standard library's own, over a regular file or a pipe, is read through its descriptor.
Any other is a foreign call that may block for ever: it gets a private buffer, and a thread that
cancellation abandons.
"""

import errno
import fcntl
import io
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .._core import Ranges, view_of
from .._runtime import Proactor, wait_detached
from .base import PIECE_BYTES, RangeSource, Sink, Source, refuse_durable
from .channels import ChannelSource, PipeChannel
from .files import FileSource, sync_file
from .local import MemorySource
from .sinks import PieceSink
from .sources import PieceSource, SeekingSource

T = TypeVar("T")

_STANDARD = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_ASYNC = (("anyio", "AsyncFile"), ("trio", "AsyncIOWrapper"))


def blocking_form(given: Any) -> Any:
    """The file in an async file of anyio or trio, which can be read faster, and seek and sync."""
    kind = type(given)  # by name, since anyio would import its class here, on the caller's loop
    return given.wrapped if (kind.__module__.partition(".")[0], kind.__name__) in _ASYNC else given


def unwrapped(file: Any) -> Any:
    """The real file of what `tempfile.NamedTemporaryFile` gives."""
    return file.file if type(file).__name__ == "_TemporaryFileWrapper" else file


def plain_mode(file: Any) -> int:
    """The kind of file under an object that is known to pass its bytes through, else 0."""
    if type(file) in _STANDARD and type(getattr(file, "raw", file)) is io.FileIO:
        return os.fstat(file.fileno()).st_mode
    return 0


async def abandonable(proactor: Proactor, call: Callable[..., T], *args: object) -> T:
    job = proactor.waiters.submit(call, *args)
    try:
        return await wait_detached(job)
    finally:
        job.cancel()


def blocked(label: str) -> BlockingIOError:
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


def file_source(file: Any, label: str, proactor: Proactor) -> Source:
    """The source for a binary file object. This blocks."""
    file = unwrapped(file)
    if type(file) is io.BytesIO:
        return MemorySource(view_of(file.getvalue()), label).on(
            proactor, file.tell(), _seeker(file)
        )
    mode = plain_mode(file)
    if mode and not file.readable():
        raise io.UnsupportedOperation(f"{label} is not readable")
    if stat.S_ISREG(mode):
        file.flush()
        start = file.tell()
        source = FileSource(io.FileIO(os.dup(file.fileno())), label, guard=True)
        return source.on(proactor, start, _seeker(file))
    if stat.S_ISFIFO(mode):
        buffered = None if type(file) is io.FileIO else (file, _read_ahead(file))
        return ChannelSource(
            PipeChannel(io.FileIO(os.dup(file.fileno()))), label, proactor, buffered
        )
    return ForeignSource(_reading_method(file), label, proactor, file)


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
    def __init__(
        self, read: Callable[[int], Any], label: str, proactor: Proactor, file: Any = None
    ) -> None:
        super().__init__(self._read_piece, label, proactor)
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

    async def by_ranges(self, consumed: int) -> RangeSource | None:
        bounds = await abandonable(self.proactor, self._bounds, consumed + self.available())
        return None if bounds is None else SeekingSource(self._piece_at, self, *bounds)


def _write_all(file: Any, label: str, data: bytes | memoryview) -> None:
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise blocked(label)
        if count is None or count >= len(data):
            return
        data = view_of(data)[count:]


def foreign_sink(file: Any, label: str, proactor: Proactor) -> Sink:
    flush = partial(abandonable, proactor, file.flush) if hasattr(file, "flush") else None
    return PieceSink(
        partial(abandonable, proactor, _write_all, file, label), label, proactor, flush
    )


def _rewritable_from(file: Any) -> int | None:
    """Its position, unless it appends whatever the position is."""
    if type(file) is not io.BytesIO and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND:
        return None
    return int(file.tell())


class LocalFileSink(Sink):
    """A file object whose writes are sure to return, so it is given the bytes where they lie."""

    local = True

    def __init__(
        self,
        file: Any,
        label: str,
        proactor: Proactor,
        *,
        owned: bool = False,
        durable: bool = False,
    ) -> None:
        super().__init__(label, proactor)
        self._durable = durable
        self._start = _rewritable_from(file)
        self.can_rewrite = self._start is not None
        self._file = file
        self._owned = owned

    def _write(self, views: list[memoryview]) -> None:
        # BytesIO copies under the GIL.
        step = PIECE_BYTES if type(self._file) is io.BytesIO else sys.maxsize
        for view in views:
            for start in range(0, len(view), step):
                self.written += len(view[start : start + step])
                _write_all(self._file, self.label, view[start : start + step])

    async def write(self, views: list[memoryview]) -> None:
        await self.proactor.offload(self._write, views)

    def write_now(self, views: list[memoryview]) -> int:
        if type(self._file) is not io.BytesIO:
            return 0
        try:
            count = self._file.write(b"".join(views))
        except (ValueError, BufferError, MemoryError):
            return 0
        self.written += count
        return count

    def _rewrite(self, patches: Ranges) -> None:
        assert self._start is not None
        try:
            for offset, view in patches:
                self._file.seek(self._start + offset)
                _write_all(self._file, self.label, view)
        finally:
            self._file.seek(self._start + self.written)

    async def rewrite(self, patches: Ranges) -> None:
        await self.proactor.offload(self._rewrite, patches)

    def _flush(self) -> None:
        self._file.flush()
        if self._durable:
            sync_file(self._file.fileno())

    async def flush(self) -> None:
        await self.proactor.offload(self._flush)

    async def aclose(self) -> None:
        if self._owned:
            await self.proactor.offload_shielded(self._file.close)


def file_sink(file: Any, label: str, proactor: Proactor, *, durable: bool) -> Sink:
    """The sink for a binary file object. This blocks."""
    file = unwrapped(file)
    regular = stat.S_ISREG(plain_mode(file))
    refuse_durable(label, durable and not regular)
    if regular or type(file) is io.BytesIO:
        if not file.writable():
            raise io.UnsupportedOperation(f"{label} is not writable")
        return LocalFileSink(file, label, proactor, durable=durable)
    return foreign_sink(file, label, proactor)
