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
import operator
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    FormatError,
    LimitError,
    Limits,
    TensorIOError,
    check_header_bytes,
    check_tensor_count,
    is_complex,
    is_float,
    packed_type,
    prefixed,
    quote,
)
from .._devices import Operand
from .._engine import Cursor, Transfer
from .._formats import (
    INDEX_LIMIT,
    MANIFEST,
    SAFETENSORS,
    Manifest,
    WriteOptions,
    safetensors_holds,
)
from .._io import Folder, LocalFolder, Opener, Source, Writing, sync_folder
from .._reading import RecordStream, decode_state, read_json, source_opener, with_records
from .._runtime import Proactor, pace
from .._writing import Output, save_all
from .metrics import Best

STEP = re.compile(r"step-([0-9]{1,30})")
_TILES = re.compile(r"tiles-[0-9a-f]{12}-\d+-of-\d+\.\d+\.safetensors")
_LOCK, _COMMIT, _SWEEP = ".step.lock", ".step.commit-", ".step.sweep-"
DURABLE = Writing(durable=True, family=MANIFEST, through_links=False)
_HEAD_BYTES = 4096
_UNANSWERED = TimeoutError, ConnectionError
"""After these, a request to a bucket may still arrive."""


class Head(NamedTuple):
    """What the first line of a step's manifest says."""

    commit: int
    metrics: dict[str, float]
    best: Best | None

    @staticmethod
    def of(commit: int, encoded: Mapping[str, Any], best: Any) -> "Head":
        metrics = {name: decode_state(each) for name, each in encoded.items()}
        if not all(type(each) in (int, float) for each in metrics.values()):
            raise FormatError("the manifest has a metric that is not a number")
        match best:
            case None:
                return Head(commit, metrics, None)
            case {"metric": str(metric), "mode": "min" | "max" as mode}:
                return Head(commit, metrics, Best(metric, mode))
        raise FormatError(f"the manifest has an unknown rule for the best step: {quote(best)}")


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


def _weights_of_both(old: Manifest, new: Manifest) -> list[str]:
    return [
        name
        for name, ((dtype, shape, _, _), _) in new.tensors.items()
        if name in old.tensors and shape and (is_float(dtype) or is_complex(dtype))
    ]


def _replace_link(link: str, folder: str) -> None:
    os.unlink(link)
    os.rename(folder, link)
    sync_folder(os.path.dirname(link))


class Step:
    """The step in `folder`. Making one touches nothing.

    Attributes:
        alias: The same step in another folder, which this one succeeds.
    """

    def __init__(self, folder: Folder, alias: "Step | None" = None) -> None:
        self.folder, self.alias = folder, alias
        self.label, self.place = folder.label, folder.place

    async def _stand_in(self, proactor: Proactor) -> "Step | None":
        """Where to save this step, if its folder is a link."""
        above, name = self.folder.split()
        is_step = self.folder.local and STEP.fullmatch(name) is not None
        if is_step and await proactor.offload_shielded(os.path.islink, self.folder.where):
            return Step(above.child(name.replace("-", "-0")))
        return None

    @property
    def manifest(self) -> Opener[Source]:
        return source_opener(self.folder.at(MANIFEST), self.folder.access)

    async def read_manifest(self, transfer: Transfer) -> Manifest:
        async with aclosing(await self.manifest.open(transfer.proactor)) as source:
            return await read_json(transfer, Cursor(source, transfer.pool), Manifest.parse)

    async def head(self, transfer: Transfer) -> Head:
        """As a rule, this reads only the manifest's first line."""
        start = await self.folder.read(transfer.proactor, MANIFEST, _HEAD_BYTES)
        if (found := Manifest.head_in(bytes(start))) is not None:
            return Head.of(*found)
        manifest = await self.read_manifest(transfer)
        return Head.of(manifest.commit, manifest.metrics, manifest.best)

    async def _checksums(
        self, transfer: Transfer, manifest: Manifest, names: Iterable[str]
    ) -> dict[str, object]:
        """What tells the values of these tensors from others. Only headers are read."""

        async def listed(records: RecordStream) -> dict[str, object]:
            await records.begin()
            found = records.index.tensors
            return await offload(dict, ((each.name, each.blob.checksum) for each in found))

        offload, folder = transfer.proactor.offload, self.folder
        files: dict[str, dict[str, object]] = {}
        checksums: dict[str, object] = {}
        for name in names:
            layout, tiles = manifest.tensors[name]
            for file in {tile.file for tile in tiles} - files.keys():
                opener = source_opener(folder.at(file), folder.access)
                files[file] = await with_records(transfer, opener, listed)
            checksums[name] = layout, {tile.start: files[tile.file].get(tile.key) for tile in tiles}
            await pace()
        return checksums

    async def metrics_for(
        self, transfer: Transfer, step: "Step", new: Manifest
    ) -> Mapping[str, Any]:
        """Its metrics, as JSON, if they are true of `new` too, whose files are written in `step`.

        They are if the weights are the same: the floating-point arrays with an axis that both have.
        Counters, clocks and random generators may have moved on. With no weights, nothing may.
        """
        old, offload = await self.read_manifest(transfer), transfer.proactor.offload
        names = await offload(_weights_of_both, old, new)
        if not names and await offload(operator.ne, old.state, new.state):
            return {}
        step = await step._stand_in(transfer.proactor) or step
        before = await self._checksums(transfer, old, names or old.tensors)
        after = await step._checksums(transfer, new, names or new.tensors)
        return old.metrics if await offload(operator.eq, before, after) else {}

    async def _listed(self, transfer: Transfer) -> set[str]:
        """The files that are the step."""
        with suppress(FileNotFoundError):
            return (await self.read_manifest(transfer)).files
        return set()

    async def _writing(self, proactor: Proactor, *, tiles: bool) -> Writing:
        """A new file takes the permissions of one of the step's last version."""
        if not self.folder.local:
            return DURABLE
        if MANIFEST not in (names := await self.folder.names(proactor)):
            return await self.alias._writing(proactor, tiles=tiles) if self.alias else DURABLE
        like = min(filter(_TILES.fullmatch, names * tiles), default=MANIFEST)
        return replace(DURABLE, like=self.folder.at(like))

    async def write(self, transfer: Transfer, file: str, arrays: Mapping[str, Operand]) -> None:
        """Write one durable file of tiles. It is no part of the step until a commit lists it."""
        step = await self._stand_in(transfer.proactor) or self
        await step.folder.make(transfer.proactor)
        opener = step.folder.create(file, await step._writing(transfer.proactor, tiles=True))
        async with Output(opener, SAFETENSORS, WriteOptions(checksum=True)) as output:
            storable = {key: _storable(each) for key, each in arrays.items()}
            await save_all(transfer, output, SAFETENSORS, storable, None)

    async def discard(self, proactor: Proactor, files: Iterable[str]) -> None:
        """Remove the files of a save that will not commit, as far as that is possible."""
        folder = (await self._stand_in(proactor) or self).folder
        await folder.remove(proactor, files, tidying=True)
        await folder.remove_if_empty(proactor)

    @asynccontextmanager
    async def _claim(
        self, proactor: Proactor, files: set[str], own: str, other: str
    ) -> AsyncIterator[set[str]]:
        """Those of `files` that are free for a commit or a sweep. The module says how."""
        folder, free = self.folder, set(files)
        async with AsyncExitStack() as stack:
            if isinstance(folder, LocalFolder):
                stack.push_async_callback(proactor.offload_shielded, (held := ExitStack()).close)
                await proactor.offload(held.enter_context, folder.locked(_LOCK))
            elif files:
                note = own + os.urandom(6).hex()
                stack.push_async_callback(self.discard, proactor, [note])
                await folder.put(proactor, note, "\n".join(files).encode(), DURABLE)
                for name in await folder.names(proactor):
                    if name.startswith(other):
                        with suppress(FileNotFoundError):  # its work is done, and can be seen
                            named = await folder.read(proactor, name, INDEX_LIMIT)
                            free -= set(str(named, errors="replace").split())
            yield free

    async def _sweep(self, transfer: Transfer, names: Iterable[str]) -> None:
        """Remove those of these files that are tiles, and that no save has committed or will."""
        if tiles := set(filter(_TILES.fullmatch, names)):
            async with self._claim(transfer.proactor, tiles, _SWEEP, _COMMIT) as free:
                await self.folder.remove(transfer.proactor, free - await self._listed(transfer))

    async def commit(self, transfer: Transfer, manifest: Manifest) -> None:
        """Make the files that it lists the step, and sweep away the old ones.

        If this fails, it removes the new files instead, unless the commit may have happened.
        """
        folder, proactor, files, sent = self.folder, transfer.proactor, manifest.files, False
        if stand_in := await self._stand_in(proactor):
            await stand_in.commit(transfer, manifest)
            await proactor.offload_shielded(_replace_link, folder.where, stand_in.folder.where)
            return
        try:
            data = await proactor.offload(self._encoded, manifest, transfer.limits)
            await folder.make(proactor)
            await folder.split()[0].sync(proactor)  # whoever made it may have died before its sync
            async with self._claim(proactor, files, _COMMIT, _SWEEP) as free:
                names = await folder.names(proactor)
                for name in files - free.intersection(names):
                    why = "another save has replaced it, or the ranks do not share this folder"
                    message = f"{self.label} lacks {quote(name)}: {why}"
                    raise FileNotFoundError(errno.ENOENT, message)
                writing, sent = await self._writing(proactor, tiles=False), True
                await folder.put(proactor, MANIFEST, data, writing)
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
        folder, proactor = self.folder, transfer.proactor
        if await self._stand_in(proactor):
            above, name = folder.split()
            await above.remove(proactor, [name] * committed)
            return
        names = await folder.names(proactor)
        if committed and MANIFEST in names:
            await folder.remove(proactor, [MANIFEST])
        with suppress(BlockingIOError, FileNotFoundError):  # another save is at work here
            if names:
                await folder.sync(proactor)
            await self._sweep(transfer, names)
            litter = (".tensors-", _LOCK) if folder.local else (_SWEEP,) * committed
            await folder.remove(proactor, [each for each in names if each.startswith(litter)])
        await folder.remove_if_empty(proactor)
