"""Writes a checkpoint as shards or as one file, so that its folder always holds one whole version.

The index decides which files are the checkpoint. Shards never overwrite files that may be in use:
they get other names until the new index is in place, and only then take the usual ones.
"""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from .._core import TensorSpec, view_of
from .._engine import Transfer
from .._formats import Encoder, Format, WriteOptions, encode_index, shard_names, split_shards
from .._io import Opener, Sink
from .._runtime import Place, wait_shielded
from .folders import Folder
from .output import FileOutput, Items, Output, declare


class SingleOutput(FileOutput):
    """A checkpoint's single file, which takes the place of its index and shards, if it has any."""

    def __init__(
        self,
        folder: Folder,
        format: Format,
        encode: Callable[[Sequence[TensorSpec] | None, bool], Encoder],
        *,
        write_behind: bool,
        durable: bool,
    ) -> None:
        opener = Opener(folder.open_single, Place.LANE)
        super().__init__(opener, format, encode, write_behind=write_behind, durable=durable)
        self._folder = folder
        self._indexes: list[str] = []

    async def prepare(self, transfer: Transfer) -> None:
        await super().prepare(transfer)
        if self.private or self.local:  # not a FIFO
            self._indexes = await self._folder.superseded_indexes()

    async def commit(self) -> None:
        if self._indexes:
            await wait_shielded(self._folder.proactor.start_lane(self._commit))
        else:
            await super().commit()

    async def _commit(self) -> None:
        await super().commit()
        await self._folder.remove_entries(self._indexes)
        with suppress(OSError):  # the rest is tidying
            await self._folder.remove_shards(())

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            await self._folder.aclose()


class ShardedOutput(Output):
    private = local = True

    def __init__(
        self,
        folder: Folder,
        format: Format,
        options: WriteOptions,
        max_bytes: int,
        *,
        write_behind: bool,
        durable: bool,
    ) -> None:
        self.label = folder.label
        self._folder = folder
        self._format = format
        # transformers refuses shards whose metadata does not name a framework.
        self._options = replace(options, metadata={"format": "pt", **options.metadata})
        self._max_bytes = max_bytes
        self._write_behind = write_behind
        self._durable = durable
        self._number = -1
        self._current: FileOutput | None = None
        self._index: Sink | None = None

    def _split(self, specs: Sequence[TensorSpec] | None, any_order: bool) -> None:
        self._groups = split_shards(self._format.declared(specs), self._max_bytes)
        self._encoders = [
            self._format.encoder(group, self._options, any_order=any_order)
            for group in self._groups
        ]
        self.order = [spec for encoder in self._encoders for spec in encoder.order or ()]
        self._shard_of = {spec.name: i for i, group in enumerate(self._groups) for spec in group}

    async def open(
        self, transfer: Transfer, specs: Sequence[TensorSpec] | None, *, any_order: bool
    ) -> None:
        folder = self._folder
        await declare(
            transfer.proactor, self._format, specs, partial(self._split, specs, any_order)
        )
        self._usual = shard_names(folder.stem, len(self._groups))
        self._names = await folder.begin_shards(transfer.proactor, len(self._groups))
        self.local = folder.local

    async def start(self, transfer: Transfer, items: Items | None = None) -> None:
        self._all_at_hand = items is not None

    async def _turn_to(self, transfer: Transfer, number: int, items: Items) -> FileOutput:
        if self._current is None or number != self._number:
            await self._finish_shard(transfer)
            self._number = number
            self._current = FileOutput(
                self._folder.create(self._names[number]),
                self._format,
                lambda *_: self._encoders[number],
                write_behind=self._write_behind,
            )
            await self._current.open(transfer, None, any_order=False)
            await self._current.start(transfer, items if self._all_at_hand else None)
        return self._current

    async def _finish_shard(self, transfer: Transfer) -> None:
        if self._current is not None:
            await self._current.prepare(transfer)
            await self._current.commit()
            await self._current.aclose()
            self._current = None

    async def write(self, transfer: Transfer, items: Items) -> None:
        try:
            for number, group in groupby(items, key=lambda item: self._shard_of[item[0].name]):
                own = list(group)
                await (await self._turn_to(transfer, number, own)).write(transfer, own)
        except BaseException:
            self.intact = False
            raise

    def head(self, spec: TensorSpec) -> bytes | None:
        if self._current is None or self._shard_of[spec.name] != self._number:
            return None
        return self._current.head(spec)

    def write_now(self, record: list[memoryview]) -> int:
        assert self._current is not None
        return self._current.write_now(record)

    async def write_rest(self, rest: list[memoryview]) -> None:
        assert self._current is not None
        try:
            await self._current.write_rest(rest)
        finally:
            self.intact = self.intact and self._current.intact

    async def flush(self) -> None:
        self._check_flushable()
        if self._current is not None:
            try:
                await self._current.flush()
            finally:
                self.intact = self.intact and self._current.intact

    def _encoded_index(self, names: Sequence[str]) -> bytes:
        return encode_index(dict(zip(names, self._groups, strict=True)))

    async def _write_index(self, names: Sequence[str]) -> None:
        proactor = self._folder.proactor
        data = await proactor.offload(self._encoded_index, names)
        self._index = await self._folder.create(self._folder.index_name).open(proactor)
        await self._index.write([view_of(data)])
        await self._index.prepare()

    async def prepare(self, transfer: Transfer) -> None:
        if not self._shard_of:
            await self._turn_to(transfer, 0, [])
        await self._finish_shard(transfer)
        await self._folder.confirm(self._names)
        await self._write_index(self._names)

    async def commit(self) -> None:
        await wait_shielded(self._folder.proactor.start_lane(self._commit))

    async def _publish(self, names: Sequence[str]) -> None:
        assert self._index is not None
        self._folder.keep(names)  # a commit that fails may have happened all the same
        await self._index.commit()
        await self._index.aclose()

    async def _commit(self) -> None:
        await self._publish(self._names)
        await self._folder.remove_entries(self._folder.other_entries())
        with suppress(OSError):  # the checkpoint is whole already; the rest is tidying
            if self._names != self._usual and await self._folder.link(self._names, self._usual):
                await self._write_index(self._usual)
                await self._publish(self._usual)
                self._names = self._usual
            await self._folder.remove_shards(self._names)

    async def aclose(self) -> None:
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self._folder.aclose)
            if self._index is not None:
                steps.push_async_callback(self._index.aclose)
            if self._current is not None:
                steps.push_async_callback(self._current.aclose)
