"""The storage reader for torch.distributed.checkpoint: each rank reads the boxes that it holds."""

import io
import os
import re
import zipfile
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .._api import ProactorPool
from .._core import (
    ChecksumError,
    FormatError,
    Limits,
    Overflow,
    Shape,
    SourceChangedError,
    checked_overflow,
    packed_type,
    quote,
)
from .._devices import Operand
from .._engine import Cursor, Transfer, box_at, copy_values
from .._formats import DCP_METADATA, DcpMetadata, Manifest, Tiled, refuse_distributed
from .._io import Source
from .._reading import Chunks, Leaf, Tiles, decode_state, read_json, source_opener
from .._runtime import Place, block_on
from .state import leaves
from .steps import Step
from .storage import BATCH_BYTES, Storage, done, import_torch, is_addressable
from .tensors import operand_of, torch_dtype

T = TypeVar("T")

_GLOBAL = re.compile(r"GLOBAL ([\w.]{1,200})")
_ZIP = b"PK\3\4"
_CHECKED_BYTES = 1 << 20

_Described: TypeAlias = tuple[Any, Shape, list[tuple[Shape, Shape]]]
"""A tensor's dtype, its shape, and each chunk's start and shape."""


class _Stock(NamedTuple):
    """What torch's own writer saved, and the `_version` of its metadata's file."""

    metadata: DcpMetadata
    version: object


def _version(source: Source) -> object:
    status = source.status
    return source.size, source.modified, status and (status.st_ino, status.st_mtime_ns)


def _boxes(tensor: Tiled) -> list[tuple[Shape, Shape]]:
    return [(tile.start, tile.shape) for tile in tensor.tiles]


def _check_zip(data: bytes) -> None:
    """`torch.load` does not check the CRCs. A CRC of 0 may mean none."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                while member.CRC and file.read(_CHECKED_BYTES):
                    pass


class StorageReader(Storage):
    """A `storage_reader` for `torch.distributed.checkpoint.load`, on any number of ranks.

    Each rank reads and verifies only the tiles that it needs. It also reads the tensors of a step
    that `Checkpoints` wrote, and a folder of torch's own `FileSystemWriter`.

    Args:
        folder: The checkpoint's own folder, or a bucket's URL.
        trust: torch pickles the values that are not tensors, and tensors such as wrapper
            subclasses. By default, only those are loaded that `torch.load(weights_only=True)`
            accepts; `torch.serialization.add_safe_globals` allows more. With True, the checkpoint
            can run any code.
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

    @staticmethod
    async def _open_metadata(step: Step, transfer: Transfer) -> Source:
        opener = source_opener(step.folder.at(DCP_METADATA), step.folder.access)
        return await opener.open(transfer.proactor)

    async def _read_manifest(self, step: Step) -> Manifest | _Stock:
        async def read(transfer: Transfer) -> Manifest | _Stock:
            try:
                return await step.read_manifest(transfer)
            except (FileNotFoundError, PermissionError) as error:  # as a bucket may say it
                try:
                    source = await self._open_metadata(step, transfer)
                except (FileNotFoundError, PermissionError):
                    with suppress(OSError):
                        refuse_distributed(await step.folder.names(transfer.proactor), step.label)
                    raise error from None
            async with aclosing(source):
                found = await read_json(transfer, Cursor(source, transfer.pool), DcpMetadata.parse)
                return _Stock(found, _version(source))

        async with self._operation("bytes_read") as operation:
            return await operation.run(step.place, read)

    def _of_step(self, manifest: Manifest, extra: Any) -> Iterator[tuple[str, _Described | None]]:
        torch, found = import_torch(), dict(leaves(decode_state(manifest.state)))
        if manifest.dcp is None:
            paths = {".".join(map(str, p)): p for p, v in found.items() if isinstance(v, Leaf)}
            extra |= {"paths": paths, "planner_data": paths}
        else:
            extra |= decode_state(manifest.dcp)
        for fqn, path in extra["paths"].items():
            if about := extra.get("pickled", {}).get(fqn):
                names = (found[*path, number].tensor for number in range(len(about["chunks"])))
                self._values[fqn] = [manifest.tensors[name] for name in names]
                yield fqn, (vars(torch).get(about["dtype"]), about["shape"], about["chunks"])
            elif isinstance(found[path], Leaf):
                own = self._values[fqn] = manifest.tensors[found[path].tensor]
                yield fqn, (torch_dtype(torch, own.layout.dtype), own.layout.shape, _boxes(own))
            else:
                self._values[fqn] = found[path]
                yield fqn, None

    def _of_stock(self, found: DcpMetadata, extra: Any) -> Iterator[tuple[str, _Described | None]]:
        extra |= {"planner_data": found.paths, "version": found.version}
        for fqn, item in found.items.items():
            (layout, tiles), chunks = item.tensor, _boxes(item.tensor)
            if item.error:  # one chunk for all of it, so that whoever wants any part is told
                self._values[fqn] = FormatError(f"{self._folder.label}: {quote(fqn)} {item.error}")
                chunks = [((0,) * len(layout.shape), layout.shape)]
            elif item.is_plain:
                self._values[fqn] = item.tensor
            else:
                self._values[fqn] = [Tiled(layout, (tile,)) for tile in tiles]
            if item.kind is None:
                yield fqn, None
            else:
                yield fqn, (vars(import_torch()).get(item.kind), layout.shape, chunks)

    def read_metadata(self) -> Any:  # further parameters would promise metadata for each rank
        """torch's description of the checkpoint, in which each tile is a chunk."""
        torch, kinds = import_torch(), import_torch("torch.distributed.checkpoint.metadata")
        saved = self._saved = block_on(self._read_manifest, self._folder)
        # Each value's bytes, its tensor, the tensors that hold its pickles, or else its error.
        self._values: dict[str, Any] = {}
        described, extra = {}, {"version": None}
        if isinstance(saved, Manifest):
            listed = self._of_step(saved, extra)
        else:
            listed = self._of_stock(saved.metadata, extra)
        for fqn, about in listed:
            if about is None:
                described[fqn] = kinds.BytesStorageMetadata()
                continue
            kind, shape, chunks = about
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
        if isinstance(saved := self._saved, _Stock):
            return replace(plan, storage_data=saved.metadata.crc)
        return replace(plan, storage_data=(saved.commit, min(saved.files, default="")))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Checks that all ranks have found the same save."""
        if len({plan.storage_data for plan in plans}) > 1:
            raise SourceChangedError(f"{self._folder.label} was replaced while the ranks opened it")
        return plans

    def _unpickled(self, fqn: str, data: bytes, place: str | None = None) -> Any:
        try:
            if not self._trust and not data.startswith(_ZIP):
                raise ValueError("it is not the zip file that torch.save writes")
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
        folder, saved = self._folder, self._saved

        async def read(transfer: Transfer) -> T:
            async with AsyncExitStack() as cleanup:
                if isinstance(saved, Manifest):
                    source = await folder.manifest.open(transfer.proactor)
                    cleanup.push_async_callback(source.aclose)
                    tiles = await Tiles.open(transfer, source, tensors, cleanup)
                else:
                    source = await self._open_metadata(folder, transfer)
                    cleanup.push_async_callback(source.aclose)
                    if _version(source) != saved.version:  # a new save has files of the same names
                        raise SourceChangedError(f"{folder.label} was replaced during the load")
                    tiles = await Chunks.of(transfer, source, saved.metadata, tensors, cleanup)
                return await work(tiles, transfer)

        async with self._operation("bytes_read", self._overflow) as operation:
            await operation.locate(outs)
            return await operation.run(folder.place, read)

    async def _read(self, items: Sequence[tuple[Any, Any]]) -> list[bool]:
        """Whether each was read. Only its header shows that a chunk of torch's own is opaque."""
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

        async def read(tiles: Tiles, transfer: Transfer) -> list[bool]:
            await tiles.locate(transfer, tensors)
            await tiles.read(transfer, [each for each in wanted if each[0] not in tiles.opaque])
            return [tile not in tiles.opaque for tile, _, _ in wanted]

        return await self._with_tiles(tensors, [out for _, _, out in wanted], read)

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
                were_read = block_on(self._read, [each[:2] for each in batch])
                for (item, plain, target), was_read in zip(batch, were_read, strict=True):
                    if not was_read:
                        self._read_pickled(item, target)
                    elif plain is not target:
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

    def _pickles(self, items: Sequence[Any]) -> list[bytes]:
        """What `torch.save` wrote for each of these values or chunks."""
        tensors = []
        for item in items:
            value, number = self._values[item.storage_index.fqn], item.storage_index.index or 0
            tiled = isinstance(value, Tiled)
            tensors.append(Tiled(value.layout, (value.tiles[number],)) if tiled else value[number])

        async def read(tiles: Tiles, transfer: Transfer) -> list[bytes]:
            return await tiles.pickles(transfer, [each.tiles[0] for each in tensors])

        found = block_on(self._with_tiles, tensors, [], read) if items else []
        for item, data in zip(items, found, strict=True):
            try:
                if isinstance(self._saved, _Stock) and data.startswith(_ZIP):
                    _check_zip(data)
            except Exception as error:  # zipfile has no class for all that damage can raise
                what = f"{quote(item.storage_index.fqn)} is damaged: {quote(str(error))}"
                raise ChecksumError(f"{self._folder.label}: {what}") from None
        return found

    def _read_pickled(self, item: Any, target: Any) -> None:
        """A chunk of a tensor that only torch can take apart, as its own reader does it."""
        fqn, [data] = item.storage_index.fqn, self._pickles([item])
        value = self._unpickled(fqn, data, "cpu")
        for axis, (start, size) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            value = value if size == value.shape[axis] else value.narrow(axis, start, size)
        if value.shape != target.shape:
            shapes = f"{tuple(value.shape)}, expected {tuple(target.shape)}"
            raise FormatError(f"{self._folder.label}: a chunk of {quote(fqn)} is {shapes}")
        if value.dtype != target.dtype:
            value = block_on(self._cast, fqn, value, target.dtype)
        target.copy_(value)

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fills this rank's tensors in place, casting where their dtypes differ."""
        held, stored, tiled, pickled = [], [], list[Any](), list[Any]()
        for item in plan.items:
            if isinstance(value := self._values[item.storage_index.fqn], FormatError):
                raise value
            if isinstance(value, bytes):
                held.append((item, value))
            elif item.type.name == "BYTE_IO":
                stored.append(item)
            elif all(item.lengths):
                (tiled if isinstance(value, Tiled) else pickled).append(item)
        held += zip(stored, self._pickles(stored), strict=True)
        values = [(item, self._for_planner(item.storage_index.fqn, data)) for item, data in held]
        for item in pickled:
            self._read_pickled(item, target := planner.resolve_tensor(item).detach())
            planner.commit_tensor(item, target)
        for item, file in values:
            planner.load_bytes(item, file)
        self._read_tiles(tiled, planner)
        return done(None)
