"""The ways to write a regular file: beside the old one and then swapped, in place, or at its end.

Making a sink blocks.
"""

import errno
import hashlib
import io
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from time import perf_counter

from .._runtime import Proactor, wait_or_cancel
from .files import FileStore, open_without_waiting, sync_file
from .sinks import StoreSink

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_EFFECTIVE_IDS = os.access in os.supports_effective_ids
_PREALLOCATE_FROM = 2 << 20
_LEAST_CHUNK, _MOST_CHUNK = 8 << 20, 256 << 20
_JOB_SECONDS = 0.05
"""A file idles between two jobs, so each is as long as a cancelled call may wait."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Writing:
    """How a file is written.

    Files of one `family` are written in turn, and share the names of their temporary files.
    """

    durable: bool = False
    atomic: bool = True
    append: bool = False
    family: str | None = None


def in_use(path: str) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "Another writer has this open", path)


def lock_exclusively(fd: int, path: str, *, required: bool = False) -> None:
    """Until `unlock`, or until every copy of `fd` is closed.

    Unless the lock is `required`, a file system without locks gives no protection, and nor does
    Windows, whose locks would keep readers out too.
    """
    try:
        if sys.platform != "win32":
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        elif required:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
    except OSError as error:
        if isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError):
            raise in_use(path) from None
        if required:
            raise


def unlock(fd: int) -> None:
    """Closing is not enough: a child that was forked meanwhile would keep the lock."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)


def has_name(fd: int, path: str) -> bool:
    """Whether `path` still leads to this open file."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _temporary_names(folder: str, key: str) -> Iterator[str]:
    """Names for a temporary file.

    They follow from the target, so that its next save finds what a killed one has left.
    """
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
    return (os.path.join(folder, f".tensors-{digest}-{number}.tmp") for number in count())


def _remove_abandoned(names: Iterator[str]) -> None:
    """A save that is alive holds the lock on its file."""
    for number, path in enumerate(names):
        if os.path.lexists(path):
            with suppress(OSError), io.FileIO(path, "r+", opener=open_without_waiting) as file:
                lock_exclusively(file.fileno(), path, required=True)
                if has_name(file.fileno(), path):
                    os.unlink(path)
        elif number:  # the first may have been committed since the second was made
            return


def _named_file(names: Iterator[str], mode: int) -> tuple[int, str]:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    while True:
        try:
            fd = os.open(path := next(names), flags, mode)
        except FileExistsError:
            continue
        with suppress(BlockingIOError):  # another save may take it for abandoned, until now
            lock_exclusively(fd, path)
            if has_name(fd, path):
                return fd, path
        os.close(fd)


def _nameless_file(folder: str, mode: int) -> int | None:
    """Linux can make a file that has no name yet, so even a killed process leaves nothing."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # not every file system can
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def sync_folder(folder: str) -> None:
    if hasattr(os, "O_DIRECTORY"):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def make_folder(path: str, *, durable: bool) -> None:
    """With any that are missing above it. `path` is absolute."""
    if not os.path.isdir(path):
        above = os.path.dirname(path)
        if above != path:
            make_folder(above, durable=durable)
        try:
            os.makedirs(path, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        if durable:
            sync_folder(above)


class SyncedSink(StoreSink):
    """A durable sink over a file that the caller holds open."""

    store: FileStore

    async def flush(self) -> None:
        await wait_or_cancel(self.proactor.waiters.submit(sync_file, self.store.file.fileno()))


class _FileSink(StoreSink):
    store: FileStore

    def __init__(self, store: FileStore, folder: str, proactor: Proactor, *, durable: bool) -> None:
        super().__init__(store, proactor)
        self._folder = folder
        self._durable = durable
        self._committed = False
        self._chunk = 4 * _LEAST_CHUNK

    @property
    def chunk_bytes(self) -> int:
        return _LEAST_CHUNK if self._durable else self._chunk

    async def write(self, views: list[memoryview]) -> None:
        start, began = self._start + self.written, perf_counter()
        await super().write(views)
        nbytes = self._start + self.written - start
        if nbytes >= _LEAST_CHUNK // 2:
            fitting = int(nbytes * _JOB_SECONDS / (perf_counter() - began))
            self._chunk = min(max(_LEAST_CHUNK, fitting), _MOST_CHUNK)
        if self._durable and nbytes >= _PREALLOCATE_FROM:
            await self.proactor.offload(self.store.start_writeback, start, nbytes)

    async def flush(self) -> None:
        if self._durable:
            await wait_or_cancel(self.proactor.waiters.submit(self._sync))

    def _sync(self) -> None:
        sync_file(self.store.file.fileno())

    async def commit(self) -> None:
        await self.proactor.offload_shielded(self._commit)
        self._committed = True

    async def aclose(self) -> None:
        if not self._committed:
            await self.proactor.offload_shielded(self._discard)

    def _commit(self) -> None:
        self.store.close()  # a network file system reports failed writes here

    def _discard(self) -> None:
        with suppress(OSError):
            self.store.close()


class InPlaceSink(_FileSink):
    _flags = os.O_WRONLY | os.O_TRUNC

    def __init__(self, path: str, label: str, proactor: Proactor, *, durable: bool) -> None:
        mode = "w" if self._flags & os.O_WRONLY else "r+"
        file = io.FileIO(open_without_waiting(path, os.O_CREAT | self._flags), mode)
        folder = os.path.dirname(os.path.realpath(path))
        super().__init__(FileStore(file, label), folder, proactor, durable=durable)
        self._entry_synced = False
        self._path = path
        self._linked = os.fstat(file.fileno()).st_nlink > 0

    def _check_not_removed(self) -> None:
        if self._linked and not os.fstat(self.store.file.fileno()).st_nlink:
            message = "The file was removed or replaced while it was being written"
            raise FileNotFoundError(errno.ENOENT, message, self._path)

    async def flush(self) -> None:
        await super().flush()
        await self.proactor.offload(self._check_not_removed)

    def _sync(self) -> None:
        super()._sync()
        if not self._entry_synced:
            sync_folder(self._folder)
            self._entry_synced = True


class AppendSink(InPlaceSink):
    """Appends records to a file.

    Closing without `commit` takes back a record that was only partly written.
    """

    _flags = os.O_RDWR

    def __init__(self, path: str, label: str, proactor: Proactor, *, durable: bool) -> None:
        super().__init__(path, label, proactor, durable=durable)
        self._whole = 0
        try:
            lock_exclusively(self.store.file.fileno(), path)
            self.store.size = os.fstat(self.store.file.fileno()).st_size
        except BaseException:
            self.store.close()
            raise

    async def begin_at(self, offset: int) -> None:
        self._start = offset
        if offset < self.store.size:
            await self.proactor.offload(self.store.file.truncate, offset)

    def whole_record(self) -> None:
        self._whole = self.written

    def _commit(self) -> None:
        unlock(self.store.file.fileno())
        super()._commit()

    def _discard(self) -> None:
        if not self.store.file.closed:
            if self._whole < self.written:
                with suppress(OSError):
                    self.store.file.truncate(self._start + self._whole)
            unlock(self.store.file.fileno())
        super()._discard()


class ReplacementSink(_FileSink):
    """Writes a new file, and renames it over `path`.

    `old` is the status of the file that is there, if any.
    """

    private = True

    def __init__(
        self,
        path: str,
        old: os.stat_result | None,
        label: str,
        proactor: Proactor,
        writing: Writing,
    ) -> None:
        self._path = os.path.realpath(path)  # a symbolic link stays, and its target is replaced
        self._folder, name = os.path.split(self._path)
        if old is not None and not os.access(self._path, os.W_OK, effective_ids=_EFFECTIVE_IDS):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        mode = 0o666 if old is None else 0o600
        fd = _nameless_file(self._folder, mode)
        # Where there are no nameless files, as on a network mount, locks may be each host's own.
        key = (writing.family or name) + ("" if fd is not None else f"/{socket.gethostname()}")
        _remove_abandoned(_temporary_names(self._folder, key))
        self._names, self._temporary = _temporary_names(self._folder, key), None
        if fd is None:
            try:
                fd, self._temporary = _named_file(self._names, mode)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        if old is not None and hasattr(os, "fchown"):
            for owner in (-1, old.st_uid):  # only root may give a file away
                with suppress(OSError):
                    os.fchown(fd, owner, old.st_gid)
            with suppress(OSError):  # a mount without permissions
                os.fchmod(fd, stat.S_IMODE(old.st_mode))
        store = FileStore(io.FileIO(fd, "r+"), label)
        super().__init__(store, self._folder, proactor, durable=writing.durable)
        self._reserved = 0

    async def reserve(self, nbytes: int) -> None:
        if (
            self.written + nbytes >= self._reserved + _PREALLOCATE_FROM
            and nbytes >= _PREALLOCATE_FROM
        ):
            await self.proactor.offload(self.store.preallocate, self.written, nbytes)
            self._reserved = self.written + nbytes

    def _commit(self) -> None:
        fd = self.store.file.fileno()
        if os.fstat(fd).st_size > self.written:  # room that was reserved and never used
            os.ftruncate(fd, self.written)
            if self._durable:
                sync_file(fd)
        with ExitStack() as locked:
            if sys.platform != "win32":  # which has no such lock, and cannot rename an open file
                lock_exclusively(fd, self._path)
                locked.callback(os.close, twin := os.dup(fd))
                locked.callback(unlock, twin)
            locked.callback(self._remove_temporary)
            while self._temporary is None:
                with suppress(FileExistsError):
                    # Only with a directory argument, which goes unused, does this follow the link.
                    name = next(self._names)
                    os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd, follow_symlinks=True)
                    self._temporary = name
            super()._commit()
            os.replace(self._temporary, self._path)
            self._temporary = None
        if self._durable:
            sync_folder(self._folder)

    def _remove_temporary(self) -> None:
        """While its lock is held, since the name may be another save's at once."""
        temporary, self._temporary = self._temporary, None
        if temporary is not None:
            with suppress(FileNotFoundError):
                os.unlink(temporary)

    def _discard(self) -> None:
        if sys.platform == "win32":  # which cannot remove an open file
            super()._discard()
        try:
            self._remove_temporary()
        finally:
            super()._discard()
