"""A lock among the threads and processes of one host, which the death of its holder releases."""

import errno
import fcntl
import io
import os
import threading
from _queue import SimpleQueue  # gevent replaces that of `queue`
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

from .._io import has_name, lock_exclusively, unlock
from .._native import Call, Chain

_files: WeakSet[io.FileIO] = WeakSet()
_opening = threading.RLock()  # no fork comes between a file's opening and its entry there


def _close_in_child() -> None:
    """A child's copy of a descriptor would keep the lock of a parent that is killed."""
    global _files, _opening
    inherited, _files, _opening = list(_files), WeakSet(), threading.RLock()
    for file in inherited:
        file.close()


os.register_at_fork(
    before=lambda: _opening.acquire(),
    after_in_parent=lambda: _opening.release(),
    after_in_child=_close_in_child,
)


def _open(path: str | io.FileIO) -> io.FileIO:
    """A path, or a duplicate of a file."""
    with _opening:
        _files.add(file := io.FileIO(path if isinstance(path, str) else os.dup(path.fileno()), "a"))
    return file


def _lock_and_close(duplicate: io.FileIO, outcome: SimpleQueue[OSError | None]) -> None:
    """The lock stays with the original, unless that has been closed."""
    try:
        with duplicate:
            fcntl.flock(duplicate, fcntl.LOCK_EX)
    except OSError as error:
        outcome.put(error)
    else:
        outcome.put(None)


class FileLock:
    """The lock of a path. Its calls block, and any one thread at a time may make them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self._outcome: SimpleQueue[OSError | None] = SimpleQueue()
        self._given_up = False

    def give_up(self) -> None:
        """End the wait that is under way, and all later ones. Any thread may call this."""
        self._given_up = True
        self._outcome.put(OSError(errno.ECANCELED, "Another writer has the log", self._path))

    def _wait(self, file: io.FileIO) -> None:
        """Nothing interrupts `flock`, so a thread that can be left behind calls it."""
        arguments = _open(file), self._outcome
        name = "asyncio_tensors-lock"
        threading.Thread(target=_lock_and_close, args=arguments, name=name, daemon=True).start()
        if (error := self._outcome.get()) is not None:
            self.close()
            raise error

    def acquire(self, *, wait: bool = True) -> None:
        """Without `wait`, raises `BlockingIOError` if another has it."""
        while True:
            if self._file is None or self._file.closed:
                self._file = _open(self._path)
            try:
                lock_exclusively(self._file.fileno(), self._path, required=True)
            except BlockingIOError:
                if not wait or self._given_up:
                    raise
                self._wait(self._file)
            if has_name(self._file.fileno(), self._path):
                return
            self.close()  # it was removed, and others lock the file that is there now

    def acquire_and_check(self, checks: Sequence[Call]) -> bool:
        """As `acquire`. True if it was free, and `checks` then passed: all that is one chain."""
        if checks and self._file is not None and not self._file.closed:
            fd = self._file.fileno()
            with suppress(OSError):
                Chain([Call.lock(fd), Call.check(fd, self._path), *checks]).run()
                return True
        self.acquire()
        return False

    def releasing(self) -> Call:
        """`release`, for the end of a chain."""
        assert self._file is not None
        return Call.unlock(self._file.fileno())

    def release(self) -> None:
        if self._file is not None and not self._file.closed:
            unlock(self._file.fileno())

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None and not file.closed:
            unlock(file.fileno())
            file.close()
