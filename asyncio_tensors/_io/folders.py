"""A folder of files, local or in a bucket.

A bucket has no folders of its own: there, one exists while it holds a file, and is always durable.
It has no renames, links or locks either, so only a `LocalFolder` offers what needs those.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from .._core import quote_path, view_of
from .._runtime import Place, Proactor, map_bounded, wait_shielded
from .base import Opener, Sink
from .file_sinks import Writing, has_name, in_use, lock_exclusively, make_folder, sync_folder
from .files import open_without_waiting
from .remote import list_url, open_url, remove_url
from .remote.urls import Access, sibling_url, split_url, url_label
from .resolve import local_path, resolve_target
from .sources import first_bytes

_REMOVALS_AT_ONCE = 8


class Folder(ABC):
    """Making one touches nothing.

    Attributes:
        where: Its path or URL.
        place: Where work on it is best run.
    """

    local = False
    place = Place.POOL_LOOP

    def __init__(self, where: str, access: Access) -> None:
        self.where, self.access = where, access

    @property
    def label(self) -> str:
        return quote_path(self.where) if self.local else url_label(self.where)

    @abstractmethod
    def at(self, name: str) -> str:
        """The path or URL of a file in it."""

    def child(self, name: str) -> Self:
        return type(self)(self.at(name), self.access)

    @abstractmethod
    def split(self) -> tuple[Self, str]:
        """The folder above it, and its name there, which is empty if there is none."""

    @abstractmethod
    async def names(self, proactor: Proactor) -> list[str]:
        """What it holds: nothing, if it does not exist."""

    @abstractmethod
    async def children(
        self, proactor: Proactor, pattern: re.Pattern[str], file: str
    ) -> dict[str, bool]:
        """The folders in it whose names match, and whether each has this file."""

    @abstractmethod
    async def has(self, proactor: Proactor, name: str) -> bool:
        """Whether that file can be seen. This needs no permission to list."""

    @abstractmethod
    async def read(self, proactor: Proactor, name: str, most: int) -> memoryview:
        """The first bytes of a file."""

    def create(self, name: str, writing: Writing) -> Opener[Sink]:
        return resolve_target(self.at(name), self.access, writing)

    async def put(self, proactor: Proactor, name: str, data: bytes, writing: Writing) -> None:
        async with aclosing(await self.create(name, writing).open(proactor)) as sink:
            await sink.write([view_of(data)])
            await sink.commit()

    @abstractmethod
    async def remove(
        self, proactor: Proactor, names: Iterable[str], *, tidying: bool = False
    ) -> None:
        """Those that are there, even after cancellation. With `tidying`, a failure is ignored."""

    async def make(self, proactor: Proactor) -> None:  # noqa: B027
        """Durably, with any folders that are missing above it."""

    async def sync(self, proactor: Proactor) -> None:  # noqa: B027
        """Wait until the disk has its entries."""

    async def remove_if_empty(self, proactor: Proactor) -> None:  # noqa: B027
        pass


class LocalFolder(Folder):
    """Its methods that take no proactor block, but for `at`, `child` and `split`."""

    local = True
    place = Place.LANE

    def at(self, name: str) -> str:
        return os.path.join(self.where, name)

    def split(self) -> tuple[Self, str]:
        above, name = os.path.split(self.where)
        return type(self)(above or os.curdir, self.access), name

    def _names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self.where)
        return []

    async def names(self, proactor: Proactor) -> list[str]:
        return await proactor.offload(self._names)

    def _children(self, pattern: re.Pattern[str], file: str) -> dict[str, bool]:
        found = {}
        for name in filter(pattern.fullmatch, self._names()):
            with suppress(NotADirectoryError):
                try:
                    found[name] = bool(os.stat(os.path.join(self.where, name, file)))
                except FileNotFoundError:
                    found[name] = False
        return found

    async def children(
        self, proactor: Proactor, pattern: re.Pattern[str], file: str
    ) -> dict[str, bool]:
        return await proactor.offload(self._children, pattern, file)

    def existing(self, names: Iterable[str]) -> list[str]:
        """Those that are files, or links that lead nowhere."""
        found = (name for name in names if os.path.lexists(self.at(name)))
        return [name for name in found if not os.path.isdir(self.at(name))]

    async def has(self, proactor: Proactor, name: str) -> bool:
        return bool(await proactor.offload(self.existing, [name]))

    def head(self, name: str, most: int) -> memoryview:
        with open(self.at(name), "rb", opener=open_without_waiting) as file:
            return view_of(file.read(min(os.fstat(file.fileno()).st_size, most)))

    async def read(self, proactor: Proactor, name: str, most: int) -> memoryview:
        return await proactor.offload(self.head, name, most)

    def unlink(self, names: Iterable[str], tidying: bool = True) -> None:
        for name in names:
            with suppress(OSError if tidying else FileNotFoundError):
                os.unlink(self.at(name))

    async def remove(
        self, proactor: Proactor, names: Iterable[str], *, tidying: bool = False
    ) -> None:
        await proactor.offload_shielded(self.unlink, names, tidying)

    async def make(self, proactor: Proactor) -> None:
        await proactor.offload(partial(make_folder, self.where, durable=True))

    async def sync(self, proactor: Proactor) -> None:
        await proactor.offload(sync_folder, self.where)

    async def remove_if_empty(self, proactor: Proactor) -> None:
        with suppress(OSError):
            await proactor.offload_shielded(os.rmdir, self.where)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Make and lock a file, which is removed before the lock is let go."""
        try:
            fd = os.open(path := self.at(name), os.O_WRONLY | os.O_CREAT, 0o666)
        except OSError as error:
            if not os.path.lexists(path):  # the fault is the folder's
                error.filename = self.where
            raise
        try:
            lock_exclusively(fd, path)
            if not has_name(fd, path):
                raise in_use(path)
            try:
                yield
            finally:
                self.unlink([name])
        finally:
            os.close(fd)


class _BucketFolder(Folder):
    """Any other kind of URL can be read, but not listed or written."""

    @property
    def _inside(self) -> str:
        root, path, query = split_url(self.where)
        return f"{root}{path}/{query}"

    def at(self, name: str) -> str:
        return sibling_url(self._inside, name)

    def split(self) -> tuple[Self, str]:
        root, path, query = split_url(self.where)
        above, _, name = path.rpartition("/")
        return type(self)(root + above + query, self.access), name

    async def names(self, proactor: Proactor) -> list[str]:
        urls = await list_url(self._inside, self.access, proactor, deep=False)
        return [url.rpartition("/")[2] for url in urls]

    async def children(
        self, proactor: Proactor, pattern: re.Pattern[str], file: str
    ) -> dict[str, bool]:
        urls = await list_url(self._inside, self.access, proactor)
        paths = [url[len(self.where) + 1 :].partition("/") for url in urls]
        found = {name: False for name, _, rest in paths if rest and pattern.fullmatch(name)}
        return found | {name: True for name, _, rest in paths if name in found and rest == file}

    async def has(self, proactor: Proactor, name: str) -> bool:
        with suppress(FileNotFoundError, PermissionError):
            await self.read(proactor, name, 0)
            return True
        return False

    async def read(self, proactor: Proactor, name: str, most: int) -> memoryview:
        async with aclosing(await open_url(self.at(name), self.access, proactor)) as source:
            return await first_bytes(source, most)

    async def remove(
        self, proactor: Proactor, names: Iterable[str], *, tidying: bool = False
    ) -> None:
        async def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                await remove_url(self.at(name), self.access, proactor)

        if names := sorted(names):
            with suppress(OSError if tidying else FileNotFoundError):
                work = partial(map_bounded, remove_one, names, _REMOVALS_AT_ONCE)
                await wait_shielded(proactor.spawn(work))


def folder_at(given: object, access: Access) -> Folder:
    """A path is made absolute now, so that the folder stays the same whatever the process does."""
    if (path := local_path(given)) is not None:
        return LocalFolder(str(Path(os.path.expanduser(os.fsdecode(path))).absolute()), access)
    if not isinstance(given, str):
        raise TypeError(f"a folder is a path or a bucket's URL, not {type(given).__name__}")
    root, inside, query = split_url(given)
    return _BucketFolder(root + inside.rstrip("/") + query, access)
