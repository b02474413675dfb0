"""Writes a sharded checkpoint, so that at every moment its folder holds one whole version.

The index decides which files are the checkpoint. Shards never overwrite files that may be in use:
they get other names until the new index is in place, and only then take the usual ones.
"""

from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import groupby

from .._core.spec import TensorSpec
from .._formats import SAFETENSORS
from .._formats.base import Options
from .._formats.shards import encode_index, shard_names, split
from .._runtime.tasks import complete, join
from .._streams.base import Sink
from .._streams.folders import Folder
from .context import Transfer
from .output import FileOutput, Items


class ShardedOutput:
    """Making one blocks."""

    private = local = True

    def __init__(
        self,
        folder: Folder,
        specs: Sequence[TensorSpec] | None,
        options: Options,
        max_bytes: int,
        *,
        any_order: bool,
    ) -> None:
        # transformers refuses shards whose metadata does not name a framework.
        options = replace(options, metadata={"format": "pt", **options.metadata})
        self._groups = split(SAFETENSORS.declared(specs), max_bytes)
        self._encoders = [
            SAFETENSORS.encoder(g, options, any_order=any_order) for g in self._groups
        ]
        self.order: Sequence[TensorSpec] | None = [
            spec for encoder in self._encoders for spec in encoder.order or ()
        ]
        self.label = folder.label
        self.intact = True
        self._folder = folder
        self._shard_of = {spec.name: i for i, group in enumerate(self._groups) for spec in group}
        self._number = -1
        self._current: FileOutput | None = None
        self._index: Sink | None = None

    async def open(self, transfer: Transfer) -> None:
        folder = self._folder
        self._usual = self._names = shard_names(folder.stem, len(self._groups))
        if await folder.prepare(transfer.proactor, self._usual):
            self._names = shard_names(folder.stem, len(self._groups), folder.new_tag())
        self.local = folder.local

    async def start(self, transfer: Transfer, items: Items | None = None) -> None:
        self._all_at_hand = items is not None

    async def _turn_to(self, transfer: Transfer, number: int, items: Items) -> FileOutput:
        if self._current is None or number != self._number:
            await self._finish_shard(transfer)
            self._number = number
            self._current = FileOutput(
                self._folder.create(self._names[number]), self._encoders[number]
            )
            await self._current.open(transfer)
            await self._current.start(transfer, items if self._all_at_hand else None)
        return self._current

    async def _finish_shard(self, transfer: Transfer) -> None:
        if self._current is not None:
            await self._current.finish(transfer)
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

    def write_now(self, record: bytes) -> int:
        assert self._current is not None
        return self._current.write_now(record)

    async def write_rest(self, record: bytes, start: int) -> None:
        assert self._current is not None
        try:
            await self._current.write_rest(record, start)
        finally:
            self.intact = self.intact and self._current.intact

    async def flush(self) -> None:
        if self._current is not None:
            try:
                await self._current.flush()
            finally:
                self.intact = self.intact and self._current.intact

    def _encoded_index(self, names: Sequence[str]) -> bytes:
        return encode_index(dict(zip(names, self._groups, strict=True)))

    async def _write_index(self, names: Sequence[str]) -> None:
        proactor = self._folder.proactor
        data = await join(proactor.workers.submit(self._encoded_index, names))
        self._index = await self._folder.create(self._folder.index_name).open(proactor)
        await self._index.write([memoryview(data)])
        await self._index.flush()

    async def finish(self, transfer: Transfer) -> None:
        if not self._shard_of:
            await self._turn_to(transfer, 0, [])
        await self._finish_shard(transfer)
        await self._write_index(self._names)

    async def commit(self) -> None:
        await complete(self._folder.proactor.spawn(self._commit))

    async def _publish(self, names: Sequence[str]) -> None:
        assert self._index is not None
        self._folder.keep(names)  # a commit that fails may have happened all the same
        await self._index.commit()
        await self._index.aclose()

    async def _commit(self) -> None:
        await self._publish(self._names)
        with suppress(OSError):  # the checkpoint is whole already; the rest is tidying
            if self._names != self._usual and await self._folder.link(self._names, self._usual):
                await self._write_index(self._usual)
                await self._publish(self._usual)
                self._names = self._usual
            await self._folder.remove_others(self._names)

    async def aclose(self) -> None:
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self._folder.aclose)
            if self._index is not None:
                steps.push_async_callback(self._index.aclose)
            if self._current is not None:
                steps.push_async_callback(self._current.aclose)
