"""Writes a new file beside an old one, and swaps them in one step."""

import errno
import io
import os
import stat
from contextlib import suppress

from .._runtime.tasks import complete, join
from .file_store import FileStore
from .sinks import StoreSink

_PREALLOCATE_FROM = 2 << 20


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


class ReplacementSink(StoreSink):
    """Making one blocks. `old` is the status of the file that is there, if any."""

    private = True
    _store: FileStore

    def __init__(self, path: str, old: os.stat_result | None, label: str, *, durable: bool) -> None:
        self._path = os.path.realpath(path)  # a symbolic link stays, and its target is replaced
        self._folder = os.path.dirname(self._path)
        self._temporary = os.path.join(self._folder, f".tensors-{os.urandom(8).hex()}.tmp")
        self._durable = durable
        if old is not None and not os.access(self._path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        mode = 0o666 if old is None else 0o600
        fd = _nameless_file(self._folder, mode)
        self._named = fd is None
        if fd is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            try:
                fd = os.open(self._temporary, flags, mode)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        if old is not None and hasattr(os, "fchown"):
            for owner in (-1, old.st_uid):  # only root may give a file away
                with suppress(OSError):
                    os.fchown(fd, owner, old.st_gid)
            with suppress(OSError):  # a mount without permissions
                os.fchmod(fd, stat.S_IMODE(old.st_mode))
        super().__init__(FileStore(io.FileIO(fd, "r+"), label))

    async def reserve(self, nbytes: int) -> None:
        if nbytes >= _PREALLOCATE_FROM:
            await join(self.proactor.workers.submit(self._store.preallocate, self.written, nbytes))

    async def flush(self) -> None:
        if self._durable:
            await join(self.proactor.workers.submit(os.fsync, self._store.file.fileno()))

    async def commit(self) -> None:
        await complete(self.proactor.workers.submit(self._commit))

    def _commit(self) -> None:
        if os.fstat(self._store.file.fileno()).st_size > self.written:
            self._store.file.truncate(self.written)  # room that was reserved and never used
        if not self._named:
            fd = self._store.file.fileno()
            # Only with a directory argument, which goes unused, does os.link follow the link.
            os.link(f"/proc/self/fd/{fd}", self._temporary, src_dir_fd=fd, follow_symlinks=True)
            self._named = True
        self._store.close()  # a network file system reports failed writes here
        os.replace(self._temporary, self._path)
        self._named = False
        if self._durable:
            sync_folder(self._folder)

    async def aclose(self) -> None:
        if self._named or not self._store.file.closed:
            await complete(self.proactor.workers.submit(self._discard))

    def _discard(self) -> None:
        with suppress(OSError):
            self._store.close()
        if self._named:
            self._named = False
            with suppress(FileNotFoundError):
                os.unlink(self._temporary)
