"""Replacing a safetensors checkpoint in its folder, local or in a bucket.

A checkpoint is read through an *entry*: its index, or its single file. A save publishes its own
entry, then removes the others, and only then the old shards, so that each entry is always whole.
It spares the files that any other index in the folder lists.

Links among the old files, as in the Hub's cache, are replaced, and not what they lead to. The new
files are as private as the most private old one. A folder of a checkpoint's step, or for shards
that of a log, is refused, since it would still load as that.

Locally, a second save at once is refused, and the next save of shards removes those of a killed
one. In a bucket, the last save to finish wins, one that is overtaken twice fails, and the shards of
a killed save stay for one more save.
"""

import errno
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from .._core import FormatError, LimitError, Limits, quote, quote_path
from .._formats import INDEX_LIMIT, MANIFEST, parse_index, shard_names
from .._io import (
    Access,
    Folder,
    LocalFolder,
    Opener,
    Permissions,
    Sink,
    Writing,
    expand,
    folder_at,
    local_path,
    make_folder,
    resolve_target,
    sync_folder,
    sync_if_possible,
    url_file_name,
    url_label,
)
from .._log import holds_rows
from .._reading import INDEX_NAME, shard_pattern
from .._runtime import Proactor, map_bounded

_USUAL_NAMES = "model", "model.safetensors.index.json"
_A_STEP = f"is a checkpoint's step, with the manifest {quote(MANIFEST)}"
_SINGLE = re.compile(r"(?!.*-of-\d)(.+)\.safetensors", re.DOTALL)
_ANY_INDEX = re.compile(r"index.*\.json", re.IGNORECASE | re.DOTALL)
_AT_ONCE = 8


def _names(name: str) -> tuple[str, str] | None:
    """The start of the shards' names, and the index's name, if `name` is a checkpoint's file."""
    if index := INDEX_NAME.fullmatch(name):
        stem, variant = index[1] or "model", index[2] or ""
    elif name.lower().endswith(".safetensors"):
        stem, variant = name[: -len(".safetensors")] or "model", ""
    else:
        return None
    return stem + variant, f"{stem}.safetensors.index{variant}.json"


def may_have_shards(path: str) -> bool:
    """Whether this is the name of a checkpoint's single file, and not that of a shard."""
    return _SINGLE.fullmatch(os.path.basename(path)) is not None


def _files_in(index: memoryview) -> set[str]:
    with suppress(FormatError, LimitError):  # a damaged index is replaced like any other
        return set(parse_index(index, Limits()).values())
    return set()


def _tag(generation: str = "") -> str:
    """It must not look like the date or step in another checkpoint's name."""
    return f".random-{generation}{os.urandom(4).hex()}"


class Replacement(ABC):
    """One save to `target`, which is `folder` or a file in it.

    Making one touches nothing. A save starts with `begin_shards` or `open_single`.
    """

    proactor: Proactor
    _unlistable: tuple[type[OSError], ...]

    def __init__(self, folder: Folder, target: str, name: str, writing: Writing) -> None:
        self.folder, self._target, self._writing = folder, target, writing
        self.label = quote_path(target) if folder.local else url_label(target)
        self.stem, self.index_name = _names(name) or _USUAL_NAMES
        self.single_name = f"{self.stem}.safetensors"
        base, _, variant = self.stem.rpartition(".")
        self.index_names = [f"{self.single_name}.index.json"]
        self.index_names += [f"{base}.safetensors.index.{variant}.json"] if base and variant else []
        self._listed: dict[str, set[str]] = {}  # the old indexes, and the files of each
        self._spared: dict[str, str] = {}  # the files that other indexes list, and one of those
        self._own: set[str] = set()  # the names that no other save may be using
        self._created: set[str] = set()

    @cached_property
    def _shard(self) -> re.Pattern[str]:
        return shard_pattern(self.stem)

    async def _names(self) -> set[str] | None:
        """None if it cannot be listed, as when it may only be written."""
        with suppress(*self._unlistable):
            return set(await self.folder.names(self.proactor))
        return None

    async def _files_of(self, index: str) -> set[str]:
        """The files that an index lists."""
        data = await self.folder.read(self.proactor, index, INDEX_LIMIT)
        return await self.proactor.offload(_files_in, data)

    async def _readable(self, indexes: Sequence[str]) -> dict[str, set[str]]:
        """The files of each of these indexes that can be read."""

        async def files_of(index: str) -> set[str] | None:
            with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
                return await self._files_of(index)
            return None

        found = zip(indexes, await map_bounded(files_of, indexes, _AT_ONCE), strict=True)
        return {index: files for index, files in found if files is not None}

    async def _find_spared(self) -> set[str] | None:
        """Gives the folder's names."""
        present, self._spared = await self._names(), {}
        if present and (self.single_name in present or any(map(self._shard.fullmatch, present))):
            others = sorted(filter(_ANY_INDEX.search, present.difference(self.index_names)))
            for index, files in (await self._readable(others)).items():
                self._spared |= dict.fromkeys(files, index)
        return present

    def _refuse_hidden(self, kind: str) -> None:
        """A load of such a folder would not give the checkpoint that goes by the folder's name."""
        if self.stem == _USUAL_NAMES[0]:
            raise ValueError(
                f"{self.label} is not saved: the folder {kind}, which loading it would still "
                "give; save to another folder, or under another name"
            )

    async def _survey(self) -> set[str] | None:
        """For a save of shards, allow for what else the folder holds. Gives its names."""
        if (present := await self._find_spared()) and MANIFEST in present:
            self._refuse_hidden(_A_STEP)
        if (index := self._spared.get(self.single_name)) and self.single_name in (present or ()):
            raise ValueError(
                f"{self.label} is not saved: its shards would replace {quote(self.single_name)}, "
                f"which {quote(index)} lists; save under another name, or to another folder"
            )
        return present

    async def _begin(self, proactor: Proactor) -> None:
        self.proactor = proactor

    async def replaced_shards(self, proactor: Proactor, *, sharded: bool) -> set[str]:
        """The shards that a save would take the place of, as the folder is now."""
        await self._begin(proactor)
        listed = await self._readable(self.index_names)
        files = set[str]().union(*listed.values())
        if not sharded and (not listed or self.single_name in files):
            return set()
        present = await self._find_spared()
        return files.union(filter(self._shard.fullmatch, present or ())).difference(self._spared)

    @abstractmethod
    async def begin_shards(self, proactor: Proactor, count: int) -> list[str]:
        """Make it ready, and give names for the shards that no checkpoint may be using."""

    async def open_single(self, proactor: Proactor) -> Sink:
        self.proactor = proactor
        if self.stem == _USUAL_NAMES[0] and await self.folder.has(proactor, MANIFEST):
            self._refuse_hidden(_A_STEP)
        return await resolve_target(self._target, self.folder.access, self._writing).open(proactor)

    def create(self, name: str) -> Opener[Sink]:
        """How to open a shard or the index."""
        self._created |= self._own & {name}
        return self.folder.create(name, self._writing)

    @abstractmethod
    async def confirm(self, names: Sequence[str]) -> None:
        """Before an index lists these shards, allow for what other saves have done meanwhile."""

    def keep(self, names: Iterable[str]) -> None:
        """An index may now refer to these files."""
        self._created.difference_update(names)

    async def link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        """Give files second names, if that is possible here."""
        return False

    async def superseded_indexes(self) -> list[str]:
        """Those that the single file replaces: none, if it is one of the files that they list."""
        await self._claim_indexes()
        if self._listed:
            await self._find_spared()
        is_a_shard = any(self.single_name in files for files in self._listed.values())
        return [] if is_a_shard else list(self._listed)

    @abstractmethod
    async def _claim_indexes(self) -> None:
        """Fill in `_listed`."""

    def other_entries(self) -> list[str]:
        """Those that a loader might prefer to the new index."""
        return [self.single_name, *(name for name in self._listed if name != self.index_name)]

    @abstractmethod
    async def remove_entries(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    async def remove_shards(self, kept: Collection[str]) -> None:
        """Remove the checkpoint's shards, but for those of the new index."""

    async def aclose(self) -> None:
        """Remove the files that were created and not kept."""
        created, self._created = self._created, set()
        if created:
            await self.folder.remove(self.proactor, created, tidying=True)


class _ByGeneration(Replacement):
    """In a bucket, which has no renames and no locks.

    So that a save does not remove the shards that another is uploading, their names have a
    generation: one more than that of the index which it found. It removes only earlier ones.
    """

    _unlistable = (OSError,)
    _hidden = False

    async def _claim_indexes(self) -> None:
        for name in self.index_names:
            try:
                self._listed[name] = await self._files_of(name)
            except FileNotFoundError:
                continue
            except PermissionError:  # it may be allowed to write only
                self._hidden = True

    def _generations(self, names: Iterable[str]) -> dict[str, int]:
        return {m[0]: int(m["generation"] or 0) for m in map(self._shard.fullmatch, names) if m}

    @property
    def _old(self) -> dict[str, int]:
        return self._generations(name for files in self._listed.values() for name in files)

    async def begin_shards(self, proactor: Proactor, count: int) -> list[str]:
        await self._begin(proactor)
        await self._claim_indexes()
        await self._survey()
        if not (self._hidden or self._listed or any(map(self._shard.fullmatch, self._spared))):
            return shard_names(self.stem, count)  # which may be another save's too
        names = shard_names(self.stem, count, _tag(f"{max(self._old.values(), default=0) + 1}-"))
        self._own = set(names)
        return names

    async def confirm(self, names: Sequence[str]) -> None:
        if (present := await self._survey()) is not None:
            for name in sorted(set(names) - present):
                message = f"{self.label} is not saved: a later save has removed {quote(name)}"
                raise FileNotFoundError(errno.ENOENT, message)

    async def remove_entries(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                await self.folder.remove(self.proactor, [name])
            except PermissionError:  # which is the answer whether or not it is there
                if name in self._listed or name in (await self._names() or ()):
                    raise

    async def remove_shards(self, kept: Collection[str]) -> None:
        if not self._listed:
            return
        stale = set(old := self._old)
        if (present := await self._names()) is not None:
            last = max(old.values(), default=0)
            stale = {name for name, own in self._generations(present).items() if own <= last}
            # Beside a new index, the last copy stays for those who are reading it.
            stale.difference_update(old if kept else ())
        await self.folder.remove(self.proactor, stale.difference(self._spared), tidying=True)


class _UnderLock(Replacement):
    """In a local folder. Two saves at once would remove each other's shards."""

    folder: LocalFolder
    _unlistable = PermissionError, NotADirectoryError
    _held: ExitStack | None = None

    def _locate(self) -> None:
        self.folder.where = os.fspath(Path(expand(self.folder.where)).absolute())

    async def _begin(self, proactor: Proactor) -> None:
        await super()._begin(proactor)
        await proactor.offload(self._locate)

    def _take_lock(self) -> None:
        self._held = self._held or ExitStack()
        self._held.enter_context(self.folder.locked(f".{self.stem}.lock"))

    def _shards(self) -> list[str]:
        with suppress(FileNotFoundError, *self._unlistable):
            return list(filter(self._shard.fullmatch, os.listdir(self.folder.where)))
        return []

    def _read_index(self, name: str) -> set[str]:
        if name not in self.index_names:  # a link to this checkpoint's index is to follow it
            own = map(Path(os.path.realpath(self.folder.where)).joinpath, self.index_names)
            if Path(os.path.realpath(self.folder.at(name))) in own:
                return set()
        return _files_in(self.folder.head(name, INDEX_LIMIT))

    async def _files_of(self, index: str) -> set[str]:
        return await self.proactor.offload(self._read_index, index)

    def _read_indexes(self) -> None:
        self._listed = {name: set() for name in self.folder.existing(self.index_names)}
        for name in self._listed:
            with suppress(FileNotFoundError):  # a link that leads nowhere
                self._listed[name] = self._read_index(name)

    def _succeed(self, own: Collection[str] = ()) -> bool:
        """If a checkpoint's files are there, new ones are synced, and as private as any of them."""
        self._read_indexes()
        files = {self.single_name, *self._shards()}.union(*self._listed.values()).difference(own)
        for names in (files, self._listed):
            paths = map(self.folder.at, sorted(names))
            modes = {path: old.mode for path in paths if (old := Permissions.of(path))}
            if modes:
                like = min(modes, key=lambda path: (modes[path] & 0o077).bit_count())
                self._writing = replace(self._writing, like=like)
                return True
        return False

    @property
    def _durable(self) -> bool:
        durable = self._writing.durable
        return self._writing.like is not None if durable is None else durable

    def _sync(self) -> None:
        if self._durable:
            sync_folder(self.folder.where)

    def _begin_shards(self, count: int) -> list[str]:
        path = self.folder.where = os.path.realpath(expand(self.folder.where))
        if holds_rows(path):
            self._refuse_hidden("holds a log")
        self._held = ExitStack()
        missing = takewhile(lambda folder: not folder.exists(), (Path(path), *Path(path).parents))
        for folder in reversed(list(missing)):
            self._held.callback(_remove_if_empty, folder)
        make_folder(path, durable=self._durable)
        self._take_lock()
        self._writing = replace(self._writing, family=self.index_name, through_links=False)
        self._succeed()
        usual = shard_names(self.stem, count)
        return shard_names(self.stem, count, _tag()) if self.folder.existing(usual) else usual

    async def begin_shards(self, proactor: Proactor, count: int) -> list[str]:
        self.proactor = proactor
        self._own = set(names := await proactor.offload(self._begin_shards, count))
        await self._survey()
        return names

    def _begin_single(self) -> None:
        self._locate()
        if not (self.folder.existing(self.index_names) and self._succeed()):
            self._writing = replace(self._writing, like=self.folder.at(self.index_name))

    async def open_single(self, proactor: Proactor) -> Sink:
        await proactor.offload(self._begin_single)
        return await super().open_single(proactor)

    def _claim(self) -> None:
        self._listed = {}
        if self.folder.existing(self.index_names):
            self._take_lock()
            self._read_indexes()

    async def _claim_indexes(self) -> None:
        await self.proactor.offload(self._claim)

    def _confirm(self, names: Sequence[str]) -> None:
        """A single file takes no lock, so one may have appeared. Permissions may have changed."""
        synced = self._durable
        if not self._succeed(names) or (old := Permissions.of(self._writing.like)) is None:
            return
        for path in map(self.folder.at, names):
            if synced != self._durable or Permissions.of(path) != old:
                with io.FileIO(path) as file:
                    old.give_to(file.fileno())
                    if self._durable:
                        sync_if_possible(file.fileno())
        if not synced:
            self._sync()

    async def confirm(self, names: Sequence[str]) -> None:
        await self._survey()
        await self.proactor.offload(self._confirm, names)

    def _link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        try:
            for name, alias in zip(names, aliases, strict=True):
                self.folder.unlink([alias])
                self._created.add(alias)
                os.link(self.folder.at(name), self.folder.at(alias))
        except OSError:
            return False
        self._sync()
        return True

    async def link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        free = self._spared.keys().isdisjoint(aliases)
        return free and await self.proactor.offload(self._link, names, aliases)

    def _remove(self, names: Iterable[str], tidying: bool) -> None:
        if found := self.folder.existing(names):
            self.folder.unlink(found, tidying)
            self._sync()

    async def remove_entries(self, names: Sequence[str]) -> None:
        await self.proactor.offload(self._remove, names, False)

    async def remove_shards(self, kept: Collection[str]) -> None:
        stale = set(await self.proactor.offload(self._shards)).difference(kept, self._spared)
        await self.proactor.offload(self._remove, stale, True)

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            if self._held is not None:
                await self.proactor.offload_shielded(self._held.close)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):  # it holds the checkpoint, as a rule
        folder.rmdir()


def resolve_folder(given: object, access: Access, writing: Writing) -> Replacement:
    folder: Folder
    if (path := local_path(given)) is not None:
        name = os.path.basename(target := os.fsdecode(path))
        folder = LocalFolder(target, access)
    elif isinstance(given, str):
        name = url_file_name(target := given).rpartition("/")[2]
        folder = folder_at(target, access)
    else:
        raise io.UnsupportedOperation(f"shards need a path or a URL, not {type(given).__name__}")
    kind = _UnderLock if folder.local else _ByGeneration
    return kind(folder.split()[0] if _names(name) else folder, target, name, writing)
