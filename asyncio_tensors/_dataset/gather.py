"""Fills batches with their rows: the core gathers those that lie plainly in local files, and the
others are picked by segment."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from .._core import Array, HostArray, LimitError, SourceChangedError
from .._engine import Transfer
from .._io import CONNECTIONS, file_allowance
from .._native import Gather, RowOrder, RowTarget
from .._runtime import (
    SHARED_BYTES,
    FifoLock,
    Future,
    Pool,
    Proactor,
    all_done,
    cancel_and_wait,
    host_empty,
    map_bounded,
    wait_or_cancel,
    wait_shielded,
)
from .access import FileAccess
from .checksums import Coverage, Fetched, Verifier
from .cold import Sweep
from .decoded import Decoder
from .files import OPEN_AT_ONCE, EpochFiles
from .local import LocalRows
from .log_rows import LogRows
from .mix import Mix
from .order import shuffle_keys
from .passes import Pass
from .picks import Pick, fetch, picks
from .ragged import RaggedRows
from .table import Column, File, Indices, files_of

Batch: TypeAlias = dict[str, Array]
_Blocks: TypeAlias = Mapping[Column, Sequence[HostArray]]
_Step: TypeAlias = Callable[[], Awaitable[None]]

CACHE_BYTES = 1 << 30
_PROBES = 4
_ONE_LANE_BYTES = 16 << 20
"""Reads of up to this size get a lane each, so that they end in the order in which they began."""


def _blocks(rows: int, size: int, width: int) -> list[HostArray]:
    """Room for batches of `size` rows. Small ones share a block, so one call fills several."""
    step = size * max(1, SHARED_BYTES // max(1, size * width))
    return [host_empty((min(step, rows - start), width)) for start in range(0, rows, step)]


def _label(columns: Sequence[Column]) -> str:
    """Which file their values may be from, for an error."""
    files = list({file.where: file for file in files_of(columns)}.values())
    if len(files) < 2:
        return files[0].label if files else ""
    return f"one of the {len(files):,} files from {files[0].label} to {files[-1].label}"


def _order_of(rows: Indices, size: int) -> RowOrder:
    return RowOrder(len(rows), size, range(0, len(rows), size), ids=rows)


def _finish(batches: Sequence[Batch], ragged: Mapping[str, RaggedRows]) -> None:
    for name, rows in ragged.items():
        for batch, result in zip(batches, rows.results(), strict=True):
            batch[name] = result


class Gatherer:
    """Reads an epoch's batches into host memory. The constructor blocks, but opens nothing."""

    def __init__(
        self,
        coverage: Coverage,
        one: Pass,
        seed: int | None,
        access: FileAccess,
        pool: Pool,
        proactor: Proactor,
        mmap: bool,
        cache_bytes: int,
        *,
        indexed: bool = False,
    ) -> None:
        """With no `seed`, the rows come in their own order. `read_rows` needs it `indexed`."""
        self._coverage, self._columns, self._pass = coverage, coverage.columns, one
        self.label = _label(self._columns)
        self._pool, self._proactor = pool, proactor
        self._filled = filled = [column for column in self._columns if column.width]
        self._ragged = [column for column in filled if column.values is not None]
        tables = [*filled, *(column.values for column in filled if column.values is not None)]
        rows = one.schedule.rows
        self._shuffle = None if seed is None else (rows, shuffle_keys(rows, seed, one.epoch))
        scattered = seed is not None or indexed or coverage.scattered
        most_rows = 4 * rows >= len(self._columns[0]) and not indexed
        self._sweep = Sweep(filled if scattered and most_rows else [], proactor.waiters)
        self._logs = LogRows(filled, access, proactor)
        self._local = self._with_logs = self._without_logs = LocalRows(tables, logs=False)
        self._plain = not self._local.partial and not self._ragged
        if scattered and self._logs and not indexed:  # this relies on files that are held
            self._local = self._with_logs = LocalRows(tables, logs=True)
        self._mmap = mmap and scattered
        self._seconds = 0.0  # how long the last read took
        self._files = EpochFiles(access, proactor, max(2, 2 * file_allowance() // CONNECTIONS))
        decoder = partial(Decoder, tables, self._files, cache_bytes, coverage.fronts)
        try:
            self._decoder = decoder(shuffled=scattered)
        except LimitError:
            if not indexed:
                raise
            self._decoder = decoder(shuffled=False)  # slow for a sampler, but any row can be had
        self._verifier = Verifier(
            coverage, one, self._files, self._decoder.inflated, scattered=scattered
        )
        self._fetches_all = not scattered and one.schedule.world_size == 1
        self._in_order = FifoLock() if self._decoder.needed else nullcontext()
        self._one_call = FifoLock()
        # One of the columns that have the same rows of the same files.
        alike = {
            tuple((s.file, s.first, s.rows, not s.coded) for s in c.segments): c
            for c in (filled if self._local.logs else ())
        }
        self._to_verify = set(alike.values())

    async def open(self) -> None:
        """Pin the logs, and find out whether the epoch's first rows are in the page cache."""
        await self._logs.pin(file_allowance())
        if self._sweep.over or not self._pass.numbers:
            return
        order, local = self._order(self._pass.numbers[:1]), self._local
        order = await self._unmixed(order._replace(length=min(order.length, _PROBES)))
        tables = [local.tables[column].narrowed(1) for column in self._filled[:_PROBES]]
        targets = [RowTarget(table, [host_empty((order.length, 1))]) for table in tables]
        with suppress(OSError, SourceChangedError):  # the read that needs those rows will say so
            await self._proactor.perform(Gather(local.files, order, targets, list, mmap=False))

    @property
    def simple(self) -> bool:
        """Whether a read needs no loop: all rows lie plainly on this machine, and nothing is left
        to verify. Once true, it stays so."""
        return self._plain and not self._verifier.pending

    @property
    def sweeping(self) -> bool:
        """Whether a read is to wait for the sweep first."""
        return not self._sweep.over and self._local.files.cold

    @property
    def one_job(self) -> bool:
        """Whether `submit` can do a read."""
        return self.simple and not self.sweeping and not isinstance(self._coverage, Mix)

    def _order(self, numbers: range) -> RowOrder:
        schedule, ids = self._pass.schedule, self._coverage.ids
        starts = schedule.starts(numbers)
        return RowOrder(schedule.count(numbers), schedule.size, starts, self._shuffle, ids)

    async def _unmixed(self, order: RowOrder) -> RowOrder:
        """The core knows no mix. It does the shuffle, and is then told where those rows are."""
        if not isinstance(self._coverage, Mix):
            return order

        def look_up() -> RowOrder:
            rows, no_files = np.empty(order.length, np.int64), LocalRows([], logs=False).files
            Gather(no_files, order, [], list, mmap=False, chosen=rows).run()
            turn = 0 if order.shuffle is None else self._pass.epoch % 2**63
            return _order_of(self._coverage.column_rows(rows, turn), order.size)

        return await self._proactor.offload(look_up)

    def _allocate(
        self, order: RowOrder, given: Mapping[Column, HostArray]
    ) -> tuple[list[Batch], _Blocks]:
        """The batches, and the blocks that they are views of."""
        size, targets = order.size, {}
        batches: list[Batch] = [{} for _ in order.starts]
        for column in self._columns:
            spec = column.stored
            blocks = (
                [given[column]] if column in given else _blocks(order.length, size, column.width)
            )
            typed = (np.ndarray((len(block), *spec.shape), spec.dtype, block) for block in blocks)
            parts = (each[at : at + size] for each in typed for at in range(0, len(each), size))
            for batch, values in zip(batches, parts, strict=True):
                batch[spec.name] = values
            if column.width:
                targets[column] = blocks
        return batches, targets

    def _job(
        self,
        order: RowOrder,
        batches: list[Batch],
        blocks: _Blocks,
        local: LocalRows,
        chosen: Indices | None = None,
        alone: bool = False,
    ) -> Gather[list[Batch]]:
        """A read that is not `alone` has others running beside it."""
        nbytes = order.length * sum(column.width for column in blocks)

        def done() -> list[Batch]:
            self._pool.add("bytes_read", nbytes)
            return batches

        targets = [RowTarget(local.tables[column], own) for column, own in blocks.items()]
        width = self._proactor.cores if alone or nbytes > _ONE_LANE_BYTES else 1
        return Gather(
            local.files, order, targets, done, mmap=self._mmap, chosen=chosen, width=width
        )

    def _values_job(self, ragged: RaggedRows, local: LocalRows) -> Gather[None]:
        target = RowTarget(local.tables[ragged.values], ragged.blocks, ragged.bounds)
        return Gather(local.files, ragged.order, [target], lambda: None, mmap=self._mmap)

    def submit(self, numbers: range) -> Future[list[Batch]]:
        """As `read`, where the consumer runs, if that takes `one_job`."""
        order = self._order(numbers)
        return self._proactor.submit_here(self._job(order, *self._allocate(order, {}), self._local))

    async def _read_local(self, job: Callable[[LocalRows], Gather[Any]]) -> LocalRows:
        """Do the job, and give the tables that it was done with.

        A log's scattered rows are read faster as those of any file, until retention removes one.
        """
        if (local := self._local).logs:
            with suppress(SourceChangedError):
                await self._proactor.perform(job(local))
                return local
            local = self._local = self._without_logs
        await self._proactor.perform(job(local))
        return local

    def _rest(
        self,
        transfer: Transfer,
        fetched: Fetched | None,
        local: LocalRows,
        rows: Indices,
        blocks: _Blocks,
        bounds: Indices | None = None,
    ) -> list[_Step]:
        """What is left to do for these rows or values, after a gather from `local`."""
        steps: list[_Step] = []
        unread: dict[File, list[Pick]] = defaultdict(list)
        unverified: dict[File, list[Pick]] = defaultdict(list)
        for column, own in blocks.items():
            verify = local.logs and column in self._to_verify and self._logs.pending
            for pick in (
                picks(column, rows, own, bounds) if verify or column in local.partial else ()
            ):
                if pick.segment.coded:
                    steps.append(partial(self._decoder.read, transfer, pick))
                elif pick.segment not in local:
                    unread[pick.segment.file].append(pick)
                elif verify and pick.segment.file.shard:
                    unverified[pick.segment.file].append(pick)
        steps += (partial(self._logs[file].verify, own) for file, own in unverified.items())
        return steps + [partial(self._fetch, fetched, file, own) for file, own in unread.items()]

    async def _fetch(self, fetched: Fetched | None, file: File, own: Sequence[Pick]) -> None:
        if file.shard:
            await self._logs[file].read(file, own)
            return
        async with self._files.open(file) as opened:
            ranges = await fetch(
                self._proactor, own, lambda each: opened.source.read_ranges(each, 0)
            )
        if fetched is not None:
            fetched.setdefault(file, []).extend(ranges)

    async def _take(self, steps: Sequence[_Step]) -> None:
        width = min(self._files.most, OPEN_AT_ONCE if self._logs else CONNECTIONS)
        if steps:
            await map_bounded(lambda step: step(), steps, width)

    async def read(
        self, transfer: Transfer, numbers: range, given: Mapping[Column, HostArray] | None
    ) -> list[Batch]:
        """These batches, on the host. Only the last of them may be short.

        `given` is None while iterating. For `get`, it has the caller's memory for any columns.
        """
        if alone := given is not None:
            await self._verifier.before_get(transfer)
        fetched: Fetched | None = {} if self._verifier.pending and self._fetches_all else None
        async with self._in_order:  # a deflate stream cannot go back
            if not alone and self.sweeping:
                await wait_or_cancel(self._proactor.waiters.submit(self._sweep.wait, self._seconds))
            order = await self._unmixed(self._order(numbers))
            batches, ragged = await self._gather(transfer, order, given or {}, fetched, alone)
        if not alone:
            await self._verifier.after_batches(transfer, numbers, fetched or {})
        if ragged:
            await self._proactor.offload(_finish, batches, ragged)
        return batches

    async def read_rows(self, transfer: Transfer, numbers: Indices, turn: int) -> list[Batch]:
        """A batch of one row for each of these numbers. It leaves nothing open."""
        rows = await self._proactor.offload(self._coverage.column_rows, numbers, turn)
        order = _order_of(rows, 1)
        if self.simple:
            return (await self._gather(transfer, order, {}, None, True))[0]
        # A worker among several is given only about its share of the rows, so half must do.
        worth = len(numbers) * min(2, self._pass.schedule.world_size)
        async with self._one_call, aclosing(self._files):
            self._logs.forget()
            await self._verifier.before_get(transfer, worth)
            batches, ragged = await self._gather(transfer, order, {}, None, True)
        if ragged:
            await self._proactor.offload(_finish, batches, ragged)
        return batches

    async def _gather(
        self,
        transfer: Transfer,
        order: RowOrder,
        given: Mapping[Column, HostArray],
        fetched: Fetched | None,
        alone: bool,
    ) -> tuple[list[Batch], dict[str, RaggedRows]]:
        """The batches, and the columns that are yet to be put in them by `_finish`."""
        offload, ragged, steps = self._proactor.offload, {}, []
        rest, began = partial(self._rest, transfer, fetched), perf_counter()
        batches, blocks = self._allocate(order, given)
        rows = np.empty(order.length, np.int64)
        job = partial(self._job, order, batches, blocks, chosen=rows, alone=alone)
        local = await self._read_local(job)
        self._seconds = perf_counter() - began
        if not local.partial.isdisjoint(blocks) or self._logs.pending:
            await self._take(await offload(rest, local, rows, blocks))
        for column in self._ragged:
            spans = [batch[column.spec.name] for batch in batches]
            each = ragged[column.spec.name] = await offload(RaggedRows, column, rows, spans)
            local = await self._read_local(partial(self._values_job, each))
            if each.values in local.partial:
                blocks = {each.values: each.blocks}
                steps += await offload(rest, local, each.firsts, blocks, each.bounds)
        await self._take(steps)
        return batches, ragged

    async def aclose(self, reads: Iterable[Future[Any]]) -> None:
        """Stop `reads`, which are all that may be running, and release everything."""
        self._sweep.stop()
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._logs.aclose)
            steps.push_async_callback(self._files.aclose)
            steps.push_async_callback(self._let_go)
            await cancel_and_wait(reads)

    async def _let_go(self) -> None:
        released = self._proactor.workers.submit(self._release)
        await wait_shielded(all_done([released, *self._sweep.jobs]))

    def _release(self) -> None:
        self._decoder.forget()
        self._with_logs.files.close()
        self._without_logs.files.close()
