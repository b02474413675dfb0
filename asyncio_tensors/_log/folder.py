"""A log's files for a reader or a backup, here or in a bucket. They may grow meanwhile."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, closing, nullcontext, suppress

from .._core import FormatError, Ranges, SourceChangedError, TruncatedError, view_of
from .._io import (
    Access,
    Folder,
    LocalFolder,
    RangeSource,
    Writing,
    file_allowance,
    folder_at,
    local_path,
    open_remote,
    read_at,
    sync_file,
    sync_folder,
)
from .._runtime import Proactor, scratch
from .file import File

_REOPENINGS = 3


class LogFolder(ABC):
    """Making one touches nothing.

    Attributes:
        where: Its path or URL.
    """

    def __init__(self, folder: Folder, proactor: Proactor) -> None:
        self._folder, self.proactor = folder, proactor
        self.where, self.local, self.at = folder.where, folder.local, folder.at

    def label(self, name: str = "") -> str:
        return (self._folder.child(name) if name else self._folder).label

    async def names(self) -> list[str]:
        return await self._folder.names(self.proactor)

    @abstractmethod
    async def read(self, name: str, offset: int = 0, most: int | None = None) -> tuple[bytes, int]:
        """Up to `most` bytes, or all, from `offset` on; and the file's size after that."""

    @abstractmethod
    async def fill(self, name: str, ranges: Ranges) -> None:
        """Fill each buffer. Offsets ascend."""

    async def pin(self, name: str) -> None:  # noqa: B027
        """Keep a file readable until `aclose`, even if it is removed, where that is possible."""

    async def make_durable(self, *names: str, named: bool = False) -> None:  # noqa: B027
        """Put what has been read of these files on the disk, as their writer may not have yet.

        With `named`, their names are known to be there.
        """

    async def aclose(self) -> None:  # noqa: B027
        """Release the files that are pinned."""

    async def put(self, name: str, pieces: AsyncIterable[bytes | memoryview]) -> None:
        """Replace a file, whole and durably."""
        await self._folder.child(name).split()[0].make(self.proactor)
        opener = self._folder.create(name, Writing(durable=True))
        async with aclosing(await opener.open(self.proactor)) as sink:
            async for piece in pieces:
                await sink.write([view_of(piece)])
            await sink.prepare()
            await sink.commit()

    def _cut_short(self, name: str, end: int) -> TruncatedError:
        return TruncatedError(f"{self.label(name)} is cut short: expected {end:,} bytes")


class _LocalFolder(LogFolder):
    def __init__(self, folder: Folder, proactor: Proactor) -> None:
        super().__init__(folder, proactor)
        self._pinned: dict[str, File] = {}
        self._most_pinned = 2 * file_allowance()

    async def names(self) -> list[str]:
        """A folder that is missing is an error, and not an empty log."""
        return await self.proactor.offload(os.listdir, self.where)

    def _opened(self, name: str) -> AbstractContextManager[File]:
        pinned = self._pinned.get(name)
        return closing(File(self.at(name))) if pinned is None else nullcontext(pinned)

    def _read(self, name: str, offset: int, most: int | None) -> tuple[bytes, int]:
        with self._opened(name) as file:
            return file.read(offset, most), file.size()

    async def read(self, name: str, offset: int = 0, most: int | None = None) -> tuple[bytes, int]:
        return await self.proactor.offload(self._read, name, offset, most)

    def _fill(self, name: str, ranges: Ranges) -> None:
        with self._opened(name) as file:
            for offset, view in ranges:
                if read_at(file.fd, [view], offset) < len(view):
                    raise self._cut_short(name, offset + len(view))

    async def fill(self, name: str, ranges: Ranges) -> None:
        await self.proactor.offload(self._fill, name, ranges)

    def _pin(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._pinned[name] = File(self.at(name))

    async def pin(self, name: str) -> None:
        if len(self._pinned) < self._most_pinned and name not in self._pinned:
            await self.proactor.offload(self._pin, name)

    def _sync(self, names: Sequence[str], named: bool) -> None:
        try:
            for name in names:
                with suppress(FileNotFoundError), self._opened(name) as file:
                    sync_file(file.fd, times=False)
            if not named:
                sync_folder(self.where)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EROFS, errno.EBADF):  # it is read-only
                raise

    async def make_durable(self, *names: str, named: bool = False) -> None:
        await self.proactor.offload(self._sync, names, named)

    def _close(self) -> None:
        while self._pinned:
            self._pinned.popitem()[1].close()

    async def aclose(self) -> None:
        if self._pinned:
            await self.proactor.offload_shielded(self._close)


class _BucketFolder(LogFolder):
    async def _with_file(self, name: str, ranges_of: Callable[[int], Ranges]) -> int:
        """Fill the ranges for its size. A later backup may replace it by a longer one meanwhile."""
        for left in reversed(range(_REOPENINGS)):
            source = await open_remote(self.at(name), self._folder.access, self.proactor)
            try:
                if not isinstance(source, RangeSource):
                    raise FormatError(f"{source.label}: a log's file must be of known size")
                if ranges := [each for each in ranges_of(source.size) if len(each[1])]:
                    if (end := ranges[-1][0] + len(ranges[-1][1])) > source.size:
                        raise self._cut_short(name, end)
                    await source.read_ranges(ranges, 0)
                break
            except SourceChangedError:
                if not left:
                    raise
            finally:
                await source.aclose()
        assert source.size is not None
        return source.size

    async def read(self, name: str, offset: int = 0, most: int | None = None) -> tuple[bytes, int]:
        data = view_of(b"")

        def ranges_of(size: int) -> Ranges:
            nonlocal data
            data = scratch(max(0, size - offset if most is None else min(most, size - offset)))
            return [(offset, data)]

        size = await self._with_file(name, ranges_of)
        return await self.proactor.offload(bytes, data), size

    async def fill(self, name: str, ranges: Ranges) -> None:
        await self._with_file(name, lambda _: ranges)


def log_folder(given: object, access: Access, proactor: Proactor) -> LogFolder:
    if (path := local_path(given)) is not None:
        where = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
        return _LocalFolder(LocalFolder(where, access), proactor)
    if not isinstance(given, str):
        raise TypeError(f"a log is a folder or a bucket's URL, not {type(given).__name__}")
    return _BucketFolder(folder_at(given, access), proactor)
