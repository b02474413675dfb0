"""The folder that a checkpoint's shards are written to, local or in a bucket."""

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

from .._core import quote_path
from .._io import (
    Access,
    Opener,
    Sink,
    Writing,
    child_url,
    expand,
    has_name,
    in_use,
    local_path,
    lock_exclusively,
    make_folder,
    open_url,
    remove_url,
    resolve_target,
    sibling_url,
    sync_folder,
    url_file_name,
    url_label,
)
from .._runtime import Proactor
from .entries import INDEX_NAME

_USUAL_NAMES = "model", "model.safetensors.index.json"
_TAG = ".random-"


def _names(name: str) -> tuple[str, str] | None:
    """The start of the shards' names, and the index's name, if `name` is a checkpoint's file."""
    if index := INDEX_NAME.fullmatch(name):
        stem, variant = index[1] or "model", index[2] or ""
    elif name.lower().endswith(".safetensors"):
        stem, variant = name[: -len(".safetensors")] or "model", ""
    else:
        return None
    return stem + variant, f"{stem}.safetensors.index{variant}.json"


def lock_file(path: str) -> int:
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
    """A checkpoint's folder in a bucket, where files cannot be renamed. `LocalFolder` does more."""

    local = False
    proactor: Proactor

    def __init__(self, url: str, access: Access) -> None:
        names = _names(url_file_name(url).rpartition("/")[2])
        self.stem, self.index_name = names or _USUAL_NAMES
        self.label = url_label(url)
        self._url_of = partial(child_url if names is None else sibling_url, url)
        self._access = access

    def place_of(self, name: str) -> str:
        return self._url_of(name)

    def new_tag(self) -> str:
        """A random part for new shards' names.

        It must not look like the date or step in another checkpoint's name.
        """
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
        """Remove the checkpoint's other files; in a bucket, only one that would hide the index."""
        await remove_url(self.place_of(f"{self.stem}.safetensors"), self._access, self.proactor)

    async def aclose(self) -> None:
        """Remove the files that were created and not kept."""


class LocalFolder(Folder):
    local = True

    def __init__(self, path: str, writing: Writing) -> None:
        names = _names(os.path.basename(path))
        self.stem, self.index_name = names or _USUAL_NAMES
        self.label = quote_path(path)
        self._path = path if names is None else os.path.dirname(path) or os.curdir
        self._writing = replace(writing, family=self.index_name)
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
        make_folder(self._path, durable=bool(self._writing.durable))
        if sys.platform != "win32":  # two saves at once would remove each other's shards
            self._lock = lock_file(self.place_of(self._lock_name))
        entries = (self.index_name, f"{self.stem}.safetensors")
        if self._writing.durable is None and any(map(os.path.lexists, map(self.place_of, entries))):
            self._writing = replace(self._writing, durable=True)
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
