"""The ways to write a regular file: beside the old one and then swapped, in place, or at its end.

Making a sink blocks.
"""

import errno
import fcntl
import hashlib
import io
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count

from .._native import WriteJob
from .._runtime import Proactor, current_lane, wait_or_cancel
from .files import FileSource, open_without_waiting, refuse_absolute_url, sync_file
from .permissions import PRIVATE, Permissions
from .sinks import LocalSink

_EFFECTIVE_IDS = os.access in os.supports_effective_ids
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_APPENDING, _EXTENT = "user.asyncio_tensors.appending", struct.Struct("<QQ")
_LARGE_BYTES = 2 << 20
_ONE_STEP_BYTES, _JOB_BYTES = 8 << 20, 256 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Writing:
    """How a file is written.

    Attributes:
        durable: Whether it is synced. With None, it is if it replaces or removes anything.
        family: Files of one family are written in turn, and share their temporary names.
        like: The path of the file that it succeeds, for when its own name is new. If that file
            exists, this one takes its permissions, and counts as replacing it.
        through_links: If the path is a link, what it leads to is written. Else the link goes.
    """

    durable: bool | None = None
    atomic: bool = True
    append: bool = False
    family: str | None = None
    like: str | None = None
    through_links: bool = True


def in_use(path: str) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "Another writer has this open", path)


def lock_exclusively(fd: int, path: str, *, required: bool = False) -> None:
    """Until `unlock`, or until every copy of `fd` is closed.

    Unless the lock is `required`, a file system without locks gives no protection.
    """
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise in_use(path) from None
    except OSError:
        if required:
            raise


def unlock(fd: int) -> None:
    """Closing is not enough: a child that was forked meanwhile would keep the lock."""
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
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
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


def sync_if_possible(fd: int) -> None:
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_folder(folder: str) -> None:
    """Wait until the disk has its entries. Some file systems have no way to ask for that."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # one that may be written, but not listed
        os.sync()
        return
    try:
        sync_if_possible(fd)
    finally:
        os.close(fd)


def make_folder(path: str, *, durable: bool) -> None:
    """With any that are missing above it. `path` is absolute."""
    if not os.path.isdir(path):
        refuse_absolute_url(path)
        above = os.path.dirname(path)
        if above != path:
            make_folder(above, durable=durable)
        try:
            os.makedirs(path, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        if durable:
            sync_folder(above)


class SyncedSink(LocalSink):
    """A durable sink over a file that the caller holds open."""

    target: FileSource

    async def flush(self) -> None:
        await wait_or_cancel(self.proactor.waiters.submit(sync_file, self.target.file.fileno()))


class _FileSink(LocalSink):
    target: FileSource

    def __init__(
        self, target: FileSource, folder: str, proactor: Proactor, writing: Writing, replaces: bool
    ) -> None:
        super().__init__(target, proactor)
        self._folder = folder
        self._writing = writing
        self._replaces = replaces
        self._committed = False

    @property
    def _fd(self) -> int:
        return self.target.file.fileno()

    @property
    def _durable(self) -> bool:
        return self._replaces if self._writing.durable is None else self._writing.durable

    @property
    def chunk_bytes(self) -> int:
        return _JOB_BYTES

    async def _write_job(self, views: list[memoryview], *, summed: bool) -> list[int]:
        offset, nbytes = self._start + self.written, sum(map(len, views))
        self.written += nbytes
        large = nbytes >= _LARGE_BYTES
        job = WriteJob(
            self._fd,
            offset,
            views,
            summed=summed,
            hasten=large and self._durable,
            any_order=self.private,
        )
        await self._before_write()
        self.target.size = max(self.target.size, offset + nbytes)
        if nbytes <= _ONE_STEP_BYTES and current_lane() is not None:
            return await self.proactor.offload(job.run)
        return await self.proactor.perform(job)

    async def _before_write(self) -> None:
        pass

    async def write(self, views: list[memoryview]) -> None:
        if views := list(filter(None, views)):
            await self._write_job(views, summed=False)

    async def write_summed(self, views: list[memoryview]) -> list[int]:
        return await self._write_job(views, summed=True)

    def _sync(self) -> None:
        """A file system that cannot sync refuses only the caller who asked for it."""
        (sync_file if self._writing.durable else sync_if_possible)(self._fd)

    async def commit(self) -> None:
        await self.proactor.offload_shielded(self._commit)
        self._committed = True

    async def aclose(self) -> None:
        if not self._committed:
            await self.proactor.offload_shielded(self._discard)

    def _commit(self) -> None:
        self.target.close()  # a network file system reports failed writes here

    def _discard(self) -> None:
        with suppress(OSError):
            self.target.close()


class InPlaceSink(_FileSink):
    _flags = os.O_WRONLY | os.O_TRUNC

    def __init__(self, path: str, label: str, proactor: Proactor, writing: Writing) -> None:
        if not writing.through_links:
            with suppress(FileNotFoundError):
                if os.path.islink(path) or os.stat(path).st_nlink > 1:
                    os.unlink(path)
        exists = os.path.exists(path)
        like = None if exists else Permissions.of(writing.like)
        fd = open_without_waiting(path, os.O_CREAT | self._flags, PRIVATE if like else 0o666)
        file = io.FileIO(fd, "w" if self._flags & os.O_WRONLY else "r+")
        if like is not None:
            like.give_to(fd)
        folder = os.path.dirname(os.path.realpath(path))
        replaces = (exists or like is not None) and not writing.append
        super().__init__(FileSource(file, label), folder, proactor, writing, replaces=replaces)
        self._entry_synced = False
        self._path = path
        self._linked = os.fstat(fd).st_nlink > 0

    def _check_not_removed(self) -> None:
        if self._linked and not os.fstat(self._fd).st_nlink:
            message = "The file was removed or replaced while it was being written"
            raise FileNotFoundError(errno.ENOENT, message, self._path)

    async def _flush(self, *, sync: bool) -> None:
        if sync:
            await wait_or_cancel(self.proactor.waiters.submit(self._sync))
        await self.proactor.offload(self._check_not_removed)

    async def flush(self) -> None:
        await self._flush(sync=bool(self._writing.durable))

    async def prepare(self) -> None:
        await self._flush(sync=self._durable)

    def _sync(self) -> None:
        super()._sync()
        if not self._entry_synced:
            sync_folder(self._folder)
            self._entry_synced = True


class AppendSink(InPlaceSink):
    """Appends records to a file. `reserve` announces each one.

    Closing without `commit` takes back a record that was only partly written. A killed process
    cannot, so each record's extent is first noted in an extended attribute, where there are such.
    A file that ends inside that extent proves that the record was never acknowledged.
    """

    _flags = os.O_RDWR

    def __init__(self, path: str, label: str, proactor: Proactor, writing: Writing) -> None:
        super().__init__(path, label, proactor, writing)
        self._whole = 0
        self._extent: bytes | None = None
        self._noted = False
        try:
            lock_exclusively(self._fd, path)
            self.target.size = os.fstat(self._fd).st_size
        except BaseException:
            self.target.close()
            raise

    def _note(self, extent: bytes | None) -> None:
        self._noted = extent is not None
        if sys.platform == "linux":
            with suppress(OSError):  # without the proof, the next writer refuses to repair
                if extent is None:
                    os.removexattr(self._fd, _APPENDING)
                else:
                    os.setxattr(self._fd, _APPENDING, extent)

    def _is_unfinished(self, offset: int) -> bool:
        if sys.platform == "linux":
            with suppress(OSError, struct.error):
                start, end = _EXTENT.unpack(os.getxattr(self._fd, _APPENDING))
                return bool(start == offset and self.target.size < end)
        return False

    def _begin_at(self, offset: int) -> bool:
        if offset < self.target.size:
            if not self._is_unfinished(offset):
                return False
            self.target.file.truncate(offset)
            if self._writing.durable is not False:  # or its header might get the next one's values
                self._sync()
        self._start = offset
        self._note(None)
        return True

    async def begin_at(self, offset: int) -> bool:
        """False, with nothing changed, unless all that follows `offset` is an unfinished record."""
        return await self.proactor.offload(self._begin_at, offset)

    async def reserve(self, nbytes: int) -> None:
        self._extent = _EXTENT.pack(self._start + self._whole, self._start + self.written + nbytes)

    async def _before_write(self) -> None:
        extent, self._extent = self._extent, None
        if extent is not None:
            await self.proactor.offload(self._note, extent)

    def whole_record(self) -> None:
        self._whole = self.written

    def _release(self) -> None:
        with suppress(OSError):  # the note then stays, for the next writer
            if self._whole < self.written:
                self.target.file.truncate(self._start + self._whole)
            if self._noted:
                self._note(None)
        unlock(self._fd)

    def _commit(self) -> None:
        self._whole = self.written
        self._release()
        super()._commit()

    def _discard(self) -> None:
        if not self.target.file.closed:
            self._release()
        super()._discard()


class ReplacementSink(_FileSink):
    """Writes a new file, and renames it over `path`.

    What it replaces is looked at again at the end, since that may have appeared or changed.
    """

    private = True

    def __init__(self, path: str, label: str, proactor: Proactor, writing: Writing) -> None:
        self._path = os.path.realpath(path) if writing.through_links else os.path.abspath(path)
        folder, name = os.path.split(self._path)
        own = None if os.path.islink(self._path) else Permissions.of(self._path)
        if own is not None and not os.access(self._path, os.W_OK, effective_ids=_EFFECTIVE_IDS):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        self._permissions = old = own or Permissions.of(writing.like)
        mode = 0o666 if old is None else PRIVATE
        fd = _nameless_file(folder, mode)
        # Where there are no nameless files, as on a network mount, locks may be each host's own.
        key = (writing.family or name) + ("" if fd is not None else f"/{socket.gethostname()}")
        _remove_abandoned(_temporary_names(folder, key))
        self._names, self._temporary = _temporary_names(folder, key), None
        if fd is None:
            try:
                fd, self._temporary = _named_file(self._names, mode)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        target = FileSource(io.FileIO(fd, "r+"), label)
        super().__init__(target, folder, proactor, writing, replaces=old is not None)
        if old is not None:
            old.give_to(fd)
        self._reserved = 0
        self._prepared = False

    async def reserve(self, nbytes: int) -> None:
        if self.written + nbytes >= self._reserved + _LARGE_BYTES and nbytes >= _LARGE_BYTES:
            await self.proactor.offload(self.target.preallocate, self.written, nbytes)
            self._reserved = self.written + nbytes

    async def prepare(self) -> None:
        if self._durable:
            await wait_or_cancel(self.proactor.waiters.submit(self._prepare))

    def _prepare(self) -> None:
        """All but the rename."""
        fd = self._fd
        if self._reserved > self.written:  # room that was never used
            os.ftruncate(fd, self.written)
        if self._durable and self._temporary is None and self.written >= _LARGE_BYTES:
            self._sync()  # the long wait, while a kill would still leave nothing behind
        if old := Permissions.of(self._path) or Permissions.of(self._writing.like):
            self._replaces = True
            if old != self._permissions:
                old.give_to(fd)
        lock_exclusively(fd, self._path)
        while self._temporary is None:
            with suppress(FileExistsError):
                # Only with a directory argument, which goes unused, does this follow the link.
                name = next(self._names)
                os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd, follow_symlinks=True)
                self._temporary = name
        if self._durable:
            self._sync()  # btrfs does not log a file that has no name
        self._prepared = True

    def _commit(self) -> None:
        if not self._prepared:
            self._prepare()
        assert self._temporary is not None
        with ExitStack() as locked:
            locked.callback(os.close, twin := os.dup(self._fd))
            locked.callback(unlock, twin)
            locked.callback(self._remove_temporary)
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
        try:
            self._remove_temporary()
        finally:
            super()._discard()
