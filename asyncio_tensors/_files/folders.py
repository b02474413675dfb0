"""A checkpoint's folder, local or in a bucket: which file to read, and how shards are written."""

import errno
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from .._core import listing, quote_path
from .._io import (
    Access,
    Opener,
    Sink,
    Source,
    Writing,
    child_url,
    expand,
    has_name,
    in_use,
    local_path,
    lock_exclusively,
    make_folder,
    on_worker,
    open_url,
    open_without_waiting,
    path_source,
    resolve_source,
    resolve_target,
    sibling_url,
    sync_folder,
    url_file_name,
    url_label,
)
from .._runtime import Place, Proactor
from .row_folder import RowsSource, holds_rows

_INDEX_SUFFIX = ".safetensors.index.json"
_FILE_SUFFIX = re.compile(r"\.(np[yz]|safetensors|json|h5|hdf5?|bin)$", re.IGNORECASE)
_TAG = ".random-"


_SHARD = re.compile(r"-of-\d+")


_INDEX_BYTES = 100_000_000


FOLDER_ENTRIES = ("model.safetensors.index.json", "model.safetensors")
"""What a checkpoint's folder is read through, in order of preference."""


def _lists(index: str, name: str) -> bool:
    with open(index, "rb", opener=open_without_waiting) as file:
        return (
            re.search(rb'["/]%b"' % re.escape(name.encode()), file.read(_INDEX_BYTES)) is not None
        )


def _entry_of(folder: str) -> str:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    index, single = FOLDER_ENTRIES
    # Saving one file leaves an earlier checkpoint's index in place.
    if index in names and single in names and not _lists(os.path.join(folder, index), single):
        return os.path.join(folder, single)
    for usual in FOLDER_ENTRIES:
        found = [name for name in names if name.lower().endswith(usual.removeprefix("model"))]
        if usual in found or (len(found) == 1 and not _SHARD.search(found[0])):
            return os.path.join(folder, usual if usual in found else found[0])
        if found:
            break
    what = "it has no safetensors checkpoint"
    if found and all(_SHARD.search(name) for name in found):
        what = f"it has the shards {listing(found)}, but not their index"
    elif found:
        what = f"give one of {listing(found)}"
    raise IsADirectoryError(errno.EISDIR, f"Is a directory; {what}", folder)


def _open_folder(folder: str, proactor: Proactor) -> Source:
    if holds_rows(folder):
        return RowsSource(folder, proactor)
    path = _entry_of(folder)
    return path_source(path, quote_path(path), proactor)


def _open_path(path: str, proactor: Proactor) -> Source:
    try:
        return path_source(path, quote_path(path), proactor)
    except (IsADirectoryError, PermissionError):  # the second is what Windows says
        if not os.path.isdir(path := expand(path)):
            raise
    return _open_folder(path, proactor)


async def _open_inside(url: str, access: Access, proactor: Proactor) -> Source | None:
    for name in FOLDER_ENTRIES:
        with suppress(FileNotFoundError, PermissionError):
            return await open_url(child_url(url, name), access, proactor)
    return None


async def _open_url(url: str, access: Access, proactor: Proactor) -> Source:
    name = url_file_name(url)
    if name.endswith("/"):  # many servers would answer with a page that lists the folder
        return await _open_inside(url, access, proactor) or await open_url(url, access, proactor)
    try:
        return await open_url(url, access, proactor)
    except (IsADirectoryError, FileNotFoundError) as error:
        is_file = isinstance(error, FileNotFoundError) and _FILE_SUFFIX.search(name)
        if is_file or (source := await _open_inside(url, access, proactor)) is None:
            raise
        return source


def source_opener(given: object, access: Access) -> Opener[Source]:
    """How to open what the caller gave. A folder stands for the checkpoint or the rows in it."""
    if (path := local_path(given)) is not None:
        return on_worker(partial(_open_path, name := os.fsdecode(path)), name=name)
    if isinstance(given, str):
        return Opener(partial(_open_url, given, access), Place.POOL_LOOP, name=url_file_name(given))
    return resolve_source(given)


def _stem(name: str) -> str | None:
    """The start of the shards' names, if `name` is that of a checkpoint's file."""
    for suffix in (_INDEX_SUFFIX, ".safetensors"):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)] or "model"
    return None


def _lock_file(path: str) -> int:
    """Make and lock a file that its holder removes before letting go."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError as error:
        if not os.path.lexists(path):  # the fault is the folder's
            error.filename = os.path.dirname(path)
        raise
    try:
        lock_exclusively(fd, path)
        if has_name(fd, path):
            return fd
        raise in_use(path)
    except BaseException:
        os.close(fd)
        raise


class Folder:
    """In a bucket, where files can only be created. A local folder does more."""

    local = False
    proactor: Proactor

    def __init__(self, url: str, access: Access) -> None:
        stem = _stem(url_file_name(url).rpartition("/")[2])
        self.stem = stem or "model"
        self.label = url_label(url)
        self._url_of = partial(child_url if stem is None else sibling_url, url)
        self._access = access

    @property
    def index_name(self) -> str:
        return self.stem + _INDEX_SUFFIX

    def place_of(self, name: str) -> str:
        return self._url_of(name)

    def new_tag(self) -> str:
        """It must not look like the date or step in another checkpoint's name."""
        return _TAG + os.urandom(4).hex()

    async def prepare(self, proactor: Proactor, names: Sequence[str]) -> bool:
        """Make it ready, and say whether a checkpoint may be using any of `names`."""
        self.proactor = proactor
        try:
            index = await open_url(self.place_of(self.index_name), self._access, proactor)
        except FileNotFoundError:
            return False
        except PermissionError:  # it may be allowed to write only
            return True
        await index.aclose()
        return True

    def create(self, name: str) -> Opener[Sink]:
        return resolve_target(self.place_of(name), self._access)

    def keep(self, names: Iterable[str]) -> None:
        """An index may now refer to these files."""

    async def link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        """Give files second names, if that is possible here."""
        return False

    async def remove_others(self, names: Sequence[str]) -> None:
        """Remove the checkpoint's other files."""

    async def aclose(self) -> None:
        """Remove the files that were created and not kept."""


class LocalFolder(Folder):
    local = True

    def __init__(self, path: str, writing: Writing) -> None:
        stem = _stem(os.path.basename(path))
        self.stem = stem or "model"
        self.label = quote_path(path)
        self._path = path if stem is None else os.path.dirname(path) or os.curdir
        self._writing = replace(writing, family=self.stem + _INDEX_SUFFIX)
        self._created: set[str] = set()
        self._made: list[Path] = []
        self._lock_name = f".{self.stem}.lock"
        self._lock: int | None = None

    def place_of(self, name: str) -> str:
        return os.path.join(self._path, name)

    def _prepare(self, names: Sequence[str]) -> bool:
        self._path = os.path.realpath(expand(self._path))
        above = (Path(self._path), *Path(self._path).parents)
        self._made = list(takewhile(lambda folder: not folder.exists(), above))
        make_folder(self._path, durable=self._writing.durable)
        if sys.platform != "win32":  # two saves at once would remove each other's shards
            self._lock = _lock_file(self.place_of(self._lock_name))
        return any(os.path.lexists(self.place_of(name)) for name in names)

    async def prepare(self, proactor: Proactor, names: Sequence[str]) -> bool:
        self.proactor = proactor
        return await proactor.offload(self._prepare, names)

    def create(self, name: str) -> Opener[Sink]:
        if name != self.index_name:
            self._created.add(name)
        return resolve_target(Path(self.place_of(name)), writing=self._writing)

    def keep(self, names: Iterable[str]) -> None:
        self._created.difference_update(names)

    def _link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        try:
            for name, alias in zip(names, aliases, strict=True):
                self._remove([alias])
                self._created.add(alias)
                os.link(self.place_of(name), self.place_of(alias))
        except OSError:
            return False
        if self._writing.durable:
            sync_folder(self._path)
        return True

    async def link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        return await self.proactor.offload(self._link, names, aliases)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self.place_of(name))

    def _remove_others(self, names: Sequence[str]) -> None:
        # Hugging Face's loaders would prefer an unsharded file to the index.
        tag = re.escape(_TAG) + "[0-9a-f]{8}"
        ours = re.compile(re.escape(self.stem) + rf"(({tag})?-\d{{5,}}-of-\d{{5,}})?\.safetensors")
        self._remove(set(filter(ours.fullmatch, os.listdir(self._path))) - set(names))
        if self._writing.durable:
            sync_folder(self._path)

    async def remove_others(self, names: Sequence[str]) -> None:
        await self.proactor.offload(self._remove_others, names)

    def _close(self) -> None:
        self._remove(self._created)
        self._created.clear()
        if self._lock is not None:
            self._remove([self._lock_name])
            os.close(self._lock)
            self._lock = None
        while self._made:
            with suppress(OSError):  # it holds the checkpoint, as a rule
                self._made.pop(0).rmdir()

    async def aclose(self) -> None:
        if self._created or self._made or self._lock is not None:
            await self.proactor.offload_shielded(self._close)


def resolve_folder(given: object, access: Access, writing: Writing) -> Folder:
    path = local_path(given)
    if path is not None:
        return LocalFolder(os.fsdecode(path), writing)
    if isinstance(given, str):
        return Folder(given, access)
    raise io.UnsupportedOperation(f"shards need a path or a URL, not {type(given).__name__}")
