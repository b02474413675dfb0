"""The folder of a checkpoint's step, local or in a bucket: writing, committing and removing it.

A step is what its manifest lists. Each save writes files under new names, and then replaces the
manifest in one step, so the old version stays whole until the new one is durable.

Files that the manifest does not list are then swept away, but another save may be about to commit
them. Locally, a lock keeps commits and sweeps apart. A bucket has no locks, so each side first puts
a note that names its files, and then reads the other side's notes: at least one of them sees the
other. A commit that sees a sweep fails, and a sweep that sees a commit spares its files.

A step's folder that is a symbolic link is another run's, and nothing is written or removed through
it. A folder cannot replace a link in one step, so a save commits under a second name for the same
number, and only then takes the link's.
"""

import errno
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from .._core import (
    LimitError,
    Limits,
    TensorIOError,
    check_header_bytes,
    check_tensor_count,
    packed_type,
    prefixed,
    quote,
    quote_path,
    view_of,
)
from .._devices import Operand
from .._engine import Cursor, Transfer
from .._formats import (
    INDEX_LIMIT,
    MANIFEST,
    SHARD_FORMAT,
    Manifest,
    WriteOptions,
    safetensors_holds,
)
from .._io import (
    Access,
    Opener,
    Source,
    Writing,
    child_url,
    list_url,
    local_path,
    make_folder,
    open_url,
    remove_url,
    resolve_target,
    sync_folder,
    url_label,
)
from .._runtime import Place, Proactor, wait_shielded
from .entries import source_opener
from .folders import lock_file
from .sharded import read_json
from .target import Target, save_all

STEP = re.compile(r"step-([0-9]{1,30})")
_TILES = re.compile(r"tiles-[0-9a-f]{12}-\d+-of-\d+\.\d+\.safetensors")
_LOCK, _COMMIT, _SWEEP = ".step.lock", ".step.commit-", ".step.sweep-"
_DURABLE = Writing(durable=True, family=MANIFEST, through_links=False)
_HEAD_BYTES = 4096
_UNANSWERED = TimeoutError, ConnectionError
"""After these, a request to a bucket may still arrive."""


def file_stem(rank: int = 0, ranks: int = 1) -> str:
    """A new start for the names of a writer's files, which are `STEM.N.safetensors`."""
    return f"tiles-{os.urandom(6).hex()}-{rank:05}-of-{ranks:05}"


def _storable(array: Operand) -> Operand:
    """What safetensors lacks is stored as bytes, along one more axis."""
    if packed_type(array.dtype):  # a tile's edge may cut through a value
        return replace(array, dtype=np.dtype(np.uint8))
    if safetensors_holds(array.dtype):
        return array
    span = array.span
    return replace(array, dtype=np.dtype(np.uint8), shape=span.shape, span=span.with_bytes(1))


def _local_names(path: str) -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(path)
    return []


def _local_folders(path: str, pattern: re.Pattern[str]) -> dict[str, bool]:
    found = {}
    for name in filter(pattern.fullmatch, _local_names(path)):
        with suppress(NotADirectoryError):
            try:
                found[name] = bool(os.stat(os.path.join(path, name, MANIFEST)))
            except FileNotFoundError:
                found[name] = False
    return found


def _replace_link(link: str, folder: str) -> None:
    os.unlink(link)
    os.rename(folder, link)
    sync_folder(os.path.dirname(link))


def _unlock(path: str, fd: int) -> None:
    try:
        Path(path).unlink(missing_ok=True)
    finally:
        os.close(fd)


class StepFolder:
    """A step's folder, or one that holds steps. Making one touches nothing.

    Attributes:
        alias: Another folder for the same step, which this one succeeds.
    """

    alias: "StepFolder | None" = None

    def __init__(self, given: object, access: Access) -> None:
        path = local_path(given)
        if path is None and not isinstance(given, str):
            raise TypeError(f"a folder is a path or a bucket's URL, not {type(given).__name__}")
        self.local = path is not None
        if path is None:
            self.where = str(given).rstrip("/")
        else:
            self.where = os.fspath(Path(os.path.expanduser(os.fsdecode(path))).absolute())
        self.label = quote_path(self.where) if self.local else url_label(self.where)
        self.place = Place.LANE if self.local else Place.POOL_LOOP
        self._access = access

    def _at(self, name: str) -> str:
        return os.path.join(self.where, name) if self.local else child_url(self.where, name)

    def child(self, name: str) -> "StepFolder":
        return StepFolder(self._at(name), self._access)

    def split(self) -> tuple["StepFolder", str]:
        """The folder above it, and its name there, which is empty if there is none."""
        if self.local:
            above, name = os.path.split(self.where)
        else:
            above, _, name = self.where.rpartition("/")
        return (StepFolder(above, self._access), name) if above[-2:] != ":/" else (self, "")

    async def _stand_in(self, proactor: Proactor) -> "StepFolder | None":
        """Where to save this step, if its folder is a link."""
        above, name = self.split()
        is_step = self.local and STEP.fullmatch(name) is not None
        if is_step and await proactor.offload_shielded(os.path.islink, self.where):
            return above.child(name.replace("-", "-0"))
        return None

    async def children(self, proactor: Proactor, pattern: re.Pattern[str]) -> dict[str, bool]:
        """The folders in it whose names match, and whether each has a manifest."""
        if self.local:
            return await proactor.offload(_local_folders, self.where, pattern)
        urls = await list_url(self.where + "/", self._access, proactor)
        paths = [url[len(self.where) + 1 :].partition("/") for url in urls]
        found = {name: False for name, _, rest in paths if rest and pattern.fullmatch(name)}
        return found | {name: True for name, _, rest in paths if name in found and rest == MANIFEST}

    async def _names(self, proactor: Proactor) -> list[str]:
        if self.local:
            return await proactor.offload(_local_names, self.where)
        urls = await list_url(self.where + "/", self._access, proactor, deep=False)
        return [url.rpartition("/")[2] for url in urls]

    async def get(self, transfer: Transfer, name: str, most: int) -> bytes:
        """The first bytes of a file."""
        where, access, proactor = self._at(name), self._access, transfer.proactor
        if self.local:
            source = await source_opener(where, access).open(proactor)
        else:  # an opener would go on to look for a folder of that name
            source = await open_url(where, access, proactor)
        async with aclosing(source):
            return bytes((await Cursor(source, transfer.pool).need(most))[:most])

    async def put(
        self, proactor: Proactor, name: str, data: bytes, like: str | None = None
    ) -> None:
        """Replace a file, durably."""
        opener = resolve_target(self._at(name), self._access, replace(_DURABLE, like=like))
        async with aclosing(await opener.open(proactor)) as sink:
            await sink.write([view_of(data)])
            await sink.flush()
            await sink.commit()

    @property
    def manifest(self) -> Opener[Source]:
        return source_opener(self._at(MANIFEST), self._access)

    @asynccontextmanager
    async def open(self, transfer: Transfer) -> AsyncIterator[tuple[Source, Manifest]]:
        source = await self.manifest.open(transfer.proactor)
        try:
            yield source, await read_json(transfer, Cursor(source, transfer.pool), Manifest.parse)
        finally:
            await source.aclose()

    async def commit_number(self, transfer: Transfer) -> int:
        """As a rule, this reads only the manifest's first line."""
        commit = Manifest.commit_in(await self.get(transfer, MANIFEST, _HEAD_BYTES))
        if commit is not None:
            return commit
        async with self.open(transfer) as (_, manifest):
            return manifest.commit

    async def _listed(self, transfer: Transfer) -> set[str]:
        """The files that are the step."""
        with suppress(FileNotFoundError):
            async with self.open(transfer) as (_, manifest):
                return manifest.files
        return set()

    async def make(self, proactor: Proactor) -> None:
        if self.local:
            await proactor.offload(lambda: make_folder(self.where, durable=True))

    async def _model(self, proactor: Proactor, *, tiles: bool) -> str | None:
        """The file of the step's last version whose permissions a new file takes."""
        if not self.local:
            return None
        if MANIFEST not in (names := await self._names(proactor)):
            return await self.alias._model(proactor, tiles=tiles) if self.alias else None
        return self._at(min(filter(_TILES.fullmatch, names * tiles), default=MANIFEST))

    async def write(self, transfer: Transfer, file: str, arrays: Mapping[str, Operand]) -> None:
        """Write one durable file of tiles. It is no part of the step until a commit lists it."""
        if stand_in := await self._stand_in(transfer.proactor):
            await stand_in.write(transfer, file, arrays)
            return
        await self.make(transfer.proactor)
        writing = replace(_DURABLE, like=await self._model(transfer.proactor, tiles=True))
        options, storage = WriteOptions(checksum=True), self._access.storage_options
        target = Target(self._at(file), None, options, writing, None, storage, named=True)
        async with target.output() as output:
            storable = {key: _storable(each) for key, each in arrays.items()}
            await save_all(transfer, output, SHARD_FORMAT, storable, None)

    async def _remove_files(self, proactor: Proactor, names: Iterable[str]) -> None:
        for where in map(self._at, names):
            with suppress(FileNotFoundError):
                if self.local:
                    await proactor.offload_shielded(os.unlink, where)
                else:
                    await wait_shielded(
                        proactor.spawn(partial(remove_url, where, self._access, proactor))
                    )

    async def _remove_if_empty(self, proactor: Proactor) -> None:
        if self.local:
            with suppress(OSError):
                await proactor.offload_shielded(os.rmdir, self.where)

    async def discard(self, proactor: Proactor, files: Iterable[str]) -> None:
        """Remove the files of a save that will not commit, as far as that is possible."""
        if stand_in := await self._stand_in(proactor):
            await stand_in.discard(proactor, files)
            return
        with suppress(OSError):
            await self._remove_files(proactor, files)
        await self._remove_if_empty(proactor)

    @asynccontextmanager
    async def _claim(
        self, transfer: Transfer, files: set[str], own: str, other: str
    ) -> AsyncIterator[set[str]]:
        """Those of `files` that are free for a commit or a sweep. The module says how."""
        proactor, free = transfer.proactor, set(files)
        async with AsyncExitStack() as stack:
            if not self.local and files:
                note = own + os.urandom(6).hex()
                stack.push_async_callback(self.discard, proactor, [note])
                await self.put(proactor, note, "\n".join(files).encode())
                for name in await self._names(proactor):
                    if name.startswith(other):
                        with suppress(FileNotFoundError):  # its work is done, and can be seen
                            named = await self.get(transfer, name, INDEX_LIMIT)
                            free -= set(named.decode(errors="replace").split())
            elif self.local:
                fd = await proactor.offload(lock_file, lock := self._at(_LOCK))
                stack.push_async_callback(proactor.offload_shielded, _unlock, lock, fd)
            yield free

    async def _sweep(self, transfer: Transfer, names: Iterable[str]) -> None:
        """Remove those of these files that are tiles, and that no save has committed or will."""
        if tiles := set(filter(_TILES.fullmatch, names)):
            async with self._claim(transfer, tiles, _SWEEP, _COMMIT) as free:
                await self._remove_files(transfer.proactor, free - await self._listed(transfer))

    async def commit(self, transfer: Transfer, manifest: Manifest) -> None:
        """Make the files that it lists the step, and sweep away the old ones.

        If this fails, it removes the new files instead, unless the commit may have happened.
        """
        proactor, files, sent = transfer.proactor, manifest.files, False
        if stand_in := await self._stand_in(proactor):
            await stand_in.commit(transfer, manifest)
            await proactor.offload_shielded(_replace_link, self.where, stand_in.where)
            return
        try:
            data = await proactor.offload(self._encoded, manifest, transfer.limits)
            await self.make(proactor)
            if self.local:  # whoever made it may have died before its sync
                await proactor.offload(sync_folder, os.path.dirname(self.where))
            async with self._claim(transfer, files, _COMMIT, _SWEEP) as free:
                names = await self._names(proactor)
                for name in files - free.intersection(names):
                    why = "another save has replaced it, or the ranks do not share this folder"
                    message = f"{self.label} lacks {quote(name)}: {why}"
                    raise FileNotFoundError(errno.ENOENT, message)
                like, sent = await self._model(proactor, tiles=False), True
                await self.put(proactor, MANIFEST, data, like)
        except BaseException as error:
            if not sent:
                await self.discard(proactor, files)
            elif isinstance(error, OSError) and not isinstance(error, _UNANSWERED):
                with suppress(OSError, TensorIOError):
                    await self.discard(proactor, files - await self._listed(transfer))
            raise
        with suppress(OSError, TensorIOError):  # the step is whole already
            await self._sweep(transfer, set(names) - files)

    def _encoded(self, manifest: Manifest, limits: Limits) -> bytes:
        try:
            check_tensor_count(limits, len(manifest.tensors))
            check_header_bytes(limits, len(data := manifest.encode()), INDEX_LIMIT)
        except LimitError as error:
            why = f"{self.label} is not saved, since its manifest could not be read back"
            raise prefixed(why, error) from None
        return data

    async def remove(self, transfer: Transfer, *, committed: bool = True) -> None:
        """The manifest goes first, and for good; but only if the step was found `committed`.

        Files of the user's own stay.
        """
        proactor = transfer.proactor
        if await self._stand_in(proactor):
            above, name = self.split()
            await above._remove_files(proactor, [name] * committed)
            return
        names = await self._names(proactor)
        if committed and MANIFEST in names:
            await self._remove_files(proactor, [MANIFEST])
        with suppress(BlockingIOError, FileNotFoundError):  # another save is at work here
            if self.local and names:
                await proactor.offload(sync_folder, self.where)
            await self._sweep(transfer, names)
            litter = (".tensors-", _LOCK) if self.local else (_SWEEP,) * committed
            await self._remove_files(proactor, (each for each in names if each.startswith(litter)))
        await self._remove_if_empty(proactor)
