"""The order of an epoch's rows.

Users resume runs by it, so it must never change. It is a Feistel network over the cells of a
near-square grid, whose round functions are tables drawn from SHAKE-256: any position can be looked
up by itself, memory goes with the square root of the row count, and NumPy only does arithmetic.
"""

import hashlib
import math
import threading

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
        rows = self._mix(np.arange(start, stop, dtype=np.int64))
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
