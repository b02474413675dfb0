"""Writes a checkpoint as shards or as one file, so that its folder always holds one whole version.

The index decides which files are the checkpoint. Shards never overwrite files that may be in use:
they get other names until the new index is in place, and only then take the usual ones.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from .._core import TensorSpec, view_of
from .._engine import Transfer
from .._formats import Format, WriteOptions, encode_index, shard_names
from .._io import Opener
from .._runtime import wait_shielded
from .output import Items, Output, declare
from .replacing import Replacement


def _split_shards(specs: Sequence[TensorSpec], max_bytes: int) -> list[list[TensorSpec]]:
    """Keeps the order. A tensor that is larger than `max_bytes` has a shard to itself."""
    groups: list[list[TensorSpec]] = [[]]
    size = 0
    for spec in specs:
        if groups[-1] and size + spec.nbytes > max_bytes:
            groups.append([])
            size = 0
        groups[-1].append(spec)
        size += spec.nbytes
    return groups


class CheckpointOutput(Output):
    """A checkpoint's single file, which takes the place of its index and shards, if it has any."""

    def __init__(
        self, save: Replacement, format: Format, options: WriteOptions, **how: bool
    ) -> None:
        super().__init__(Opener(save.open_single, save.folder.place), format, options, **how)
        self._save = save
        self._superseded: list[str] = []

    async def prepare(self, transfer: Transfer) -> None:
        await super().prepare(transfer)
        if self.private or self.local:  # not a FIFO
            self._superseded = await self._save.superseded_indexes()

    async def commit(self) -> None:
        if self._superseded:
            await wait_shielded(self._save.proactor.start_lane(self._commit))
        else:
            await super().commit()

    async def _commit(self) -> None:
        await self._publish()
        try:
            await self._save.remove_entries(self._superseded)
        except OSError as error:
            label = self._save.label
            error.add_note(f"{label} is saved, but its folder may still give the old weights")
            raise
        with suppress(OSError):  # the checkpoint is whole already
            await self._tidy()

    async def _publish(self) -> None:
        await super().commit()

    async def _tidy(self) -> None:
        await self._save.remove_shards(())

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            await self._save.aclose()


class ShardedOutput(CheckpointOutput):
    """Its file is each shard in turn, and then the index."""

    private = True
    _number = -1

    def __init__(
        self, save: Replacement, format: Format, options: WriteOptions, max_bytes: int, **how: bool
    ) -> None:
        # transformers refuses shards whose metadata does not name a framework.
        options = replace(options, metadata={"format": "pt", **options.metadata})
        super().__init__(save, format, options, **how)
        self.label, self.local, self._max_bytes = save.label, save.folder.local, max_bytes

    def _split(self, specs: Sequence[TensorSpec] | None, any_order: bool) -> None:
        self._groups = _split_shards(self._format.declared(specs), self._max_bytes)
        self._encoders = [
            self._format.encoder(group, self._options, any_order=any_order)
            for group in self._groups
        ]
        self.order = [spec for encoder in self._encoders for spec in encoder.order or ()]
        self._shard_of = {spec.name: i for i, group in enumerate(self._groups) for spec in group}

    async def open(
        self, transfer: Transfer, specs: Sequence[TensorSpec] | None, *, any_order: bool
    ) -> None:
        proactor = transfer.proactor
        await declare(proactor, self._format, specs, partial(self._split, specs, any_order))
        self._names = await self._save.begin_shards(proactor, len(self._groups))

    async def start(self, transfer: Transfer, items: Items | None = None) -> None:
        self._all_at_hand = items is not None

    async def _turn_to(self, transfer: Transfer, number: int, items: Items) -> None:
        if number != self._number:
            await self._finish_shard(transfer)
            await self._open_file(self._save.create(self._names[number]), transfer.proactor)
            self._number, self._encoder = number, self._encoders[number]
            await super().start(transfer, items if self._all_at_hand else None)

    async def _finish_shard(self, transfer: Transfer) -> None:
        if self._sink is not None:
            await Output.prepare(self, transfer)
            await self._commit_file()

    async def _commit_file(self) -> None:
        await self._opened.inner.commit()
        await self._opened.aclose()
        self._sink = None

    async def write(self, transfer: Transfer, items: Items) -> None:
        try:
            for number, group in groupby(items, key=lambda item: self._shard_of[item[0].name]):
                await self._turn_to(transfer, number, own := list(group))
                await super().write(transfer, own)
        except BaseException:
            self.intact = False
            raise

    def head(self, spec: TensorSpec, *, fortran: bool = False) -> bytes | None:
        in_this_shard = self._shard_of[spec.name] == self._number
        return super().head(spec, fortran=fortran) if in_this_shard else None

    async def _write_index(self) -> None:
        save, shards = self._save, dict(zip(self._names, self._groups, strict=True))
        data = await save.proactor.offload(encode_index, shards)
        index = await self._open_file(save.create(save.index_name), save.proactor)
        await index.write([view_of(data)])
        await index.prepare()

    async def prepare(self, transfer: Transfer) -> None:
        if not self._shard_of:
            await self._turn_to(transfer, 0, [])
        await self._finish_shard(transfer)
        await self._save.confirm(self._names)
        await self._write_index()
        self._superseded = self._save.other_entries()

    async def _publish(self) -> None:
        self._save.keep(self._names)  # a commit that fails may have happened all the same
        await self._commit_file()

    async def _tidy(self) -> None:
        usual = shard_names(self._save.stem, len(self._names))
        if self._names != usual and await self._save.link(self._names, usual):
            self._names = usual
            await self._write_index()
            await self._publish()
        await self._save.remove_shards(self._names)
