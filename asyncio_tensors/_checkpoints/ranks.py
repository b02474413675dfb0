"""Storage for torch.distributed.checkpoint, which does the planning and the collectives.

torch is imported on first use, so these classes follow its interfaces without deriving from them.
"""

import copy
import io
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from .._api import Operation, ProactorPool, to_torch
from .._core import Layout, Limits, SourceChangedError, require, view_of
from .._devices import Operand, operand
from .._engine import Box, Transfer, box_at, boxes, part_of
from .._files import Manifest, StepFolder, Tile, Tiled, Tiles, file_stems, warn
from .._io import BUCKETS, Access, local_path, url_scheme
from .._runtime import block_on
from .snapshot import Snapshot
from .state import Encoder, Leaf, Names, Path, decode, leaves

_TILE_BYTES = 8 << 20
"""Each tile has a checksum, so this bounds what is read beyond the edge of a box."""
_FILE_BYTES = 2 << 30
"""A planner may make its tensors on request, so only this much is asked for at a time."""


def _torch(module: str = "torch") -> Any:
    return require(module, "torch", "asyncio_tensors.dcp")


def _done(value: object) -> Any:
    future = _torch().futures.Future()
    future.set_result(value)
    return future


def _dtype(kind: Any) -> Any:
    return np.dtype(str(kind).removeprefix("torch."))


class _PerThread(threading.local):
    """torch runs each save on one thread, and may begin the next before it has ended."""

    folder: StepFolder | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PerThread, ()


class _Storage:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        self._limits = limits
        self._access, self._pool = Access(None, storage_options).copy(), pool
        self._folder = StepFolder(folder, self._access)
        self._own = _PerThread()
        self._snapshot = Snapshot()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_snapshot": Snapshot()}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Turn to another folder, as torch's `checkpoint_id=` does."""
        if checkpoint_id:
            self._folder = self._own.folder = StepFolder(checkpoint_id, self._access)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Whether it is a path or a bucket's URL."""
        return local_path(checkpoint_id) is not None or url_scheme(str(checkpoint_id)) in BUCKETS

    def _operation(self, kind: str) -> Operation:
        return Operation(kind, self._pool, self._limits, None)


def _paths(metadata: Any) -> dict[str, Path]:
    """Where each value was in the nested state, if the planner says so."""
    known = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    nested = all(type(known.get(fqn)) is tuple for fqn in metadata.state_dict_metadata)
    return {fqn: known[fqn] if nested else (fqn,) for fqn in metadata.state_dict_metadata}


class StorageWriter(_Storage):
    """A `storage_writer` for `torch.distributed.checkpoint`'s `save` and `async_save`.

    Ranks write checksummed safetensors in parallel, and a checkpoint that is there stays whole
    until the new one commits. It is also `async_save`'s stager. To keep the staging buffers between
    saves, use one writer, and pass each folder as `checkpoint_id`.

    Args:
        folder: The checkpoint's own folder, which all ranks share, or a bucket's URL.
        storage_options, limits, pool: As for `load`.
    """

    _synchronize_after_execute = False

    def storage_meta(self) -> None:
        """Nothing is stored beyond torch's own metadata."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuses `use_collectives=False`, with which no rank could commit for all."""
        if not kwargs.get("use_collectives", True):
            raise ValueError("a checkpoint commits once for all ranks, so it needs use_collectives")

    def prepare_local_plan(self, plan: Any) -> Any:
        """The plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Gives each rank names for its files that no earlier save has used."""
        stems = zip(plans, file_stems(len(plans)), strict=True)
        return [replace(plan, storage_data=stem) for plan, stem in stems]

    async def _write_file(
        self, folder: StepFolder, file: str, items: Sequence[tuple[Any, Any]]
    ) -> list[list[Tile]]:
        arrays: dict[str, Operand] = {}
        tiles: list[list[Tile]] = []
        async with self._operation("bytes_written") as operation:
            for item, tensor in items:
                array, origin = operand(tensor, item.index.fqn), item.tensor_data.chunk.offsets
                await operation.locate([array])
                tiles.append([])
                for box in _cut(array):
                    start = tuple(o + each.start for o, each in zip(origin, box, strict=True))
                    arrays[key := f"{item.index.fqn}@{list(start)}"] = part_of(array, box)
                    tiles[-1].append(Tile(file, key, start, arrays[key].shape))
            if arrays:
                await operation.run(folder.place, folder.write, file, arrays)
        return tiles

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Writes this rank's tensors durably. Other values go to the coordinator, as bytes."""
        result = _torch("torch.distributed.checkpoint.storage").WriteResult
        results: list[Any] = []
        waiting: list[tuple[Any, Any]] = []
        folder, nbytes = self._own.folder or self._folder, 0
        for number, item in enumerate(plan.items, 1):
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                results.append(result(item.index, len(data.getvalue()), data.getvalue()))
            else:
                waiting.append((item, data))
                nbytes += data.nbytes
            if nbytes >= _FILE_BYTES or number == len(plan.items):
                file = f"{plan.storage_data}.{number}.safetensors"
                listed = block_on(self._write_file, folder, file, waiting)
                written = zip(waiting, listed, strict=True)
                results += (result(each.index, t.nbytes, tiles) for (each, t), tiles in written)
                waiting, nbytes = [], 0
        return _done(results)

    async def _commit(
        self, folder: StepFolder, metadata: Any, stored: Mapping[str, list[Any]]
    ) -> None:
        names, paths, tensors = Names(), _paths(metadata), {}
        state: dict[Any, Any] = {}
        for fqn, about in metadata.state_dict_metadata.items():
            if hasattr(about, "chunks"):
                layout = Layout.of(_dtype(about.properties.dtype), tuple(about.size))
                tiles = (tile for own in stored.get(fqn, ()) for tile in own)
                value: Any = Leaf(name := names(paths[fqn]))
                tensors[name] = Tiled(layout, tuple(sorted(tiles, key=lambda tile: tile.start)))
            else:
                [value] = stored[fqn]
            parent = state
            for key in paths[fqn][:-1]:
                parent = parent.setdefault(key, {})
            parent[paths[fqn][-1]] = value
        extra = {"paths": paths, "planner_data": metadata.planner_data, "version": metadata.version}
        manifest = Manifest(tensors, await Encoder().encode(state), await Encoder().encode(extra))
        async with self._operation("bytes_written") as operation:
            Manifest.parse(view_of(manifest.encode()), operation.limits)  # are all tiles there?
            await operation.run(folder.place, folder.commit, manifest)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Commits the checkpoint, on the coordinator, and removes the files of the old one."""
        stored: dict[str, list[Any]] = {}
        for each in (each for own in results for each in own):
            stored.setdefault(each.index.fqn, []).append(each.storage_data)
        block_on(self._commit, self._own.folder or self._folder, metadata, stored)

    async def _copies(self, tensors: Mapping[int, Any]) -> dict[int, Any]:
        arrays = {key: operand(each, "a tensor of the state") for key, each in tensors.items()}
        distinct = {each.memory: each for each in arrays.values()}
        if self._snapshot.in_use:  # the last save is still being written
            self._snapshot = Snapshot()
        async with self._operation("bytes_copied") as operation:
            await operation.locate(distinct.values())
            copies = await self._snapshot.take(operation, distinct)
        return {key: to_torch(copies[each.memory].array) for key, each in arrays.items()}

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy of the state on the host, taken on all cores. A GPU's goes to pinned memory."""
        torch, sharded = _torch(), _torch("torch.distributed.tensor").DTensor
        given = {id(value): value for _, value in leaves(state_dict)}
        local = {key: getattr(value, "_local_tensor", value) for key, value in given.items()}
        plain = (torch.Tensor, torch.nn.Parameter)
        local = {key: each for key, each in local.items() if type(each) in plain}
        copies = block_on(self._copies, {key: each for key, each in local.items() if each.numel()})
        for key, each in local.items():
            if not each.numel():
                copies[key] = torch.empty(each.shape, dtype=each.dtype)
            if isinstance(given[key], sharded):
                copies[key] = sharded(copies[key], given[key]._spec, requires_grad=False)
        return copy.deepcopy(state_dict, copies)

    @property
    def should_synchronize_after_execute(self) -> bool:
        """False, since the copy is complete when `stage` returns."""
        return False

    def synchronize_staging(self) -> None:
        """There is nothing to wait for."""

    def close(self) -> None:
        """Free the staging buffers."""
        self._snapshot = Snapshot()


def _cut(array: Operand) -> Iterator[Box]:
    if array.nbytes:
        yield from boxes(array.shape, array.dtype.itemsize, _TILE_BYTES) if array.shape else [()]


class StorageReader(_Storage):
    """A `storage_reader` for `torch.distributed.checkpoint.load`, on any number of ranks.

    Each rank reads and verifies only the tiles that it needs. It also reads the tensors of a step
    that `Checkpoints` wrote. torch's default planner unpickles the values that are not tensors, so
    load only checkpoints that you trust.

    Args:
        folder: The checkpoint's own folder, or a bucket's URL.
        storage_options, limits, pool: As for `load`.
    """

    async def _read_manifest(self) -> Manifest:
        async def read(transfer: Transfer) -> Manifest:
            async with self._folder.open(transfer) as (_, manifest):
                return manifest

        async with self._operation("bytes_read") as operation:
            return await operation.run(self._folder.place, read)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """torch's description of the checkpoint, in which each tile is a chunk."""
        torch, kinds = _torch(), _torch("torch.distributed.checkpoint.metadata")
        manifest = self._manifest = block_on(self._read_manifest)
        found = dict(leaves(decode(manifest.state)))
        if manifest.dcp is None:
            paths = {".".join(map(str, p)): p for p, v in found.items() if isinstance(v, Leaf)}
            extra: Any = {"paths": paths, "planner_data": paths, "version": None}
        else:
            extra = decode(manifest.dcp)
        self._values = {fqn: found[path] for fqn, path in extra["paths"].items()}
        described = {}
        for fqn, value in self._values.items():
            described[fqn] = kinds.BytesStorageMetadata()
            if isinstance(value, Leaf):
                layout, tiles = manifest.tensors[value.tensor]
                described[fqn] = kinds.TensorStorageMetadata(
                    kinds.TensorProperties(getattr(torch, layout.dtype.name, None)),
                    torch.Size(layout.shape),
                    [kinds.ChunkStorageMetadata(*map(torch.Size, tile[2:])) for tile in tiles],
                )
        return kinds.Metadata(described, extra["planner_data"], version=extra["version"])

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up."""

    def prepare_local_plan(self, plan: Any) -> Any:
        """Notes which save this rank has found."""
        return replace(plan, storage_data=min(self._manifest.files, default=""))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Checks that all ranks have found the same save."""
        if len({plan.storage_data for plan in plans}) > 1:
            raise SourceChangedError(f"{self._folder.label} was replaced while the ranks opened it")
        return plans

    async def _read(self, items: Sequence[tuple[Any, Any]]) -> None:
        wanted, tensors = [], []
        for item, tensor in items:
            layout, tiles = self._manifest.tensors[self._values[item.storage_index.fqn].tensor]
            tensors.append(Tiled(layout, (tile := tiles[item.storage_index.index],)))
            out = operand(tensor, item.dest_index.fqn, writable=True, cast=True)
            wanted.append((tile, box_at(item.storage_offsets, item.lengths), out))

        async def read(transfer: Transfer) -> None:
            async with AsyncExitStack() as cleanup:
                source = await self._folder.manifest.open(transfer.proactor)
                cleanup.push_async_callback(source.aclose)
                opened = await Tiles.open(transfer, source, tensors, cleanup, warn)
                await opened.read(transfer, wanted)

        async with self._operation("bytes_read") as operation:
            await operation.locate([out for _, _, out in wanted])
            await operation.run(self._folder.place, read)

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fills this rank's tensors in place, casting where their dtypes differ."""
        items = []
        for item in plan.items:
            if isinstance(value := self._values[item.storage_index.fqn], bytes):
                planner.load_bytes(item, io.BytesIO(value))
            elif all(item.lengths):
                items.append((item, planner.resolve_tensor(item).detach()))
        block_on(self._read, items)
        for item, tensor in items:
            planner.commit_tensor(item, tensor)
        return _done(None)
