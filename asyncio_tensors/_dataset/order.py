"""The order of an epoch's rows, and which of them each batch of each rank has.

Users resume runs by the order, so it must never change. It is a Feistel network over the cells of a
near-square grid, whose round functions are tables drawn from SHAKE-256: any position can be looked
up by itself, memory goes with the square root of the row count, and NumPy only does arithmetic.
"""

import hashlib
import math
import threading
from dataclasses import dataclass

import numpy as np

from .._core import yield_gil
from .table import Indices

_ROUNDS = 8
_WINDOW = 1 << 15


class Shuffle:
    """A permutation of `range(count)`, which depends on these three integers alone."""

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self._count = count
        side = self._side = math.isqrt(max(0, count - 1)) + 1
        key = f"asyncio_tensors shuffle {count} {seed} {epoch}".encode()
        words = np.frombuffer(hashlib.shake_256(key).digest(8 * side * _ROUNDS), "<u8")
        self._tables = (words % np.uint64(side)).astype(np.int64).reshape(_ROUNDS, side)
        self._wrapped = np.arange(2 * side, dtype=np.int64) % side  # faster than `%`
        self._lock = threading.Lock()
        self._windows: dict[int, Indices] = {}

    def _mix(self, cells: Indices) -> Indices:
        left = cells // self._side
        right = cells - left * self._side
        for table in self._tables:
            left, right = right, self._wrapped.take(left + table.take(right))
            yield_gil()
        return left * self._side + right

    def rows(self, start: int, stop: int) -> Indices:
        """The rows at these positions of the epoch."""
        return self.at(np.arange(start, stop, dtype=np.int64))

    def at(self, positions: Indices) -> Indices:
        rows = self._mix(positions)
        spare = np.flatnonzero(rows >= self._count)
        while len(spare):  # the grid has more cells than there are rows: go on to one that is a row
            rows[spare] = self._mix(rows[spare])
            spare = spare[rows[spare] >= self._count]
        return rows

    def onward(self, start: int, stop: int) -> Indices:
        """As `rows`, for callers that go through the epoch: it looks up many positions at once."""
        parts = []
        with self._lock:
            for edge in range(start - start % _WINDOW, stop, _WINDOW):
                if edge not in self._windows:
                    self._windows[edge] = self.rows(edge, min(edge + _WINDOW, self._count))
                parts.append(self._windows[edge][max(0, start - edge) : stop - edge])
            while len(self._windows) > 4:
                del self._windows[next(iter(self._windows))]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True, slots=True)
class Schedule:
    """One rank's batches. Each step takes the next `size * world_size` positions of the order.

    If the last step would have fewer rows than there are ranks, the last two share theirs evenly.

    Attributes:
        rows, start: How many positions the epoch has, and where its step 0 begins.
    """

    rows: int
    size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    start: int = 0

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.rows - self.start, self.size * self.world_size)
        return whole + (rest > 0 and not self.drop_last)

    def check(self) -> None:
        """Raise if some rank would be given a batch of no rows."""
        left = self.rows - self.start
        if left < self.steps * self.world_size:
            raise ValueError(
                f"{left:,} rows cannot give each of {self.world_size:,} ranks the same number of "
                f"batches of at most {self.size:,}, none of them empty; pass drop_last=True to "
                f"leave out the last {left % self.world_size:,}, or use data.shard(rank, "
                "world_size) if the ranks need not stay in step"
            )

    def position(self, step: int) -> int:
        """How many rows all ranks have been given before this step."""
        whole = self.size * self.world_size
        left = self.rows - self.start - step * whole
        if 0 < left < self.world_size and step and not self.drop_last:
            left = (whole + left) // 2
        return self.rows - max(0, left)

    def batch(self, step: int) -> range:
        """This rank's positions. A short step is divided as evenly as can be."""
        first = self.position(step)
        each, spare = divmod(self.position(step + 1) - first, self.world_size)
        first += self.rank * each + min(self.rank, spare)
        return range(first, first + each + (self.rank < spare))

    def count(self, steps: range) -> int:
        """How many rows this rank has in these steps."""
        return len(steps[:-2]) * self.size + sum(len(self.batch(step)) for step in steps[-2:])

    def positions(self, steps: range) -> Indices:
        batches = map(self.batch, steps)
        return np.concatenate([np.arange(b.start, b.stop, dtype=np.int64) for b in batches])
