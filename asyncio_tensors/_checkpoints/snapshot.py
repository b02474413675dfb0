"""A copy of a state's arrays on the host, in memory that is kept for the next."""

import weakref
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from .._api import Operation
from .._core import Exposed, HostArray, Layout, address_of
from .._devices import Operand
from .._engine import ON_HOST, Destination, Transfer, copy_many
from .._runtime import Place, pace

K = TypeVar("K")

_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


def room_for(array: Operand) -> int:
    return array.nbytes + -array.nbytes % _ALIGNMENT


class Snapshot:
    """Reusable host memory for a copy of a state. It is pinned if any array is on a GPU."""

    def __init__(self) -> None:
        self._block: HostArray | None = None
        self._pinned = False
        self._lease: weakref.ref[Exposed] | None = None

    @property
    def in_use(self) -> bool:
        """Whether anything still refers to the last copies."""
        return self._lease is not None and self._lease() is not None

    def release(self) -> None:
        """The last copies will not be read again, whatever still refers to them."""
        self._lease = None

    async def take(self, operation: Operation, arrays: Mapping[K, Operand]) -> dict[K, Operand]:
        """Copies of these located arrays, which are not empty. They overwrite the last copies."""
        pinned = any(each.span.gpu is not None for each in arrays.values())
        where = Destination(await operation.backend("pinned")) if pinned else ON_HOST
        return await operation.run(Place.LANE, self._take, where, arrays) if arrays else {}

    async def _take(
        self, transfer: Transfer, where: Destination, arrays: Mapping[K, Operand]
    ) -> dict[K, Operand]:
        nbytes, pinned = sum(map(room_for, arrays.values())), where is not ON_HOST
        if self._block is None or len(self._block) < nbytes or pinned > self._pinned:
            self._block = None
            [self._block] = await where.allocate(transfer, [Layout.of(_BYTE, (nbytes,))])
            self._pinned = pinned
        assert self._block is not None
        lease = Exposed(self._block, address_of(self._block), (nbytes,), None, "|u1")
        self._lease, memory = weakref.ref(lease), np.asarray(lease)
        copies, offset = {}, 0
        for key, each in arrays.items():
            copies[key] = where.own(np.ndarray(each.shape, each.dtype, memory, offset))
            offset += room_for(each)
            await pace()
        await copy_many(transfer, [(copies[key], each) for key, each in arrays.items()])
        return copies
