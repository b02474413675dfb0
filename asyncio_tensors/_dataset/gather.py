"""Fills batches with their rows, each segment by the way that suits it."""

import errno
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from .._core import Array, HostArray, Ranges, SourceChangedError
from .._engine import Transfer
from .._io import CONNECTIONS, Access, file_allowance
from .._runtime import (
    SHARED_BYTES,
    FifoLock,
    Future,
    Pool,
    Proactor,
    SerialExecutor,
    all_done,
    cancel_and_wait,
    host_empty,
    map_bounded,
    wait_or_cancel,
    wait_shielded,
)
from .checksums import Coverage, Fetched, Verifier
from .cold import PageCacheProbe, Sweep
from .decoded import Decoder
from .files import OpenFiles
from .log_rows import LogRows
from .mapped import MappedColumns
from .order import Schedule, Shuffle
from .picks import Pick, RowBuffer, Rows, picks, read_local
from .ragged import RaggedBatch, value_reads
from .table import Column, Committed, File, Indices, Segment

_CANNOT_MAP = (errno.ENODEV, errno.ENOMEM, errno.EINVAL)
_SHARDS_AT_ONCE = 8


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
        self._workers = proactor.workers
        self._filled = [column for column in epoch.columns if column.width]
        self._ragged = [column for column in self._filled if column.value]
        self._shuffle = epoch.key and Shuffle(epoch.schedule.rows, *epoch.key)
        ids = epoch.ids
        scattered = epoch.key is not None or (ids is not None and bool((ids[1:] < ids[:-1]).any()))
        most_rows = 4 * epoch.schedule.rows >= len(epoch.columns[0])
        allowance = file_allowance()
        self._local_at_once = max(1, allowance // proactor.cores)
        # More copying threads than cores would only take turns, and spoil each other's caches.
        self._executors = cycle([SerialExecutor(proactor.bulk) for _ in range(proactor.cores)])
        self._sweep = Sweep(self._filled if scattered and most_rows else [], proactor.waiters)
        self._pool = pool
        self._logs = LogRows(self._filled, access, proactor)
        self._logs_by_name = scattered and bool(self._logs)
        self._plain = not self._logs and all(
            each.file.local and not each.coded and c.value is None
            for c in self._filled
            for each in c.segments
        )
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
        self._page_cache = PageCacheProbe()
        self._lock = threading.Lock()
        self._mapped: MappedColumns | None = None
        self._to_map = [
            column
            for column in self._filled
            if epoch.mmap
            and scattered
            and all(each.file.local and not each.coded for each in column.segments)
        ]
        if len({each.file for column in self._to_map for each in column.segments}) > allowance:
            self._to_map = []
        # One of the mapped columns that have the same rows of the same files.
        alike = {tuple((s.file, s.first, s.rows) for s in c.segments): c for c in self._to_map}
        self._to_verify = set(alike.values())

    async def pin_logs(self) -> None:
        await self._logs.pin(file_allowance())

    @property
    def simple(self) -> bool:
        """Whether a read is one job that needs no loop: all rows lie plainly on this machine, and
        nothing is left to verify. Once true, it stays so."""
        return self._plain and not self._verifier.pending

    def _mappings(self) -> MappedColumns:
        with self._lock:
            if self._mapped is None:
                try:
                    self._mapped = MappedColumns(self._to_map)
                except OSError as error:
                    if error.errno not in _CANNOT_MAP:
                        raise
                    self._mapped = MappedColumns([])
                except SourceChangedError:
                    if not self._logs:
                        raise
                    self._mapped = MappedColumns([])  # the shard may be pinned, or not be needed
            return self._mapped

    def _rows(self, numbers: range, *, in_turn: bool) -> Indices:
        schedule, shuffle = self._epoch.schedule, self._shuffle
        if shuffle is not None and in_turn and schedule.world_size == 1:
            rows = shuffle.onward(schedule.position(numbers.start), schedule.position(numbers.stop))
        else:
            rows = schedule.positions(numbers)
            rows = rows if shuffle is None else shuffle.at(rows)
        return rows if self._epoch.ids is None else self._epoch.ids[rows]

    def _begin(
        self, numbers: range, given: Mapping[Column, Rows] | None
    ) -> tuple[list[dict[str, HostArray]], _Rest, Indices]:
        """Make the batches, and read what lies plainly on this machine.

        Returns them, what is still to be done, and their rows' numbers.
        """
        size, rows = self._epoch.schedule.size, self._rows(numbers, in_turn=given is None)
        batches: list[dict[str, HostArray]] = [{} for _ in numbers]
        targets = {}
        for column in self._epoch.columns:
            spec = column.stored
            if given and column in given:
                blocks = [given[column]]
            else:
                blocks = _blocks(len(rows), size, column.width)
            typed = (np.ndarray((len(block), *spec.shape), spec.dtype, block) for block in blocks)
            parts = (each[at : at + size] for each in typed for at in range(0, len(each), size))
            for batch, values in zip(batches, parts, strict=True):
                batch[spec.name] = values
            if column.width:
                targets[column] = RowBuffer(blocks)
        mapped = self._mappings()
        here: dict[File, list[Pick]] = defaultdict(list)
        rest = _Rest(defaultdict(list), defaultdict(list), defaultdict(list))
        for column, target in targets.items():
            if column not in mapped:
                for pick in picks(column, rows, target):
                    file, coded = pick.segment.file, pick.segment.coded
                    plain = rest.in_logs if file.shard else here if file.local else rest.others
                    (rest.others if coded else plain)[file].append(pick)
            elif column in self._to_verify and self._logs.pending:
                for pick in picks(column, rows, target):
                    if pick.segment.file.shard:
                        rest.unverified[pick.segment.file].append(pick)
        if given is None and self._sweep.wait_before(rows, self._page_cache.seconds):
            self._page_cache.cold = False
        with self._page_cache.watch() as cold:
            mapped.read(rows, targets, cold=cold)
            read_local(here, self._local_at_once, cold=cold)
            if self._logs_by_name:
                self._read_local_logs(rest, cold=cold)
        if self._page_cache.cold and given is None:
            self._sweep.start()
        self._pool.add("bytes_read", len(rows) * sum(column.width for column in targets))
        return batches, rest, rows

    def _read_local_logs(self, rest: _Rest, *, cold: bool) -> None:
        """Scattered rows are read faster as those of any file, until retention removes one."""
        local = {file: own for file, own in rest.in_logs.items() if file.local}
        try:
            read_local(local, self._local_at_once, cold=cold)
        except SourceChangedError:
            self._logs_by_name = False
            return
        for file in local:
            rest.unverified[file] += rest.in_logs.pop(file)

    def submit(self, numbers: range) -> Future[list[dict[str, HostArray]]]:
        """As `read`, for a `simple` epoch, from any thread."""
        return next(self._executors).submit(lambda: self._begin(numbers, None)[0])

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
    ) -> list[dict[str, HostArray]]:
        """These batches, on the host. Only the last of them may be short.

        `given` is None while iterating. For `get`, it has the caller's memory for any columns.
        """
        if given is not None:
            await self._verifier.before_get(transfer)
        fetched: Fetched | None = {} if self._verifier.pending and self._fetches_all else None
        width = min(self._files.most, CONNECTIONS)
        plain_values: list[tuple[File, Ranges]] = []
        async with self._in_order:  # a deflate stream cannot go back
            batches, rest, rows = await wait_or_cancel(
                next(self._executors).submit(self._begin, numbers, given)
            )
            jobs = [partial(self._logs[file].read, own) for file, own in rest.in_logs.items()]
            jobs += (partial(self._logs[file].verify, own) for file, own in rest.unverified.items())
            if jobs:
                await map_bounded(lambda job: job(), jobs, min(width, _SHARDS_AT_ONCE))
            if rest.others:
                waiting = (pick for each in rest.others.values() for pick in each)
                await map_bounded(partial(self._read_pick, transfer, fetched), waiting, width)
            if self._ragged:
                plan = self._workers.submit(self._plan_values, batches, rows)
                plain_values, coded_values = await wait_or_cancel(plan)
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
        self, batches: list[dict[str, Array]], rows: Indices
    ) -> tuple[list[tuple[File, Ranges]], list[tuple[Segment, Ranges]]]:
        """Make room for rows of varying length, given where they start and stop."""
        size, planned = self._epoch.schedule.size, []
        for number, batch in enumerate(batches):
            for column in self._ragged:
                name, own = column.spec.name, rows[number * size : (number + 1) * size]
                batch[name] = RaggedBatch(column, own, batch[name].astype(np.int64))
                planned.append(batch[name])
        return value_reads(planned)

    def _finish_values(self, batches: list[dict[str, Array]]) -> None:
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
        if self._mapped is not None:
            self._mapped.close()
