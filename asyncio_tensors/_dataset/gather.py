"""Fills batches with their rows: the core gathers those that lie plainly in local files, and the
others are picked by segment."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core import Array, Ranges, SourceChangedError, offsets_of
from .._engine import Transfer
from .._io import CONNECTIONS, Access, file_allowance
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
from .checksums import Coverage, Fetched, Verifier
from .cold import Sweep
from .decoded import Decoder
from .files import OpenFiles
from .local import LocalRows, local_files
from .log_rows import LogRows
from .order import Schedule, shuffle_keys
from .picks import Pick, RowBuffer, Rows, picks
from .ragged import RaggedBatch, value_reads
from .table import Column, Committed, File, Indices

Batch: TypeAlias = dict[str, Array]

_SHARDS_AT_ONCE = 8
_PROBES = 4
_ONE_LANE_BYTES = 16 << 20
"""Reads of up to this size get a lane each, so that they end in the order in which they began."""


@dataclass(frozen=True, slots=True)
class Epoch:
    """Which rows each batch has, and how they may be read.

    Attributes:
        ids: The columns' rows that the dataset has selected, or None for all.
        key: The seed and the epoch's number, or None for the rows' own order.
    """

    columns: Sequence[Column]
    ids: Indices | None
    coverage: Coverage
    schedule: Schedule
    first_step: int
    key: tuple[int, int] | None
    mmap: bool
    cache_bytes: int


class _Rest(NamedTuple):
    """The rows of a read that need a loop, by file. The `unverified` have been read already."""

    in_logs: dict[File, list[Pick]]
    unverified: dict[File, list[Pick]]
    others: dict[File, list[Pick]]


def _blocks(rows: int, size: int, width: int) -> list[Rows]:
    """Room for batches of `size` rows. Small ones share a block, so one call fills several."""
    step = size * max(1, SHARED_BYTES // max(1, size * width))
    return [host_empty((min(step, rows - start), width)) for start in range(0, rows, step)]


class Gatherer:
    """Reads an epoch's batches into host memory. The constructor blocks, but opens nothing."""

    def __init__(self, epoch: Epoch, access: Access, pool: Pool, proactor: Proactor) -> None:
        self._epoch = epoch
        self._proactor, self._workers = proactor, proactor.workers
        self._filled = [column for column in epoch.columns if column.width]
        self._ragged = [column for column in self._filled if column.value]
        rows = epoch.schedule.rows
        self._shuffle = None if epoch.key is None else (rows, shuffle_keys(rows, *epoch.key))
        ids = epoch.ids
        scattered = epoch.key is not None or (ids is not None and bool((ids[1:] < ids[:-1]).any()))
        most_rows = 4 * epoch.schedule.rows >= len(epoch.columns[0])
        allowance = file_allowance()
        self._sweep = Sweep(self._filled if scattered and most_rows else [], proactor.waiters)
        self._pool = pool
        self._logs = LogRows(self._filled, access, proactor)
        self._row_files, numbers = local_files(self._filled)
        self._local = self._without_logs = LocalRows(self._filled, numbers, logs=False)
        self._plain = not self._local.partial and not self._ragged
        if scattered and self._logs:
            self._local = LocalRows(self._filled, numbers, logs=True)
        self._gather = partial(Gather, self._row_files, mmap=epoch.mmap and scattered)
        self._seconds = 0.0  # how long the last read took
        self._files = OpenFiles(access, proactor, max(2, 2 * allowance // CONNECTIONS))
        self._decoder = Decoder(self._filled, self._files, epoch.cache_bytes, shuffled=scattered)
        self._verifier = Verifier(
            epoch.coverage,
            epoch.schedule,
            epoch.first_step,
            self._files,
            self._decoder.inflated,
            scattered=scattered,
        )
        self._fetches_all = not scattered and epoch.schedule.world_size == 1
        self._in_order = FifoLock() if self._decoder.needed else nullcontext()
        # One of the columns that have the same rows of the same files.
        alike = {
            tuple((s.file, s.first, s.rows, not s.coded) for s in c.segments): c
            for c in (self._filled if self._local.logs else ())
        }
        self._to_verify = set(alike.values())

    async def open(self) -> None:
        """Pin the logs, and find out whether the epoch's first rows are in the page cache."""
        await self._logs.pin(file_allowance())
        schedule, step = self._epoch.schedule, self._epoch.first_step
        if self._sweep.over or step >= schedule.steps:
            return
        order = self._order(range(step, step + 1))
        order = order._replace(length=min(order.length, _PROBES))
        tables = [self._local.rows[column].narrowed(1) for column in self._filled[:_PROBES]]
        targets = [RowTarget(table, [host_empty((order.length, 1))]) for table in tables]
        with suppress(OSError, SourceChangedError):  # the read that needs those rows will say so
            await self._proactor.perform(self._gather(order, targets, lambda: None, mmap=False))

    @property
    def simple(self) -> bool:
        """Whether a read needs no loop: all rows lie plainly on this machine, and nothing is left
        to verify. Once true, it stays so."""
        return self._plain and not self._verifier.pending

    @property
    def sweeping(self) -> bool:
        """Whether a read is to wait for the sweep first."""
        return not self._sweep.over and self._row_files.cold

    def _order(self, numbers: range) -> RowOrder:
        schedule, ids = self._epoch.schedule, self._epoch.ids
        starts = schedule.starts(numbers)
        return RowOrder(schedule.count(numbers), schedule.size, starts, self._shuffle, ids)

    def _allocate(
        self, order: RowOrder, given: Mapping[Column, Rows]
    ) -> tuple[list[Batch], dict[Column, list[Rows]]]:
        """The batches, and the blocks that they are views of."""
        size, targets = order.size, {}
        batches: list[Batch] = [{} for _ in order.starts]
        for column in self._epoch.columns:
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

    def _rows_job(
        self,
        order: RowOrder,
        batches: list[Batch],
        blocks: Mapping[Column, list[Rows]],
        local: LocalRows,
        *,
        chosen: Indices | None = None,
        alone: bool = False,
    ) -> Gather[list[Batch]]:
        """A read that is not `alone` has others running beside it."""
        nbytes = order.length * sum(column.width for column in blocks)

        def done() -> list[Batch]:
            self._pool.add("bytes_read", nbytes)
            return batches

        targets = [RowTarget(local.rows[column], own) for column, own in blocks.items()]
        width = self._proactor.cores if alone or nbytes > _ONE_LANE_BYTES else 1
        return self._gather(order, targets, done, chosen=chosen, width=width)

    def submit(self, numbers: range) -> Future[list[Batch]]:
        """As `read`, where the consumer runs, for a `simple` epoch that is not `sweeping`."""
        order = self._order(numbers)
        job = self._rows_job(order, *self._allocate(order, {}), self._local)
        return self._proactor.submit_here(job)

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

    def _rest(self, local: LocalRows, rows: Indices, blocks: Mapping[Column, list[Rows]]) -> _Rest:
        rest = _Rest(defaultdict(list), defaultdict(list), defaultdict(list))
        for column, own in blocks.items():
            to_verify = local.logs and column in self._to_verify and self._logs.pending
            wanted = to_verify or column in local.partial
            for pick in picks(column, rows, RowBuffer(own)) if wanted else ():
                file, coded = pick.segment.file, pick.segment.coded
                if pick.segment not in local:
                    (rest.in_logs if file.shard and not coded else rest.others)[file].append(pick)
                elif file.shard:
                    rest.unverified[file].append(pick)
        return rest

    async def _read_ranges(self, fetched: Fetched | None, file: File, ranges: Ranges) -> None:
        if isinstance(file.version, Committed):
            await self._logs[file].fill(file.version.name, ranges)
            return
        async with self._files.use(file) as (source, _):
            await source.read_ranges(ranges, 0)
        if fetched is not None and not file.local:
            fetched.setdefault(file, []).extend(ranges)

    async def _read_pick(self, transfer: Transfer, fetched: Fetched | None, pick: Pick) -> None:
        if pick.segment.coded:
            await self._decoder.read(transfer, pick)
            return
        ranges = await wait_or_cancel(self._workers.submit(pick.ranges))
        await self._read_ranges(fetched, pick.segment.file, ranges)
        await wait_or_cancel(self._workers.submit(pick.finish))

    async def read(
        self, transfer: Transfer, numbers: range, given: Mapping[Column, Rows] | None
    ) -> list[Batch]:
        """These batches, on the host. Only the last of them may be short.

        `given` is None while iterating. For `get`, it has the caller's memory for any columns.
        """
        if given is not None:
            await self._verifier.before_get(transfer)
        fetched: Fetched | None = {} if self._verifier.pending and self._fetches_all else None
        width = min(self._files.most, CONNECTIONS)
        plain_values: list[tuple[File, Ranges]] = []
        async with self._in_order:  # a deflate stream cannot go back
            if given is None and self.sweeping:
                await wait_or_cancel(self._proactor.waiters.submit(self._sweep.wait, self._seconds))
            order, began = self._order(numbers), perf_counter()
            batches, blocks = self._allocate(order, given or {})
            rows = np.empty(order.length, np.int64)
            local = await self._read_local(
                partial(
                    self._rows_job, order, batches, blocks, chosen=rows, alone=given is not None
                )
            )
            self._seconds, rest = perf_counter() - began, _Rest({}, {}, {})
            if local.partial or self._logs.pending:
                rest = await self._proactor.offload(self._rest, local, rows, blocks)
            jobs = [partial(self._logs[file].read, own) for file, own in rest.in_logs.items()]
            jobs += (partial(self._logs[file].verify, own) for file, own in rest.unverified.items())
            if jobs:
                await map_bounded(lambda job: job(), jobs, min(width, _SHARDS_AT_ONCE))
            if rest.others:
                waiting = (pick for each in rest.others.values() for pick in each)
                await map_bounded(partial(self._read_pick, transfer, fetched), waiting, width)
            if self._ragged:
                left = await self._read_local_values(batches, rows)
                plain_values, coded_values = await self._proactor.offload(value_reads, *left)
                for segment, ranges in coded_values:
                    await self._decoder.read_bytes(transfer, segment, ranges)
        if plain_values:
            await map_bounded(lambda each: self._read_ranges(fetched, *each), plain_values, width)
        if given is None:
            await self._verifier.after_batches(transfer, numbers, fetched or {})
        if self._ragged:
            await wait_or_cancel(self._workers.submit(self._finish_values, batches))
        return batches

    def _plan_values(
        self, column: Column, batches: list[Batch], rows: Indices
    ) -> Callable[[LocalRows], Gather[None]]:
        """Make room for rows of varying length, given where they start and stop."""
        size, name, planned = self._epoch.schedule.size, column.spec.name, []
        starts = range(0, len(rows), size)
        for start, batch in zip(starts, batches, strict=True):
            batch[name] = RaggedBatch(column, rows[start:][:size], batch[name].astype(np.int64))
            planned.append(batch[name])
        order = RowOrder(len(rows), size, starts, None, np.concatenate([p.firsts for p in planned]))
        bounds = offsets_of(np.concatenate([each.counts for each in planned]))
        blocks = [each.values for each in planned]
        return lambda local: self._gather(
            order, [RowTarget(local.values[column], blocks, bounds)], lambda: None
        )

    async def _read_local_values(
        self, batches: list[Batch], rows: Indices
    ) -> tuple[list[RaggedBatch], LocalRows]:
        """Gives the batches that may have other values too, and what all of them have read."""
        for column in self._ragged:
            job = await self._proactor.offload(self._plan_values, column, batches, rows)
            await self._read_local(job)
        local = self._local
        left = [each for each in self._ragged if len(local.values[each]) < len(each.segments)]
        return [batch[column.spec.name] for batch in batches for column in left], local

    def _finish_values(self, batches: list[Batch]) -> None:
        for batch in batches:
            batch.update({each.spec.name: batch[each.spec.name].result() for each in self._ragged})

    async def aclose(self, reads: Iterable[Future[Any]]) -> None:
        """Stop `reads`, which are all that may be running, and release everything."""
        self._sweep.stop()
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._logs.aclose)
            steps.push_async_callback(self._files.aclose)
            steps.push_async_callback(self._let_go)
            await cancel_and_wait(reads)

    async def _let_go(self) -> None:
        await wait_shielded(all_done([self._workers.submit(self._release), *self._sweep.jobs]))

    def _release(self) -> None:
        self._decoder.forget()
        self._row_files.close()
