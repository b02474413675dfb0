"""Sinks over the caller's blocking file objects."""

import io
import os
import stat
import sys
from typing import Any

from .._core.buffers import Ranges
from .._runtime.tasks import complete, join
from .base import PIECE_BYTES, Sink, refuse_durable
from .file_objects import abandonable, blocked, plain_mode, unwrapped
from .sinks import PieceSink
from .vectored_io import sync_file

if sys.platform != "win32":
    import fcntl


def _write_all(file: Any, data: bytes | memoryview, label: str) -> None:
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise blocked(label)
        if count is None or count >= len(data):
            return
        data = memoryview(data)[count:]


class ForeignSink(PieceSink):
    def __init__(self, file: Any, label: str) -> None:
        super().__init__(self._write_piece, label)
        self._file = file

    async def _write_piece(self, piece: bytes) -> None:
        await abandonable(self.proactor, _write_all, self._file, piece, self.label)

    async def flush(self) -> None:
        if hasattr(self._file, "flush"):
            await abandonable(self.proactor, self._file.flush)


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
        step = PIECE_BYTES if type(self._file) is io.BytesIO else sys.maxsize
        for view in views:
            for start in range(0, len(view), step):
                self.written += len(view[start : start + step])
                _write_all(self._file, view[start : start + step], self.label)

    async def write(self, views: list[memoryview]) -> None:
        await join(self.proactor.workers.submit(self._write, views))

    def write_now(self, data: bytes) -> int:
        if type(self._file) is not io.BytesIO:
            return 0
        try:
            count = self._file.write(data)
        except (ValueError, BufferError, MemoryError):
            return 0
        self.written += count
        return count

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
        if self._durable:
            sync_file(self._file.fileno())

    async def flush(self) -> None:
        await join(self.proactor.workers.submit(self._flush))

    async def aclose(self) -> None:
        if self._owned:
            await complete(self.proactor.workers.submit(self._file.close))


def file_sink(file: Any, label: str, *, durable: bool) -> Sink:
    """This blocks."""
    file = unwrapped(file)
    regular = stat.S_ISREG(plain_mode(file))
    refuse_durable(label, durable and not regular)
    if regular or type(file) is io.BytesIO:
        if not file.writable():
            raise io.UnsupportedOperation(f"{label} is not writable")
        return LocalFileSink(file, label, durable=durable)
    return ForeignSink(file, label)
