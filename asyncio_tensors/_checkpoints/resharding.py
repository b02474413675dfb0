"""The storage reader for torch.distributed.checkpoint: each rank reads the boxes that it holds."""

import io
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._api import ProactorPool
from .._core import (
    FormatError,
    Limits,
    Overflow,
    SourceChangedError,
    checked_overflow,
    packed_type,
    quote,
)
from .._devices import Operand
from .._engine import Transfer, box_at, copy_values
from .._formats import Manifest, Tiled
from .._reading import Leaf, Tiles, decode_state
from .._runtime import Place, block_on
from .state import leaves
from .steps import Step
from .storage import BATCH_BYTES, Storage, done, import_torch, is_addressable
from .tensors import operand_of, torch_dtype

T = TypeVar("T")

_GLOBAL = re.compile(r"GLOBAL ([\w.]{1,200})")


class StorageReader(Storage):
    """A `storage_reader` for `torch.distributed.checkpoint.load`, on any number of ranks.

    Each rank reads and verifies only the tiles that it needs. It also reads the tensors of a step
    that `Checkpoints` wrote.

    Args:
        folder: The checkpoint's own folder, or a bucket's URL.
        trust: torch pickles the values that are not tensors. By default, only those are loaded that
            `torch.load(weights_only=True)` accepts. With True, the checkpoint can run any code.
        overflow: As for `load`, where a tensor is loaded into another dtype.
        storage_options, limits, pool: As for `load`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        trust: bool = False,
        overflow: Overflow = "error",
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(folder, storage_options, limits, pool)
        if not isinstance(trust, bool):
            raise TypeError(f"trust must be a bool, not {type(trust).__name__}")
        self._trust, self._overflow = trust, checked_overflow(overflow)

    async def _read_manifest(self, step: Step) -> Manifest:
        async with self._operation("bytes_read") as operation:
            return await operation.run(step.place, step.read_manifest)

    def read_metadata(self) -> Any:  # further parameters would promise metadata for each rank
        """torch's description of the checkpoint, in which each tile is a chunk."""
        torch, kinds = import_torch(), import_torch("torch.distributed.checkpoint.metadata")
        manifest = self._manifest = block_on(self._read_manifest, self._folder)
        found = dict(leaves(decode_state(manifest.state)))
        if manifest.dcp is None:
            paths = {".".join(map(str, p)): p for p, v in found.items() if isinstance(v, Leaf)}
            extra: Any = {"paths": paths, "planner_data": paths, "version": None}
        else:
            extra = decode_state(manifest.dcp)
        # Each value's bytes, its tensor, or the tensors that hold its pickled chunks.
        self._values: dict[str, Any] = {}
        described = {}
        for fqn, path in extra["paths"].items():
            if about := extra.get("pickled", {}).get(fqn):
                kind, shape, chunks = (
                    vars(torch).get(about["dtype"]),
                    about["shape"],
                    about["chunks"],
                )
                names = (found[*path, number].tensor for number in range(len(chunks)))
                self._values[fqn] = [manifest.tensors[name] for name in names]
            elif isinstance(found[path], Leaf):
                layout, tiles = self._values[fqn] = manifest.tensors[found[path].tensor]
                kind, shape = torch_dtype(torch, layout.dtype), layout.shape
                chunks = [(tile.start, tile.shape) for tile in tiles]
            else:
                self._values[fqn], described[fqn] = found[path], kinds.BytesStorageMetadata()
                continue
            described[fqn] = kinds.TensorStorageMetadata(
                kinds.TensorProperties(kind if isinstance(kind, torch.dtype) else None),
                torch.Size(shape),
                [kinds.ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in chunks],
            )
        metadata = kinds.Metadata(described, extra["planner_data"])
        metadata.version = extra["version"]  # an older torch has no such field
        return metadata

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up."""

    def prepare_local_plan(self, plan: Any) -> Any:
        """Notes which save this rank has found."""
        manifest = self._manifest
        return replace(plan, storage_data=(manifest.commit, min(manifest.files, default="")))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Checks that all ranks have found the same save."""
        if len({plan.storage_data for plan in plans}) > 1:
            raise SourceChangedError(f"{self._folder.label} was replaced while the ranks opened it")
        return plans

    def _unpickled(self, fqn: str, data: bytes) -> Any:
        try:
            if not self._trust and not data.startswith(b"PK\3\4"):
                raise ValueError("it is not the zip file that torch.save writes")
            place = "cpu" if isinstance(self._values[fqn], list) else None
            return import_torch().load(io.BytesIO(data), place, weights_only=not self._trust)
        except Exception as error:
            if self._trust:
                raise
            named = _GLOBAL.search(str(error))
            why = f"needs {quote(named[1])}" if named else "is more than plain values and tensors"
            raise FormatError(
                f"{self._folder.label}: the pickle of {quote(fqn)} {why}, and could run any code. "
                "Allow its types with torch.serialization.add_safe_globals, or pass trust=True"
            ) from error

    def _for_planner(self, fqn: str, data: bytes) -> io.BytesIO:
        """The planner unpickles anything, so it gets a new pickle of what was safe to load."""
        if self._trust:
            return io.BytesIO(data)
        import_torch().save(self._unpickled(fqn, data), file := io.BytesIO())
        file.seek(0)
        return file

    async def _with_tiles(
        self,
        tensors: Sequence[Tiled],
        outs: Sequence[Operand],
        work: Callable[[Tiles, Transfer], Awaitable[T]],
    ) -> T:
        folder = self._folder

        async def read(transfer: Transfer) -> T:
            async with AsyncExitStack() as cleanup:
                source = await folder.manifest.open(transfer.proactor)
                cleanup.push_async_callback(source.aclose)
                return await work(await Tiles.open(transfer, source, tensors, cleanup), transfer)

        async with self._operation("bytes_read", self._overflow) as operation:
            await operation.locate(outs)
            return await operation.run(folder.place, read)

    async def _read(self, items: Sequence[tuple[Any, Any]]) -> None:
        wanted, tensors = [], []
        for item, tensor in items:
            layout, tiles = self._values[fqn := item.storage_index.fqn]
            out = operand_of(tensor, item.dest_index.fqn, writable=True, cast=True)
            if packed_type(out.dtype) != packed_type(layout.dtype):
                stored = packed_type(layout.dtype) or layout.dtype
                why = f"tensor {quote(fqn)} is {stored}, which cannot be cast to {tensor.dtype}"
                raise TypeError(f"{self._folder.label}: {why}")
            tensors.append(Tiled(layout, (tile := tiles[item.storage_index.index],)))
            wanted.append((tile, box_at(item.storage_offsets, item.lengths), out))
        outs = [out for _, _, out in wanted]
        await self._with_tiles(tensors, outs, partial(Tiles.read, wanted=wanted))

    def _read_tiles(self, items: Sequence[Any], planner: Any) -> None:
        """What the engine cannot address is read into a plain tensor, which torch copies to it."""
        torch, nbytes = import_torch(), 0
        batch: list[tuple[Any, Any, Any]] = []
        for number, item in enumerate(items, 1):
            plain = target = planner.resolve_tensor(item).detach()
            if not is_addressable(target):
                plain = torch.empty(target.shape, dtype=target.dtype, device="cpu")
                nbytes += plain.nbytes
            batch.append((item, plain, target))
            if nbytes >= BATCH_BYTES or number == len(items):
                block_on(self._read, [each[:2] for each in batch])
                for item, plain, target in batch:
                    if plain is not target:
                        target.copy_(plain)
                    planner.commit_tensor(item, target)
                batch, nbytes = [], 0

    async def _cast(self, fqn: str, value: Any, kind: Any) -> Any:
        torch = import_torch()
        plain = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        plain.copy_(value)
        result = torch.empty(value.shape, dtype=kind, device="cpu")
        into = operand_of(result, fqn, writable=True, cast=True)
        copy = partial(copy_values, label=self._folder.label, name=fqn)
        async with self._operation("bytes_copied", self._overflow) as operation:
            await operation.run(Place.LANE, copy, into, operand_of(plain, fqn))
        return result

    def _read_pickled(self, item: Any, planner: Any) -> None:
        """A chunk of a tensor that only torch can take apart, as its own reader does it."""
        tensor = self._values[fqn := item.storage_index.fqn][item.storage_index.index]
        read = partial(Tiles.read_one, tile=tensor.tiles[0])
        value = self._unpickled(fqn, block_on(self._with_tiles, [tensor], [], read).tobytes())
        for axis, (start, size) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            value = value if size == value.shape[axis] else value.narrow(axis, start, size)
        target = planner.resolve_tensor(item).detach()
        if value.dtype != target.dtype:
            value = block_on(self._cast, fqn, value, target.dtype)
        target.copy_(value)
        planner.commit_tensor(item, target)

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fills this rank's tensors in place, casting where their dtypes differ."""
        values, tiled, pickled = [], list[Any](), list[Any]()
        for item in plan.items:
            if isinstance(value := self._values[fqn := item.storage_index.fqn], bytes):
                values.append((item, self._for_planner(fqn, value)))
            elif all(item.lengths):
                (tiled if isinstance(value, Tiled) else pickled).append(item)
        for item in pickled:
            self._read_pickled(item, planner)
        for item, file in values:
            planner.load_bytes(item, file)
        self._read_tiles(tiled, planner)
        return done(None)
