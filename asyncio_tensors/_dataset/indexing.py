"""Rows by their numbers, for `data[i]`.

A process keeps one gatherer for all its calls, and with that its tables, what it has verified and
its cache of decoded rows. No file stays open between two calls, so there is nothing to close.
"""

import zlib

from .._api import Operation
from .._core import Limits
from .._io import Access
from .._runtime import Place, Proactor, wait_detached
from .access import FileAccess
from .checksums import Coverage
from .gather import CACHE_BYTES, Batch, Gatherer
from .order import Schedule
from .passes import Pass
from .table import Indices
from .workers import worker


def _turn(numbers: Indices, epoch: int) -> int:
    """Which sample of a mix's long source these rows are from.

    A `DataLoader` tells a dataset no epoch, and neither does accelerate with several processes or
    in a resumed epoch. But a shuffled batch is new in each epoch, and the same in a resumed run.
    """
    if (numbers[1:] - numbers[:-1] == 1).all():
        return epoch % 2**63
    return zlib.crc32(numbers.astype("<i8").tobytes())


class Indexer:
    def __init__(self, coverage: Coverage, access: FileAccess, limits: Limits) -> None:
        self._coverage, self._access, self._limits = coverage, access, limits
        self._kept: tuple[Proactor, Gatherer] | None = None

    async def _gatherer(self, operation: Operation) -> Gatherer:
        kept = self._kept
        if kept is None or kept[0] not in operation.pool.proactors:  # a forked child has new ones
            # A DataLoader's workers divide the checksums among them, as ranks do.
            place = (info.id, info.num_workers) if (info := worker()) else (0, 1)
            schedule = Schedule(len(self._coverage), 1, *place)
            make = operation.proactor.waiters.submit(
                lambda: Gatherer(
                    self._coverage,
                    Pass(0, schedule, range(schedule.steps)),
                    None,
                    self._access.adding(Access()),
                    operation.pool,
                    operation.proactor,
                    False,
                    CACHE_BYTES,
                    indexed=True,
                )
            )
            kept = self._kept = operation.proactor, await wait_detached(make)
        operation.proactor = kept[0]
        return kept[1]

    async def read(self, numbers: Indices, epoch: int) -> list[Batch]:
        """A batch of one row for each number."""
        async with Operation("bytes_read", None, self._limits, None) as operation:
            gatherer = await self._gatherer(operation)
            place = Place.LANE if gatherer.simple else Place.POOL_LOOP
            return await operation.run(place, gatherer.read_rows, numbers, _turn(numbers, epoch))
