"""The folder of a safetensors checkpoint that is being saved, local or in a bucket.

A checkpoint is read through an *entry*: its index, or its single file. A save publishes its own
entry, then removes the others, and only then the old shards, so that each entry is always whole.
It spares the files that any other index in the folder lists.
"""

import errno
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path

from .._core import FormatError, LimitError, Limits, quote, quote_path, view_of
from .._formats import INDEX_LIMIT, MANIFEST, parse_index, shard_names
from .._io import (
    Access,
    Opener,
    Permissions,
    Sink,
    Writing,
    child_url,
    expand,
    has_name,
    in_use,
    list_url,
    local_path,
    lock_exclusively,
    make_folder,
    open_url,
    open_without_waiting,
    remove_url,
    resolve_target,
    sibling_url,
    sync_folder,
    sync_if_possible,
    url_file_name,
    url_label,
)
from .._runtime import Proactor, map_bounded, wait_shielded
from .entries import INDEX_NAME, index_bytes, shard_pattern
from .log import holds_rows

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


class Folder(ABC):
    """Making one touches nothing. A save starts with `begin_shards` or `open_single`."""

    local = False
    proactor: Proactor

    def __init__(self, name: str, label: str) -> None:
        self.label = label
        self.stem, self.index_name = _names(name) or _USUAL_NAMES
        self.single_name = f"{self.stem}.safetensors"
        base, _, variant = self.stem.rpartition(".")
        self.index_names = [f"{self.single_name}.index.json"]
        self.index_names += [f"{base}.safetensors.index.{variant}.json"] if base and variant else []
        self._listed: dict[str, set[str]] = {}  # the old indexes, and the files of each
        self._spared: dict[str, str] = {}  # the files that other indexes list, and one of those
        self._created: set[str] = set()

    @cached_property
    def _shard(self) -> re.Pattern[str]:
        return shard_pattern(self.stem)

    @abstractmethod
    def place_of(self, name: str) -> str: ...

    @abstractmethod
    async def _names(self) -> set[str] | None:
        """None if it cannot be listed."""

    @abstractmethod
    async def _files_of(self, index: str) -> set[str]:
        """The files that an index lists."""

    async def _find_spared(self, present: set[str] | None) -> None:
        async def files_of(index: str) -> dict[str, str]:
            with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
                return dict.fromkeys(await self._files_of(index), index)
            return {}

        self._spared = {}
        if present and (self.single_name in present or any(map(self._shard.fullmatch, present))):
            others = sorted(filter(_ANY_INDEX.search, present.difference(self.index_names)))
            for files in await map_bounded(files_of, others, _AT_ONCE):
                self._spared |= files

    def _refuse_hidden(self, kind: str) -> None:
        """A load of such a folder would not give the checkpoint that goes by the folder's name."""
        if self.stem == _USUAL_NAMES[0]:
            raise ValueError(
                f"{self.label} is not saved: the folder {kind}, which loading it would still "
                "give; save to another folder, or under another name"
            )

    async def _survey(self) -> set[str] | None:
        """For a save of shards, allow for what else the folder holds. Gives its names."""
        await self._find_spared(present := await self._names())
        if present and MANIFEST in present:
            self._refuse_hidden(_A_STEP)
        if (index := self._spared.get(self.single_name)) and self.single_name in (present or ()):
            raise ValueError(
                f"{self.label} is not saved: its shards would replace {quote(self.single_name)}, "
                f"which {quote(index)} lists; save under another name, or to another folder"
            )
        return present

    async def replaced_shards(self, proactor: Proactor, *, sharded: bool) -> set[str]:
        """The shards that a save would take the place of, as the folder is now."""
        self.proactor, listed = proactor, []
        for name in self.index_names:
            with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
                listed.append(await self._files_of(name))
        files = set[str]().union(*listed)
        if not sharded and (not listed or self.single_name in files):
            return set()
        await self._find_spared(present := await self._names())
        return files.union(filter(self._shard.fullmatch, present or ())).difference(self._spared)

    @abstractmethod
    async def begin_shards(self, proactor: Proactor, count: int) -> list[str]:
        """Make it ready, and give names for the shards that no checkpoint may be using."""

    @abstractmethod
    async def open_single(self, proactor: Proactor) -> Sink: ...

    @abstractmethod
    def create(self, name: str) -> Opener[Sink]:
        """How to open a shard or the index."""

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
            await self._find_spared(await self._names())
        is_a_shard = any(self.single_name in files for files in self._listed.values())
        return [] if is_a_shard else list(self._listed)

    @abstractmethod
    async def _claim_indexes(self) -> None:
        """Fill in `_listed`."""

    def other_entries(self) -> list[str]:
        """Those that a loader might prefer to the new index."""
        return [self.single_name, *(name for name in self._listed if name != self.index_name)]

    async def remove_entries(self, names: Sequence[str]) -> None:
        try:
            await self._remove_entries(names)
        except OSError as error:
            error.add_note(f"{self.label} is saved, but its folder may still give the old weights")
            raise

    @abstractmethod
    async def _remove_entries(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    async def remove_shards(self, kept: Collection[str]) -> None:
        """Remove the checkpoint's shards, but for those of the new index."""

    @abstractmethod
    async def aclose(self) -> None:
        """Remove the files that were created and not kept."""


class BucketFolder(Folder):
    """A folder with no renames and no locks.

    So that a save does not remove the shards that another is uploading, their names have a
    generation: one more than that of the index which it found. It removes only earlier ones.
    """

    def __init__(self, url: str, access: Access) -> None:
        name = url_file_name(url).rpartition("/")[2]
        super().__init__(name, url_label(url))
        self._url = url
        self._url_of = partial(child_url if _names(name) is None else sibling_url, url)
        self._access = access
        self._hidden = self._tagged = False

    def place_of(self, name: str) -> str:
        return self._url_of(name)

    async def _files_of(self, index: str) -> set[str]:
        source = await open_url(self.place_of(index), self._access, self.proactor)
        async with aclosing(source):
            data = await index_bytes(source)
        return await self.proactor.offload(_files_in, data)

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
        self.proactor = proactor
        await self._claim_indexes()
        await self._survey()
        taken = any(map(self._shard.fullmatch, self._spared))
        self._tagged = self._hidden or bool(self._listed) or taken
        tag = _tag(f"{max(self._old.values(), default=0) + 1}-") if self._tagged else ""
        return shard_names(self.stem, count, tag)

    async def open_single(self, proactor: Proactor) -> Sink:
        self.proactor = proactor
        if self.stem == _USUAL_NAMES[0]:
            with suppress(FileNotFoundError, PermissionError):
                await (await open_url(self.place_of(MANIFEST), self._access, proactor)).aclose()
                self._refuse_hidden(_A_STEP)
        return await resolve_target(self._url, self._access).open(proactor)

    def create(self, name: str) -> Opener[Sink]:
        if self._tagged and name != self.index_name:  # a usual name may be another save's too
            self._created.add(name)
        return resolve_target(self.place_of(name), self._access)

    async def _names(self) -> set[str] | None:
        folder = self.place_of(self.single_name).removesuffix(self.single_name)
        with suppress(OSError):
            urls = await list_url(folder, self._access, self.proactor, deep=False)
            return {url.rpartition("/")[2] for url in urls}
        return None

    async def confirm(self, names: Sequence[str]) -> None:
        if (present := await self._survey()) is not None:
            for name in sorted(set(names) - present):
                message = f"{self.label} is not saved: a later save has removed {quote(name)}"
                raise FileNotFoundError(errno.ENOENT, message)

    async def _remove_one(self, name: str) -> None:
        with suppress(FileNotFoundError):
            await remove_url(self.place_of(name), self._access, self.proactor)

    async def _remove(self, names: Iterable[str]) -> None:
        with suppress(OSError):
            await map_bounded(self._remove_one, sorted(names), _AT_ONCE)

    async def _remove_entries(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                await self._remove_one(name)
            except PermissionError:  # which is the answer whether or not it is there
                if name in self._listed or name in (await self._names() or ()):
                    raise

    async def remove_shards(self, kept: Collection[str]) -> None:
        if not self._listed:
            return
        old, present = self._old, await self._names()
        if present is None:
            await self._remove(old.keys() - self._spared)
            return
        last = max(old.values(), default=0)
        stale = {name for name, own in self._generations(present).items() if own <= last}
        stale.difference_update(self._spared)
        # Beside a new index, the last copy stays for those who are reading it.
        await self._remove(stale.difference(old) if kept else stale)

    async def aclose(self) -> None:
        created, self._created = self._created, set()
        if created:
            await wait_shielded(self.proactor.start_lane(partial(self._remove, created)))


class LocalFolder(Folder):
    local = True

    def __init__(self, path: str, writing: Writing) -> None:
        name = os.path.basename(path)
        super().__init__(name, quote_path(path))
        self._given = path
        self._path = path if _names(name) is None else os.path.dirname(path) or os.curdir
        self._writing = writing
        self._made: list[Path] = []
        self._lock_name = f".{self.stem}.lock"
        self._lock: int | None = None

    def place_of(self, name: str) -> str:
        return os.path.join(self._path, name)

    def _existing(self, names: Iterable[str]) -> list[str]:
        found = (name for name in names if os.path.lexists(self.place_of(name)))
        return [name for name in found if not os.path.isdir(self.place_of(name))]

    def _list(self) -> set[str] | None:
        # It may be allowed to write only.
        with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            return set(os.listdir(expand(self._path)))
        return None

    async def _names(self) -> set[str] | None:
        return await self.proactor.offload(self._list)

    def _shards(self) -> list[str]:
        return list(filter(self._shard.fullmatch, self._list() or ()))

    def _take_lock(self) -> None:
        """Two saves at once would remove each other's shards."""
        self._lock = lock_file(self.place_of(self._lock_name))

    def _read_index(self, name: str) -> set[str]:
        path = expand(self.place_of(name))
        if name not in self.index_names:  # a link to this checkpoint's index is to follow it
            own = map(Path(os.path.realpath(expand(self._path))).joinpath, self.index_names)
            if Path(os.path.realpath(path)) in own:
                return set()
        with open(path, "rb", opener=open_without_waiting) as file:
            return _files_in(view_of(file.read(min(os.fstat(file.fileno()).st_size, INDEX_LIMIT))))

    async def _files_of(self, index: str) -> set[str]:
        return await self.proactor.offload(self._read_index, index)

    def _read_indexes(self) -> None:
        self._listed = {name: set() for name in self._existing(self.index_names)}
        for name in self._listed:
            with suppress(FileNotFoundError):  # a link that leads nowhere
                self._listed[name] = self._read_index(name)

    def _succeed(self, own: Collection[str] = ()) -> bool:
        """If a checkpoint's files are there, new ones are synced, and as private as any of them."""
        self._read_indexes()
        files = {self.single_name, *self._shards()}.union(*self._listed.values()).difference(own)
        for names in (files, self._listed):
            paths = map(self.place_of, sorted(names))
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
            sync_folder(self._path)

    def _begin_shards(self, count: int) -> list[str]:
        self._path = os.path.realpath(expand(self._path))
        if holds_rows(self._path):
            self._refuse_hidden("holds a log")
        above = (Path(self._path), *Path(self._path).parents)
        self._made = list(takewhile(lambda folder: not folder.exists(), above))
        make_folder(self._path, durable=self._durable)
        self._take_lock()
        self._writing = replace(self._writing, family=self.index_name, through_links=False)
        self._succeed()
        usual = shard_names(self.stem, count)
        return shard_names(self.stem, count, _tag()) if self._existing(usual) else usual

    async def begin_shards(self, proactor: Proactor, count: int) -> list[str]:
        self.proactor = proactor
        names = await proactor.offload(self._begin_shards, count)
        await self._survey()
        return names

    def _begin_single(self) -> None:
        self._path = os.fspath(Path(expand(self._path)).absolute())
        if self._existing([MANIFEST]):
            self._refuse_hidden(_A_STEP)
        if not (self._existing(self.index_names) and self._succeed()):
            self._writing = replace(self._writing, like=self.place_of(self.index_name))

    async def open_single(self, proactor: Proactor) -> Sink:
        self.proactor = proactor
        await proactor.offload(self._begin_single)
        return await resolve_target(self._given, writing=self._writing).open(proactor)

    def _claim(self) -> None:
        self._listed = {}
        if self._existing(self.index_names):
            self._take_lock()
            self._read_indexes()

    async def _claim_indexes(self) -> None:
        await self.proactor.offload(self._claim)

    def create(self, name: str) -> Opener[Sink]:
        if name != self.index_name:
            self._created.add(name)
        return resolve_target(self.place_of(name), writing=self._writing)

    def _confirm(self, names: Sequence[str]) -> None:
        """A single file takes no lock, so one may have appeared. Permissions may have changed."""
        synced = self._durable
        if not self._succeed(names) or (old := Permissions.of(self._writing.like)) is None:
            return
        for path in map(self.place_of, names):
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
                self._remove([alias])
                self._created.add(alias)
                os.link(self.place_of(name), self.place_of(alias))
        except OSError:
            return False
        self._sync()
        return True

    async def link(self, names: Sequence[str], aliases: Sequence[str]) -> bool:
        free = self._spared.keys().isdisjoint(aliases)
        return free and await self.proactor.offload(self._link, names, aliases)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self.place_of(name))

    def _unlink_entries(self, names: Sequence[str]) -> None:
        if found := self._existing(names):
            for name in found:
                Path(self.place_of(name)).unlink(missing_ok=True)
            self._sync()

    async def _remove_entries(self, names: Sequence[str]) -> None:
        await self.proactor.offload(self._unlink_entries, names)

    def _remove_shards(self, kept: Collection[str]) -> None:
        if stale := set(self._shards()).difference(kept, self._spared):
            self._remove(stale)
            self._sync()

    async def remove_shards(self, kept: Collection[str]) -> None:
        await self.proactor.offload(self._remove_shards, kept)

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
        return BucketFolder(given, access)
    raise io.UnsupportedOperation(f"shards need a path or a URL, not {type(given).__name__}")
