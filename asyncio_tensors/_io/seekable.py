"""The public streams: local bytes and a position."""

import io
import operator
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeVar

from .._core import Buffer, TruncatedError, byte_view, quote, quote_path, whole_number
from .._runtime import (
    FifoLock,
    acquire,
    current_scheduler,
    default_pool,
    wait_or_cancel,
    wait_shielded,
)
from .files import FileSource, PathLike, expand, open_without_waiting, refuse_url
from .local import BlockSource, LocalSource, MemorySource

T = TypeVar("T")


class SeekableStream:
    """What the three share. A cancelled call leaves the position where it was."""

    _name = ""

    def __init__(self, _content: LocalSource) -> None:
        if not isinstance(_content, LocalSource):
            raise TypeError("a FileStream is not made directly; use `await FileStream.open(path)`")
        self._content = _content
        self._position = 0
        self._closed = False
        self._mutex = FifoLock()

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self._content.size

    @property
    def at_end(self) -> bool:
        """Whether there is nothing left to read."""
        return self._position >= self._content.size

    def tell(self) -> int:
        """The position."""
        return self._position

    def _usable(self, *, reading: bool = False) -> LocalSource:
        if self._closed:
            raise ValueError(f"{self._content.label} is closed")
        if reading and not self._content.readable:
            raise io.UnsupportedOperation(f"{self._content.label} is not readable")
        return self._content

    async def _do(self, nbytes: int, pieces: int, operation: Callable[..., T], *args: object) -> T:
        if self._content.is_quick(nbytes, pieces):
            await current_scheduler().checkpoint()
            return operation(*args)
        return await wait_or_cancel(default_pool().choose().workers.submit(operation, *args))

    def _check_within(self, offset: int, nbytes: int) -> None:
        if nbytes and offset + nbytes > self.size:
            raise TruncatedError(
                f"{self._content.label}: expected {nbytes:,} bytes at offset {offset:,}, "
                f"found {max(0, self.size - offset):,}"
            )

    async def readinto(self, buffer: Buffer, /) -> int:
        """Fill the start of `buffer` and return the count, which is short only at the end."""
        async with self._mutex:
            content = self._usable(reading=True)
            view = byte_view(buffer, writable=True)[: max(0, self.size - self._position)]
            await self._do(len(view), 1, content.read, [(self._position, view)])
            self._position += len(view)
            return len(view)

    async def read_exactly(self, n: int) -> bytes:
        """The next `n` bytes. With fewer left, raise `TruncatedError` and consume nothing."""
        n = whole_number("n", n, least=0)
        async with self._mutex:
            content = self._usable(reading=True)
            self._check_within(self._position, n)
            data = await self._do(n, 1, _read_bytes, content, self._position, n)
            self._position += n
            return data

    async def read_ranges(self, ranges: Sequence[tuple[int, Buffer]], /) -> None:
        """Fill the buffer of each `(offset, buffer)` in `ranges`. The position does not move."""
        views = [
            (whole_number("an offset", offset, least=0), byte_view(buffer, writable=True))
            for offset, buffer in ranges
        ]
        async with self._mutex:
            content = self._usable(reading=True)
            for offset, view in views:
                self._check_within(offset, len(view))
            await self._do(sum(len(view) for _, view in views), len(views), content.read, views)

    async def write(self, *buffers: Buffer) -> None:
        """Write all of `buffers` at the position. A cancelled call may have written some."""
        views = [byte_view(buffer) for buffer in buffers]
        nbytes = sum(map(len, views))
        async with self._mutex:
            await self._do(nbytes, len(views), self._usable().write, self._position, views)
            self._position += nbytes

    async def seek(self, offset: int, whence: int = 0) -> int:
        """Move to `offset`, and return the new position.

        It counts from the start (`whence=0`), the position (1) or the end (2).
        """
        if whence not in (0, 1, 2):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        async with self._mutex:
            content = self._usable()
            position = operator.index(offset) + (0, self._position, self.size)[whence]
            if position < 0:
                raise ValueError(f"{content.label}: cannot seek to {position:,}, before the start")
            if position > self.size:
                await self._do(position - self.size, 1, content.reach, position)
            else:
                await current_scheduler().checkpoint()
            self._position = position
            return position

    async def aclose(self) -> None:
        """Release the stream, even if cancelled. A second call does nothing."""
        if self._closed:
            return
        self._closed = True
        try:
            await self._mutex.idle()
        finally:
            await _close(self._content)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _read_bytes(content: LocalSource, offset: int, nbytes: int) -> bytes:
    # BytesIO gives up its buffer without a copy, which would hold the GIL.
    result = io.BytesIO(bytes(nbytes))
    with result.getbuffer() as view:
        content.read([(offset, view)])
    return result.getvalue()


async def _close(content: LocalSource) -> None:
    if isinstance(content, FileSource):
        await wait_shielded(default_pool().choose().workers.submit(content.close))
    else:
        content.close()


class MemoryStream(SeekableStream):
    """A stream of fixed size over the caller's `buffer`, writable if that is.

    Writing or seeking past the end raises `ValueError` and changes nothing.

    It is a `Readable`, a `Writable` and a `RangeReadable`, and any call takes it as a source or a
    target, from its position on. Its own methods may be called from several tasks, and take turns;
    a cancelled one leaves the position where it was. Give it to one load or save at a time.
    """

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(MemorySource(byte_view(buffer), "<MemoryStream>"))


class VectoredStream(SeekableStream):
    """A stream over a list of blocks, which grows by `block_size` bytes at a time.

    `blocks` are its first content, and are not copied. Seeking past the end fills the gap with
    zeros. Otherwise it is like a `MemoryStream`.
    """

    _content: BlockSource

    def __init__(self, blocks: Iterable[Buffer] = (), *, block_size: int = 1 << 20) -> None:
        views = [byte_view(block) for block in blocks]
        block_size = whole_number("block_size", block_size, least=1)
        super().__init__(BlockSource(views, block_size, "<VectoredStream>"))

    @property
    def blocks(self) -> list[memoryview]:
        """Views of the content, ready for `writev`. They stay valid after closing."""
        return list(self._content.pieces(0, self.size))

    def getvalue(self) -> bytes:
        """A copy of the content."""
        return b"".join(self.blocks)


class FileStream(SeekableStream):
    """A regular file, read and written in place. Make one with `await FileStream.open(...)`.

    It grows as it is written to. Otherwise it is like a `MemoryStream`.
    """

    @classmethod
    async def open(cls, path: PathLike, mode: str = "r") -> Self:
        """Open `path` with a `mode` of the built-in `open`. "a" starts at the end."""
        if mode.replace("b", "", 1) not in {kind + plus for kind in "rwxa" for plus in ("", "+")}:
            raise ValueError(f"mode must be r, w, x or a, with or without +, not {quote(mode)}")
        refuse_url(os.fspath(path))
        job = default_pool().choose().workers.submit(_open_file, os.fspath(path), mode)
        stream = cls(await acquire(job, _close))
        stream._position = stream.size if "a" in mode else 0
        stream._name = os.fsdecode(path)
        return stream


def _open_file(path: str | bytes, mode: str) -> FileSource:
    def opener(name: str | bytes, flags: int) -> int:
        return open_without_waiting(name, flags & ~os.O_APPEND)  # it would override the position

    file = io.FileIO(expand(path), mode, opener=opener)
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise io.UnsupportedOperation(f"{quote(path)} is not a regular file")
    return FileSource(file, quote_path(os.fsdecode(path)))
