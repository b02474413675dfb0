"""Opens a dataset's files, and sees that they are the ones that were scanned."""

import errno
import io
import os
import stat
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from .._core import SourceChangedError, StoredTensor, quote_path
from .._engine import SlabReader, Transfer
from .._io import (
    Access,
    FileSource,
    OpenFiles,
    RangeSource,
    RemoteSource,
    Source,
    Version,
    on_worker,
    open_url,
    open_without_waiting,
)
from .._reading import RowsSource, source_opener
from .._runtime import FifoLock, Proactor
from .access import FileAccess
from .listing import is_url
from .table import File, Stamp

OPEN_AT_ONCE = 8


def _open_file(path: str, *, guard: bool = False) -> FileSource:
    label = quote_path(path)
    file = io.FileIO(path, opener=open_without_waiting)
    try:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise io.UnsupportedOperation(f"{label} cannot seek, which a dataset needs")
        return FileSource(file, label, guard=guard)
    except BaseException:
        file.close()
        raise


def _stamp(source: FileSource, settled: range | None) -> Stamp:
    """With `settled`, only those bytes are expected to stay as they are. This blocks."""
    status = os.fstat(source.file.fileno())
    if settled is None:
        start, size, mtime = 0, source.size, status.st_mtime_ns
    else:
        start, size, mtime = settled.start, settled.stop, None
    inode = status.st_ino, status.st_ctime_ns
    return Stamp(size, mtime, inode, start, zlib.crc32(source.ends(start, size)))


def exact_version(path: str) -> object:
    """What tells a file from a copy of it, and from itself after any write. This blocks."""
    with suppress(OSError):  # reading it will say what is wrong
        status = os.stat(path)
        return status.st_dev, status.st_ino, status.st_ctime_ns
    return object()


def changed(file: File, how: str) -> SourceChangedError:
    return SourceChangedError(f"{file.label} has changed since the dataset was scanned: {how}")


def _check_unchanged(file: File, source: FileSource) -> None:
    """As the core does for the rows that it gathers. A log's bytes are checked by `LogRows`."""
    old, status = file.version, os.fstat(source.file.fileno())
    assert not isinstance(old, Version)
    mtime = old.mtime if isinstance(old, Stamp) else None
    if status.st_size < old.size or (mtime is not None and status.st_size > old.size):
        raise changed(file, f"expected {old.size:,} bytes, found {status.st_size:,}")
    if mtime not in (None, status.st_mtime_ns):
        raise changed(file, "its time of modification differs")
    if isinstance(old, Stamp):
        doubtful = (status.st_ino, status.st_ctime_ns) != old.inode or mtime is None
        if doubtful and zlib.crc32(source.ends(old.start, old.size)) != old.sample:
            raise changed(file, "its bytes differ")


def reopen_file(file: File, *, guard: bool = False) -> FileSource:
    """Open a local file, and check that it is the one that was scanned. This blocks."""
    try:
        source = _open_file(file.where, guard=guard)
    except FileNotFoundError:
        raise changed(file, "it is gone, or is not on this machine") from None
    try:
        _check_unchanged(file, source)
    except BaseException:
        source.close()
        raise
    return source


async def _local_source(open: Callable[[], FileSource], proactor: Proactor) -> RangeSource:
    return await on_worker(lambda own: open().on(own)).open(proactor)


async def _reopen(file: File, access: Access, proactor: Proactor) -> RangeSource:
    if file.local:
        return await _local_source(partial(reopen_file, file, guard=True), proactor)
    try:
        source = await open_url(file.where, access, proactor)
    except FileNotFoundError:
        raise changed(file, "it is gone") from None
    assert isinstance(file.version, Version)
    if not file.version.matches(source.version) or not isinstance(source, RangeSource):
        await source.aclose()
        raise changed(file, f"expected {file.version}, found {source.version}")
    return source


@dataclass(eq=False)
class Opened:
    """A file as a source, with what has been learnt by reading it.

    Attributes:
        cleanup: Is unwound when the file is closed.
        mutex: Held while it is being indexed.
        slabs: By tensor, how far its deflate stream has been read.
    """

    source: RangeSource
    cleanup: AsyncExitStack
    mutex: FifoLock = field(default_factory=FifoLock)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    slabs: dict[str, SlabReader] = field(default_factory=dict)


class EpochFiles(OpenFiles[Opened]):
    """The files that an epoch has open. Each is checked whenever it is opened again."""

    def __init__(self, access: FileAccess, proactor: Proactor, most: int) -> None:
        super().__init__(most)
        self._access, self._proactor = access, proactor

    def open(self, file: File) -> AbstractAsyncContextManager[Opened]:
        async def reopen(cleanup: AsyncExitStack) -> Opened:
            source = await _reopen(file, self._access(file), self._proactor)
            cleanup.push_async_callback(source.aclose)
            return Opened(source, cleanup)

        return self.use(file, reopen)


@asynccontextmanager
async def opened(
    transfer: Transfer, where: str, access: Access, *, plain: bool = False
) -> AsyncIterator[Source]:
    """A `plain` file may change while it is open, and is never a checkpoint's index."""
    source: Source
    if not plain:
        source = await source_opener(where, access).open(transfer.proactor)
    elif is_url(where):
        source = await open_url(where, access, transfer.proactor)
    else:
        source = await _local_source(partial(_open_file, where), transfer.proactor)
    try:
        if isinstance(source, RowsSource):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), where)
        if source.size is None:
            raise io.UnsupportedOperation(f"{source.label} cannot seek, which a dataset needs")
        yield source
    finally:
        await source.aclose()


async def identify(
    transfer: Transfer, where: str, source: Source, settled: range | None = None
) -> File:
    """Note the file's version, and count it as scanned."""
    transfer.meter.add(source.size or 0)
    if isinstance(source, RemoteSource):
        return File(where, source.version)
    assert isinstance(source, FileSource)
    return File(source.path or where, await source.proactor.offload(_stamp, source, settled))
