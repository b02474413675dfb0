"""An open local file of a log, for its writers and its readers. Everything here blocks."""

import io
import os
from contextlib import suppress
from functools import cached_property

from .._core import view_of
from .._formats import COUNT_AT, count_field
from .._io import read_at
from .._native import Call, Chain
from .names import NEW


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


class File:
    """An open file of a log. For rows and values, `count` items follow `start` bytes of header."""

    def __init__(self, path: str, mode: str = "r", start: int = 0, itemsize: int = 1) -> None:
        self.path, self._file = path, io.FileIO(path, mode)
        self.fd, self.close = self._file.fileno(), self._file.close
        self.start, self.itemsize, self.count = start, itemsize, 0

    @staticmethod
    def whole(path: str, data: bytes) -> "File":
        """Make one that has all of `data` as soon as it has its name. That is not yet durable."""
        file = File(os.path.join(os.path.dirname(path), NEW), "w+")
        try:
            file.write(0, data)
            file.sync()
            os.replace(file.path, path)
        except BaseException:
            file.close()
            remove(file.path)
            raise
        file.path = path
        return file

    @property
    def end(self) -> int:
        return self.start + self.count * self.itemsize

    @cached_property
    def _identity(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def size_by_name(self) -> int | None:
        """None if its path no longer leads to it."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size if os.path.samestat(status, self._identity) else None

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int = 0, most: int | None = None) -> bytes:
        data = bytearray(max(0, self.size() - offset) if most is None else most)
        return bytes(view_of(data)[: read_at(self.fd, [view_of(data)], offset)])

    def write(self, offset: int, data: bytes | memoryview) -> None:
        Chain([Call.write(self.fd, offset, data)]).run()

    def counting(self, count: int) -> Call:
        """The write of the count in its header."""
        return Call.write(self.fd, COUNT_AT, count_field(count))

    def cut(self, size: int) -> None:
        os.ftruncate(self.fd, size)

    def sync(self) -> None:
        Chain([Call.sync(self.fd)]).run()
