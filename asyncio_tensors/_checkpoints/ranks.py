"""The storage writer for torch.distributed.checkpoint, which does the planning and collectives."""

import copy
import io
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._api import ProactorPool
from .._core import Layout, Limits, Shape, quote, whole_number
from .._devices import Operand
from .._engine import Box, Transfer, boxes, part_of
from .._formats import Manifest, Tile, Tiled
from .._reading import Leaf, StatePath
from .._runtime import block_on
from .history import commit_step
from .snapshot import Snapshot
from .state import Encoder, Names, leaves
from .steps import STEP, Step, file_stem
from .storage import BATCH_BYTES, Storage, done, import_torch, is_addressable, is_opaque
from .tensors import numpy_dtype, operand_of

_TILE_BYTES = 8 << 20
"""Each tile has a checksum, so this bounds what is read beyond the edge of a box."""
_BYTE = np.dtype(np.uint8)


class _Pickled(NamedTuple):
    """A chunk of an opaque tensor, which `tile` holds as `torch.save` wrote it."""

    start: Shape
    shape: Shape
    tile: Tile


class _Failed(NamedTuple):
    """Why a rank could not write its part, and the files that it may have left."""

    error: Exception
    files: list[str]


class _Staged(NamedTuple):
    """The last state that was staged: the thread that asked, and the ids of its copies."""

    snapshot: Snapshot
    thread: int
    ids: frozenset[int]


def _storable(tensor: Any) -> Any:
    """A tensor that the engine can read, or else its pickle, as torch's own writer stores it."""
    if is_addressable(tensor := tensor.detach()):
        return tensor
    if not is_opaque(tensor):
        return tensor.cpu().resolve_conj().resolve_neg()
    torch = import_torch()
    # A view would be pickled with all that it is a view of.
    torch.save(
        tensor.cpu().clone() if type(tensor) is torch.Tensor else tensor.cpu(), file := io.BytesIO()
    )
    return np.frombuffer(file.getbuffer(), _BYTE)


def _cut(array: Operand) -> Iterator[Box]:
    if array.nbytes:
        yield from boxes(array.shape, array.dtype.itemsize, _TILE_BYTES) if array.shape else [()]


def _paths(metadata: Any) -> dict[str, StatePath]:
    """Where each value was in the nested state, if the planner says so."""
    known = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    nested = all(type(known.get(fqn)) is tuple for fqn in metadata.state_dict_metadata)
    return {fqn: known[fqn] if nested else (fqn,) for fqn in metadata.state_dict_metadata}


async def _manifest(metadata: Any, stored: Mapping[str, list[Any]]) -> Manifest:
    """`stored` has the bytes, the tiles or the pickled chunks of each value."""
    names, paths, tensors, pickled = Names(), _paths(metadata), {}, {}
    state: dict[Any, Any] = {}
    for fqn, about in metadata.state_dict_metadata.items():
        parts, path = stored.get(fqn, []), paths[fqn]
        if not hasattr(about, "chunks"):
            [value] = parts
        else:
            dtype = numpy_dtype(kind := about.properties.dtype)
            parts.sort(key=lambda part: part.start)
            if dtype is not None and all(isinstance(part, Tile) for part in parts):
                value = Leaf(name := names(path))
                tensors[name] = Tiled(Layout.of(dtype, tuple(about.size)), tuple(parts))
            elif all(isinstance(part, _Pickled) for part in parts):
                value = [Leaf(names((*path, number))) for number in range(len(parts))]
                for leaf, part in zip(value, parts, strict=True):
                    tensors[leaf.tensor] = Tiled(Layout.of(_BYTE, part.tile.shape), (part.tile,))
                pickled[fqn] = {
                    "dtype": str(kind).removeprefix("torch."),
                    "shape": list(about.size),
                    "chunks": [[list(part.start), list(part.shape)] for part in parts],
                }
            else:
                raise TypeError(f"{quote(fqn)} is a plain tensor on some ranks, and not on others")
        parent = state
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = value
    extra = {"paths": paths, "planner_data": metadata.planner_data, "pickled": pickled}
    extra["version"] = getattr(metadata, "version", None)
    return Manifest(tensors, await Encoder().encode(state), await Encoder().encode(extra))


class StorageWriter(Storage):
    """A `storage_writer` for `torch.distributed.checkpoint`'s `save` and `async_save`.

    Ranks write checksummed safetensors in parallel, and a checkpoint that is there stays whole
    until the new one commits. It is also `async_save`'s stager. To keep the staging buffers between
    saves, use one writer, and pass each folder as `checkpoint_id`. A folder named `step-NUMBER`
    becomes the last step of the folder above it, as `Checkpoints` reads that.

    Tensors are stored in tiles of up to 8 MiB. A failure on one rank is raised on all, and leaves
    no files. A folder that is a symbolic link is followed, unless it is named `step-NUMBER`: then
    the link is replaced. `use_collectives=False` is refused.

    Args:
        folder: The checkpoint's own folder, which all ranks share, or a bucket's URL.
        keep: After each save, only this many steps of the folder above are kept: those that were
            committed last. Each save's folder must then be named `step-NUMBER`.
        storage_options, limits, pool: As for `load`.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(folder, storage_options, limits, pool)
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        self._snapshot = Snapshot(lent=True)
        self._staged: _Staged | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_snapshot": Snapshot(lent=True), "_staged": None}

    def storage_meta(self) -> None:
        """Nothing is stored beyond torch's own metadata."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuses `use_collectives=False`, with which no rank could commit for all."""
        if not kwargs.get("use_collectives", True):
            raise ValueError("a checkpoint commits once for all ranks, so it needs use_collectives")
        if self._keep is not None and not STEP.fullmatch(self._folder.folder.split()[1]):
            raise ValueError(
                f"with `keep`, a checkpoint's folder is named step-NUMBER, which "
                f"{self._folder.label} is not; pass such a folder as checkpoint_id"
            )

    def prepare_local_plan(self, plan: Any) -> Any:
        """The plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """The plans as they are. A planner may cache them, so they do not name the files."""
        return plans

    async def _write_file(
        self, folder: Step, file: str, items: Sequence[tuple[Any, Any]]
    ) -> list[list[Tile | _Pickled]]:
        arrays: dict[str, Operand] = {}
        parts: list[list[Tile | _Pickled]] = []
        async with self._operation("bytes_written") as operation:
            for item, data in items:
                fqn, chunk = item.index.fqn, item.tensor_data.chunk
                await operation.locate([array := operand_of(data, fqn)])
                parts.append([])
                if isinstance(data, np.ndarray):
                    arrays[key := f"{fqn}@{list(chunk.offsets)}"] = array
                    tile = Tile(file, key, (0,), array.shape)
                    parts[-1].append(_Pickled(tuple(chunk.offsets), tuple(chunk.sizes), tile))
                    continue
                for box in _cut(array):
                    start = tuple(o + cut.start for o, cut in zip(chunk.offsets, box, strict=True))
                    arrays[key := f"{fqn}@{list(start)}"] = part_of(array, box)
                    parts[-1].append(Tile(file, key, start, arrays[key].shape))
            if arrays:
                await operation.run(folder.place, folder.write, file, arrays)
        return parts

    def _write_items(self, plan: Any, planner: Any, files: list[str]) -> Iterator[tuple[Any, ...]]:
        """Each item's index, size and parts. `files` gets the names that are used."""
        ranks = import_torch("torch.distributed")
        place = (ranks.get_rank(), ranks.get_world_size()) if ranks.is_initialized() else ()
        waiting: list[tuple[Any, Any]] = []
        stem, nbytes = file_stem(*place), 0
        for number, item in enumerate(plan.items, 1):
            if isinstance(data := planner.resolve_data(item), io.BytesIO):
                yield item.index, len(data.getvalue()), [data.getvalue()]
            elif data.numel():
                waiting.append((item, data := _storable(data)))
                nbytes += data.nbytes
            if waiting and (nbytes >= BATCH_BYTES or number == len(plan.items)):
                files.append(f"{stem}.{len(files)}.safetensors")
                listed = block_on(self._write_file, self._folder, files[-1], waiting)
                for (each, values), parts in zip(waiting, listed, strict=True):
                    yield each.index, values.nbytes, parts
                waiting, nbytes = [], 0

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Writes this rank's tensors durably. Other values go to the coordinator, as bytes.

        So does a failure, which `finish` raises once it has removed the files of all ranks.
        """
        result = import_torch("torch.distributed.checkpoint.storage").WriteResult
        staged, files = self._staged_for(planner), list[str]()
        if staged is not None:
            staged.snapshot.withhold()
        try:
            return done([result(*each) for each in self._write_items(plan, planner, files)])
        except Exception as error:
            return done([result(None, 0, [_Failed(error, files)])])
        finally:
            if staged is not None:
                staged.snapshot.release()

    def _staged_for(self, planner: Any) -> _Staged | None:
        """The last staged state, if this is `async_save` writing it.

        Its memory is free after that, although the planner and torch's thread still refer to it.
        """
        if (staged := self._staged) is None or staged.thread == threading.get_ident():
            return None
        values = leaves(getattr(planner, "state_dict", None))
        ours = staged.snapshot.in_use and any(id(value) in staged.ids for _, value in values)
        return staged if ours else None

    async def _commit(self, folder: Step, metadata: Any, results: list[list[Any]]) -> None:
        stored: dict[str, list[Any]] = {}
        errors, files = [], set()
        for rank, own in enumerate(results):
            for index, part in ((each.index, part) for each in own for part in each.storage_data):
                if isinstance(part, _Failed):
                    part.error.add_note(f"while rank {rank} wrote to {folder.label}")
                    errors.append(part.error)
                    files.update(part.files)
                    continue
                stored.setdefault(index.fqn, []).append(part)
                if not isinstance(part, bytes):
                    files.add((part if isinstance(part, Tile) else part.tile).file)

        async def commit(transfer: Transfer) -> None:
            try:
                if errors:
                    raise errors[0]
                manifest = await _manifest(metadata, stored)
                await transfer.proactor.offload(manifest.check)
            except BaseException:
                await folder.discard(transfer.proactor, files)
                raise
            await commit_step(transfer, folder, manifest, self._keep)

        async with self._operation("bytes_written") as operation:
            await operation.run(folder.place, commit)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Commits the checkpoint, on the coordinator, and removes the files of the old one."""
        block_on(self._commit, self._folder, metadata, results)

    async def _copies(self, tensors: Mapping[int, Any]) -> dict[int, Operand]:
        arrays = {key: operand_of(each, "a tensor of the state") for key, each in tensors.items()}
        distinct = {each.memory: each for each in arrays.values()}
        if self._snapshot.in_use:  # the last save is still being written
            self._snapshot = Snapshot(lent=True)
        async with self._operation("bytes_copied") as operation:
            await operation.locate(distinct.values())
            copies = await self._snapshot.take(operation, distinct)
        return {key: copies[each.memory] for key, each in arrays.items()}

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy of the state on the host, taken on all cores. A GPU's goes to pinned memory."""
        torch, sharded = import_torch(), import_torch("torch.distributed.tensor").DTensor
        given = {id(value): value for _, value in leaves(state_dict)}
        local = {key: getattr(value, "_local_tensor", value) for key, value in given.items()}
        local = {key: each for key, each in local.items() if isinstance(each, torch.Tensor)}
        plain = (torch.Tensor, torch.nn.Parameter)
        local = {k: v for k, v in local.items() if type(v) in plain and is_addressable(v)}
        taken = block_on(self._copies, {key: each for key, each in local.items() if each.numel()})
        copies = {}
        for key, each in local.items():
            if key in taken:
                flat = torch.from_numpy(taken[key].array.reshape(-1).view(_BYTE))
                copies[key] = flat.view(each.dtype).reshape(each.shape)
            else:
                copies[key] = torch.empty(each.shape, dtype=each.dtype)
            if isinstance(given[key], sharded):
                copies[key] = sharded(copies[key], given[key]._spec, requires_grad=False)
        ids = frozenset(id(copies[key]) for key in taken)
        self._staged = _Staged(self._snapshot, threading.get_ident(), ids)
        return copy.deepcopy(state_dict, copies)

    @property
    def should_synchronize_after_execute(self) -> bool:
        """False, since the copy is complete when `stage` returns."""
        return False

    def synchronize_staging(self) -> None:
        """There is nothing to wait for."""

    def close(self) -> None:
        """Free the staging buffers."""
        self._snapshot, self._staged = Snapshot(lent=True), None
