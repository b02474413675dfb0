"""Fills batches with their rows, each segment by the way that suits it."""

import errno
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from ..._core.dtypes import Array, HostArray
from ..._runtime.futures import Future
from ..._runtime.pool import Pool
from ..._runtime.proactor import Proactor
from ..._runtime.tasks import Turns, all_done, complete, join, stop, together
from ..._runtime.workers import Lane
from ..._streams.remote import Access
from ..._streams.remote.ranged import CONNECTIONS
from ..context import Transfer
from ..copy import place
from ..placement import ON_HOST, Destination
from .cold import Sweep, Weather
from .decoded import Decoder
from .files import OpenFiles, file_allowance
from .local import read_local
from .mapped import MappedColumns
from .order import Shuffle
from .picks import Pick, Rows, Target, picks
from .recycling import Recycler
from .table import Column, File

_CANNOT_MAP = (errno.ENODEV, errno.ENOMEM, errno.EINVAL)


@dataclass(frozen=True, slots=True)
class Epoch:
    """Which rows each batch has, and how they may be read.

    Attributes:
        key: The seed and the epoch's number, or None for the rows' own order.
        widest: The most batches in one read.
        depth: The most reads that are on their way at once.
    """

    columns: Sequence[Column]
    size: int
    key: tuple[int, int] | None
    mmap: bool
    cache_bytes: int
    widest: int
    depth: int

    def positions(self, batches: range) -> range:
        return range(batches.start * self.size, min(batches.stop * self.size, len(self.columns[0])))


class Gatherer:
    """Making one blocks, but opens nothing. Its reads run on the loop of `proactor`.

    Attributes:
        simple: Every row lies plainly on this machine, so a read is one job that needs no loop.
    """

    def __init__(self, epoch: Epoch, access: Access, pool: Pool, proactor: Proactor) -> None:
        self._epoch = epoch
        self._workers = proactor.workers
        self._filled = [column for column in epoch.columns if column.width]
        self._shuffle = epoch.key and Shuffle(len(epoch.columns[0]), *epoch.key)
        self._recyclers = {
            column: Recycler(epoch.size, column.width, epoch.widest, epoch.depth)
            for column in epoch.columns
        }
        allowance = file_allowance()
        self._local_at_once = max(1, allowance // proactor.cores)
        # More copying threads than cores would only take turns, and spoil each other's caches.
        self._lanes = cycle([Lane(proactor.workers) for _ in range(proactor.cores)])
        self._sweep = Sweep(self._filled if epoch.key else [], proactor.waiters)
        self._pool = pool
        self.simple = all(
            each.file.local and not each.coded for c in self._filled for each in c.segments
        )
        self._files = OpenFiles(access, proactor, max(2, 2 * allowance // CONNECTIONS))
        self._decoder = Decoder(
            self._filled, self._files, epoch.cache_bytes, shuffled=epoch.key is not None
        )
        self._in_order = Turns() if self._decoder.needed else nullcontext()
        self._weather = Weather()
        self._lock = threading.Lock()
        self._mapped: MappedColumns | None = None
        self._to_map = [
            column
            for column in self._filled
            if epoch.mmap
            and epoch.key
            and all(each.file.local and not each.coded for each in column.segments)
        ]
        if len({each.file for column in self._to_map for each in column.segments}) > allowance:
            self._to_map = []

    def _mappings(self) -> MappedColumns:
        with self._lock:
            if self._mapped is None:
                try:
                    self._mapped = MappedColumns(self._to_map)
                except OSError as error:
                    if error.errno not in _CANNOT_MAP:
                        raise
                    self._mapped = MappedColumns([])
            return self._mapped

    def _begin(
        self, numbers: range, given: Mapping[Column, Rows] | None
    ) -> tuple[list[dict[str, HostArray]], dict[File, list[Pick]]]:
        """Make the batches, and read what lies plainly on this machine. The rest is returned."""
        size, positions = self._epoch.size, self._epoch.positions(numbers)
        if self._shuffle is None:
            rows = np.arange(positions.start, positions.stop, dtype=np.int64)
        else:
            look_up = self._shuffle.onward if given is None else self._shuffle.rows
            rows = look_up(positions.start, positions.stop)
        batches: list[dict[str, HostArray]] = [{} for _ in numbers]
        targets = {}
        for column in self._epoch.columns:
            spec = column.spec
            if given and column in given:
                blocks = [given[column]]
            else:
                blocks = self._recyclers[column].blocks(len(rows))
            typed = (np.ndarray((len(block), *spec.shape), spec.dtype, block) for block in blocks)
            parts = (each[at : at + size] for each in typed for at in range(0, len(each), size))
            for batch, values in zip(batches, parts, strict=True):
                batch[spec.name] = values
            if column.width:
                targets[column] = Target(blocks)
        mapped = self._mappings()
        here: dict[File, list[Pick]] = defaultdict(list)
        later: dict[File, list[Pick]] = defaultdict(list)
        for column, target in targets.items():
            if column not in mapped:
                for pick in picks(column, rows, target):
                    file = pick.segment.file
                    (here if file.local and not pick.segment.coded else later)[file].append(pick)
        if given is None and self._sweep.give_way(rows, self._weather.seconds):
            self._weather.cold = False
        with self._weather.watch() as cold:
            mapped.read(rows, targets, cold=cold)
            read_local(here, self._local_at_once, cold=cold)
        if self._weather.cold and given is None:
            self._sweep.start()
        self._pool.add("bytes_read", len(rows) * sum(column.width for column in targets))
        return batches, later

    def submit(self, numbers: range) -> Future[list[dict[str, HostArray]]]:
        """As `read`, for a `simple` epoch, from any thread."""
        return next(self._lanes).submit(lambda: self._begin(numbers, None)[0])

    async def _read_pick(self, transfer: Transfer, pick: Pick) -> None:
        if pick.segment.coded:
            await self._decoder.read(transfer, pick)
            return
        async with self._files.use(pick.segment.file) as (source, _):
            await source.read_ranges(await join(self._workers.submit(pick.ranges)), 0)
        await join(self._workers.submit(pick.finish))

    async def _read_picks(self, transfer: Transfer, waiting: deque[Pick]) -> None:
        while waiting:
            await self._read_pick(transfer, waiting.popleft())

    async def read(
        self, transfer: Transfer, numbers: range, given: Mapping[Column, Rows] | None
    ) -> list[dict[str, HostArray]]:
        """These batches, on the host.

        `given` is None on the way through the epoch. For one batch out of turn, it has the
        caller's memory for any of the columns.
        """
        async with self._in_order:  # a deflate stream cannot go back
            batches, later = await join(next(self._lanes).submit(self._begin, numbers, given))
            if later:
                waiting = deque(pick for each in later.values() for pick in each)
                lanes = min(len(waiting), self._files.most, CONNECTIONS)
                await together([partial(self._read_picks, transfer, waiting)] * lanes)
        return batches

    async def aclose(self, reads: Iterable[Future[Any]]) -> None:
        """Stop `reads`, which are all that may be running, and release everything."""
        self._sweep.stop()
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._files.aclose)
            steps.push_async_callback(self._let_go)
            await stop(reads)

    async def _let_go(self) -> None:
        await complete(all_done([self._workers.submit(self._release), *self._sweep.jobs]))

    def _release(self) -> None:
        self._decoder.forget()
        for recycler in self._recyclers.values():
            recycler.close()
        if self._mapped is not None:
            self._mapped.close()


async def deliver(
    transfer: Transfer, destination: Destination, batches: list[dict[str, HostArray]]
) -> list[dict[str, Array]]:
    """The same batches on a device. They are complete when the transfer is."""
    if destination.backend is ON_HOST.backend:
        return batches
    arrays = iter(await place(transfer, destination, [a for b in batches for a in b.values()]))
    return [{name: next(arrays) for name in batch} for batch in batches]
