"""The folder of a checkpoint's step, local or in a bucket: writing, committing and removing it.

A step is what its manifest lists. Each save writes files under new names, and then replaces the
manifest in one step, so the old version stays whole until the new one is durable.
"""

import errno
import os
import re
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._core import LimitError, check_header_bytes, prefixed, quote, quote_path, view_of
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
    remove_url,
    resolve_target,
    sync_folder,
    url_label,
)
from .._runtime import Place, Proactor
from .entries import source_opener
from .folders import lock_file
from .sharded import read_json
from .target import Target, save_all

_TILES = re.compile(r"tiles-[0-9a-f]{12}-\d+-of-\d+\.\d+\.safetensors")
_STEP = re.compile(r"step-([0-9]{1,30})")
_LOCK = ".step.lock"
_DURABLE = Writing(durable=True, family=MANIFEST)


def file_stems(writers: int) -> list[str]:
    """For one save, the start of each writer's names. Its files are `STEM.N.safetensors`."""
    tag = os.urandom(6).hex()
    return [f"tiles-{tag}-{number:05}-of-{writers:05}" for number in range(writers)]


def _storable(array: Operand) -> Operand:
    """What safetensors lacks is stored as bytes, along one more axis."""
    if safetensors_holds(array.dtype):
        return array
    span = array.span
    return replace(array, dtype=np.dtype(np.uint8), shape=span.shape, span=span.with_bytes(1))


def _local_names(path: str) -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(path)
    return []


def _local_steps(path: str) -> dict[str, bool]:
    names = (n for n in filter(_STEP.fullmatch, _local_names(path)) if Path(path, n).is_dir())
    return {name: MANIFEST in _local_names(os.path.join(path, name)) for name in names}


def _unlock(path: str, fd: int) -> None:
    try:
        Path(path).unlink(missing_ok=True)
    finally:
        os.close(fd)


class StepFolder:
    """A step's folder, or one that holds steps. Making one touches nothing."""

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

    def step(self, number: int) -> "StepFolder":
        return StepFolder(self._at(f"step-{number:08}"), self._access)

    async def steps(self, proactor: Proactor) -> list[tuple[int, "StepFolder", bool]]:
        """The steps in this folder, rising: each one's number, folder, and whether it committed."""
        if self.local:
            found = await proactor.offload(_local_steps, self.where)
        else:
            urls = await list_url(self.where + "/", self._access, proactor)
            paths = [url[len(self.where) + 1 :].partition("/") for url in urls]
            found = {name: False for name, _, rest in paths if rest and _STEP.fullmatch(name)}
            found |= {name: True for name, _, rest in paths if name in found and rest == MANIFEST}
        steps = [(int(n[5:]), StepFolder(self._at(n), self._access), c) for n, c in found.items()]
        return sorted(steps, key=lambda each: each[::2])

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

    async def _make(self, proactor: Proactor) -> None:
        if self.local:
            await proactor.offload(lambda: make_folder(self.where, durable=True))

    async def write(self, transfer: Transfer, file: str, arrays: Mapping[str, Operand]) -> None:
        """Write one durable file of tiles. It is no part of the step until a commit lists it."""
        await self._make(transfer.proactor)
        options, storage = WriteOptions(checksum=True), self._access.storage_options
        target = Target(self._at(file), None, options, _DURABLE, None, storage, named=True)
        async with target.output() as output:
            storable = {key: _storable(each) for key, each in arrays.items()}
            await save_all(transfer, output, SHARD_FORMAT, storable, None)

    async def _names(self, proactor: Proactor) -> list[str]:
        if self.local:
            return await proactor.offload(_local_names, self.where)
        urls = await list_url(self.where + "/", self._access, proactor, deep=False)
        return [url.rpartition("/")[2] for url in urls]

    async def remove_files(self, proactor: Proactor, names: Collection[str]) -> None:
        for where in map(self._at, names):
            with suppress(FileNotFoundError):
                if self.local:
                    await proactor.offload_shielded(os.unlink, where)
                else:
                    await remove_url(where, self._access, proactor)
        if self.local:
            with suppress(OSError):  # as a rule it is not empty
                await proactor.offload_shielded(os.rmdir, self.where)

    async def commit(self, transfer: Transfer, manifest: Manifest) -> None:
        """Make the files that it lists the step, and then remove the old ones."""
        proactor, files = transfer.proactor, manifest.files
        data = await proactor.offload(manifest.encode)
        try:
            check_header_bytes(transfer.limits, len(data), INDEX_LIMIT)
        except LimitError as error:
            why = "its values that are not arrays could not be read back"
            raise prefixed(f"{self.label} is not saved, since {why}", error) from None
        await self._make(proactor)
        async with AsyncExitStack() as stack:
            if self.local and sys.platform != "win32":  # a commit removes other saves' files
                fd = await proactor.offload(lock_file, lock := self._at(_LOCK))
                stack.push_async_callback(proactor.offload_shielded, _unlock, lock, fd)
                await proactor.offload(sync_folder, os.path.dirname(self.where))
            names = await self._names(proactor)
            for name in files.difference(names):
                why = "another save has removed it, or the ranks do not share this folder"
                raise FileNotFoundError(errno.ENOENT, f"{self.label} lacks {quote(name)}: {why}")
            sink = await resolve_target(self._at(MANIFEST), self._access, _DURABLE).open(proactor)
            stack.push_async_callback(sink.aclose)
            await sink.write([view_of(data)])
            await sink.flush()
            await sink.commit()
            with suppress(OSError):  # the step is whole already
                await self.remove_files(proactor, set(filter(_TILES.fullmatch, names)) - files)

    async def remove(self, proactor: Proactor) -> None:
        """The manifest goes first, and for good. Files of the user's own stay."""
        names = await self._names(proactor)
        if MANIFEST in names:
            await self.remove_files(proactor, [MANIFEST])
            if self.local and len(names) > 1:
                await proactor.offload(sync_folder, self.where)
        ours = (n for n in names if _TILES.fullmatch(n) or n.startswith((".tensors-", _LOCK)))
        await self.remove_files(proactor, list(ours))
