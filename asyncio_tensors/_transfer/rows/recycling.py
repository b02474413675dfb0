"""Memory for batches. Getting fresh pages takes longer than filling them, so they are reused."""

import weakref
from collections import deque

import numpy as np

from ..._core.spans import Exposed, address_of
from ..._runtime.memory import host_empty
from .picks import Rows

_WORTH_BYTES = 32 << 10


class _Lease(Exposed):
    """The base of a batch and of all its views, so it ends only when the last of them has."""

    shelf: weakref.ref[deque[tuple[Rows, int]]]
    item: tuple[Rows, int]

    def __del__(self) -> None:
        shelf = self.shelf()
        if shelf is not None:
            shelf.append(self.item)


class Recycler:
    """Gives arrays of up to `rows` rows, and keeps no more than `spare` that nobody uses."""

    def __init__(self, rows: int, width: int, spare: int) -> None:
        self._shape = (rows, width)
        self._shelf: deque[tuple[Rows, int]] = deque(maxlen=spare)

    def take(self, rows: int) -> Rows:
        shape = (rows, self._shape[1])
        if shape != self._shape or rows * shape[1] < _WORTH_BYTES:
            return host_empty(shape)
        try:
            item = self._shelf.pop()
        except IndexError:
            memory = host_empty(shape)
            item = memory, address_of(memory)
        lease = _Lease(*item, shape, None, "|u1")
        lease.shelf, lease.item = weakref.ref(self._shelf), item
        return np.asarray(lease)

    def close(self) -> None:
        self._shelf = deque(maxlen=0)
