"""A lock among the threads and processes of one host, which the death of its holder releases."""

import io
import os
import sys
import threading
from weakref import WeakSet

from ..._io import has_name, lock_exclusively, unlock

_files: WeakSet[io.FileIO] = WeakSet()
_opening = threading.RLock()  # no fork comes between a file's opening and its entry there


def _close_in_child() -> None:
    """A child's copy of a descriptor would keep the lock of a parent that is killed."""
    global _files, _opening
    inherited, _files, _opening = list(_files), WeakSet(), threading.RLock()
    for file in inherited:
        file.close()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(
        before=lambda: _opening.acquire(),
        after_in_parent=lambda: _opening.release(),
        after_in_child=_close_in_child,
    )


class FileLock:
    """The lock of a path. Its calls block, and any one thread at a time may make them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: io.FileIO | None = None

    def acquire(self, *, wait: bool = True) -> None:
        """Without `wait`, raises `BlockingIOError` if another has it."""
        while True:
            if self._file is None or self._file.closed:
                with _opening:
                    self._file = io.FileIO(self._path, "a")
                    _files.add(self._file)
            if wait and sys.platform != "win32":
                fcntl.flock(self._file, fcntl.LOCK_EX)
            else:
                lock_exclusively(self._file.fileno(), self._path, required=True)
            if has_name(self._file.fileno(), self._path):
                return
            self.close()  # it was removed, and others lock the file that is there now

    def release(self) -> None:
        if sys.platform == "win32":
            self.close()
        elif self._file is not None and not self._file.closed:
            unlock(self._file.fileno())

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None and not file.closed:
            unlock(file.fileno())
            file.close()
