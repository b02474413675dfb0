"""Memory for batches. Getting fresh pages takes longer than filling them, so they are reused."""

import weakref
from collections import deque

import numpy as np

from ..._core.spans import Exposed, address_of
from ..._runtime.memory import HUGE_PAGE, host_empty
from .picks import Rows

_WORTH_BYTES = 32 << 10
_SHARED_BYTES = 2 << 20
"""The most other memory that a batch may keep alive."""


class _Lease(Exposed):
    """The base of a batch and of all its views, so it ends only when the last of them has."""

    shelf: weakref.ref[deque[tuple[Rows, int]]]
    item: tuple[Rows, int]

    def __del__(self) -> None:
        shelf = self.shelf()
        if shelf is not None:
            shelf.append(self.item)


class Recycler:
    """Memory for one column, in reads of up to `widest` batches, of which `depth` run at once.

    Small batches share a block, so that one call fills several.
    """

    def __init__(self, size: int, width: int, widest: int, depth: int) -> None:
        sharing = max(1, min(widest, _SHARED_BYTES // max(1, size * width)))
        self._shape = (sharing * size, width)
        self._shelf: deque[tuple[Rows, int]] = deque(maxlen=-(-widest // sharing) * depth + 2)

    def blocks(self, rows: int) -> list[Rows]:
        """Room for this many rows. Each block but the last has the same number of batches."""
        step = self._shape[0]
        return [self._take(min(step, rows - start)) for start in range(0, rows, step)]

    def _take(self, rows: int) -> Rows:
        full, width = self._shape
        if rows * width < _WORTH_BYTES or (full - rows) * width > _SHARED_BYTES:
            return host_empty((rows, width))
        try:
            item = self._shelf.pop()
        except IndexError:
            memory = host_empty(self._shape, rounded=full * width > HUGE_PAGE // 2)
            item = memory, address_of(memory)
        lease = _Lease(*item, (rows, width), None, "|u1")
        lease.shelf, lease.item = weakref.ref(self._shelf), item
        return np.asarray(lease)

    def close(self) -> None:
        self._shelf = deque(maxlen=0)
