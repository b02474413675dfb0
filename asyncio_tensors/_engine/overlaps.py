"""Outs that share memory, as tied weights do. Lanes that filled them at once would race.

So each is read into a private array, and copied into place afterwards. The tensors must agree
wherever their outs overlap.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from .._core import Exposed, HostArray, Span, byte_view
from .._devices import HOST, Operand
from .._runtime import host_empty, pace
from .copy import copy_values
from .transfer import Transfer

K = TypeVar("K")

_MOST_WORK = 10_000


def _share_memory(one: Span, other: Span) -> bool:
    """NumPy looks only at the addresses, so they may be a GPU's."""
    one, other = one.merged(), other.merged()
    first, second = (
        np.asarray(Exposed(None, s.address, s.shape, s.strides, "|u1")) for s in (one, other)
    )
    try:
        return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[call-overload,no-any-return,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _private(out: Operand) -> Operand:
    array = host_empty(out.shape, out.dtype)
    return replace(out, array=array, span=Span.of(array), backend=HOST, producer=None)


def _same_bytes(one: HostArray, other: HostArray) -> bool:
    first, second = (np.frombuffer(byte_view(each), np.uint8) for each in (one, other))
    return np.array_equal(first, second)


class Overlaps(Generic[K]):
    """Finds outs that share memory, and fills them safely. `name` words a key for an error.

    Attributes:
        private: After `find`, the array to read into in place of each out that overlaps another.
    """

    def __init__(self, outs: Mapping[K, Operand], name: Callable[[K], str]) -> None:
        self.private: dict[K, Operand] = {}
        self._outs = outs
        self._name = name
        self._partners: defaultdict[K, list[K]] = defaultdict(list)

    async def find(self) -> None:
        extents = []
        for key, out in self._outs.items():
            if out.nbytes:
                extents.append(
                    (-1 if out.span.gpu is None else out.span.gpu, *out.span.bounds(), key)
                )
            await pace()
        reaching: list[tuple[int, int, K]] = []
        for gpu, low, high, key in sorted(extents, key=lambda extent: extent[:2]):
            reaching = [each for each in reaching if each[0] == gpu and each[1] > low]
            for _, _, other in reaching:
                if _share_memory(self._outs[key].span, self._outs[other].span):
                    self._partners[key].append(other)
                    self._partners[other].append(key)
                await pace()
            reaching.append((gpu, high, key))
        self.private = {
            key: _private(out) for key, out in self._outs.items() if key in self._partners
        }

    async def deliver(self, transfer: Transfer, filled: Collection[K] | None = None) -> None:
        """Copy the private arrays, or those that were `filled`, into their outs."""
        keys = [key for key in self.private if filled is None or key in filled]
        await transfer.drain()
        for key in keys:
            await copy_values(transfer, self._outs[key], self.private[key])
        for place, key in enumerate(keys):
            if later := [other for other in self._partners[key] if other in keys[place:]]:
                await copy_values(transfer, now := _private(self._outs[key]), self._outs[key])
                if not await transfer.proactor.offload(
                    _same_bytes, now.array, self.private[key].array
                ):
                    others = ", ".join(map(self._name, later[:8]))
                    raise ValueError(
                        f"{self._name(key)} shares memory with {others}, "
                        "but their stored values differ"
                    )
