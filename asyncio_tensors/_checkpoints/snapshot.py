"""A copy of a state's arrays on the host, in memory that is kept for the next."""

import weakref
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from .._api import Operation
from .._core import Exposed, HostArray, Layout, address_of
from .._devices import Operand
from .._engine import ON_HOST, Destination, Transfer, copy_many
from .._runtime import HUGE_PAGE, Place, mapped_bytes, pace, set_inherited

K = TypeVar("K")

_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


def room_for(array: Operand) -> int:
    return array.nbytes + -array.nbytes % _ALIGNMENT


def _mapping_under(pinned: HostArray) -> HostArray | None:
    """None if it shares its pages, as a small array does."""
    base: object = pinned
    while isinstance(base, np.ndarray):
        base = base.base
    return base.owner if isinstance(base, Exposed) and isinstance(base.owner, np.ndarray) else None


class Snapshot:
    """Reusable host memory for a copy of a state. It is pinned if any array is on a GPU.

    A forked child, such as a data loader's worker, does not inherit it: Linux would copy all of it
    for each child if it is pinned, and else at the next save. Only copies that are `lent` to the
    caller are inherited, until `withhold`.
    """

    def __init__(self, *, lent: bool = False) -> None:
        self._lent = lent
        self._block: HostArray | None = None
        self._mapping: HostArray | None = None
        self._pinned = False
        self._lease: weakref.ref[Exposed] | None = None

    @property
    def in_use(self) -> bool:
        """Whether anything still refers to the last copies."""
        return self._lease is not None and self._lease() is not None

    def withhold(self) -> None:
        if self._mapping is not None:
            set_inherited(self._mapping, False)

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
            self._block = self._mapping = None
            if pinned or nbytes < HUGE_PAGE:
                [block] = await where.allocate(transfer, [Layout.of(_BYTE, (nbytes,))])
                self._mapping = _mapping_under(block) if pinned else None
            else:
                block = self._mapping = mapped_bytes(nbytes)
            self._block, self._pinned = block, pinned
        assert self._block is not None
        if self._mapping is not None:
            set_inherited(self._mapping, self._lent)
        lease = Exposed(self._block, address_of(self._block), (nbytes,), None, "|u1")
        self._lease, memory = weakref.ref(lease), np.asarray(lease)
        copies, offset = {}, 0
        for key, each in arrays.items():
            copies[key] = where.own(np.ndarray(each.shape, each.dtype, memory, offset))
            offset += room_for(each)
            await pace()
        await copy_many(transfer, [(copies[key], each) for key, each in arrays.items()])
        return copies
