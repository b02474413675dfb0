"""Outs that share memory, as tied weights do. Lanes that filled them at once would race.

So each is read into a private array, and copied into place afterwards. The tensors must agree
wherever their outs overlap.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Generic, TypeVar

import numpy as np

from .._core import Exposed, HostArray, Span, byte_view
from .._devices import HOST, Operand
from .._runtime import host_empty, pace
from .copy import copy_values
from .transfer import Transfer

K = TypeVar("K")

_MOST_WORK = 10_000
_MOST_IN_PAIRS = 16
_NO_PERIOD = 1 << 80


def _share_memory(one: Span, other: Span) -> bool:
    """NumPy looks only at the addresses, so they may be a GPU's."""
    first, second = (
        np.asarray(Exposed(None, s.address, s.shape, s.strides, "|u1")) for s in (one, other)
    )
    try:
        return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[call-overload,no-any-return,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


async def _split(spans: Mapping[K, Span], period: int) -> list[dict[K, Span]]:
    """The groups of two or more that meet when memory is wound round a circle of `period` bytes."""
    arcs = []
    for key, span in spans.items():
        strides = tuple(stride if stride % period else 0 for stride in span.strides)
        low, high = span.at(0, span.shape, strides).bounds()
        start = (low + (0 if span.gpu is None else span.gpu + 1 << 64)) % period
        arcs.append((start, start + high - low, key))
        await pace()
    arcs.sort(key=lambda arc: arc[0])
    wrapped = max(end for _, end, _ in arcs) - period  # how far the last group reaches round
    groups: list[dict[K, Span]] = [{}]
    reach = wrapped
    for start, end, key in arcs:
        if start >= reach:
            groups.append({})
        groups[-1][key], reach = spans[key], max(reach, end)
        await pace()
    if groups[0] and len(groups) > 1:
        groups[0].update(groups.pop())
    return [group for group in groups if len(group) > 1]


async def _tangles(spans: Mapping[K, Span], below: int = _NO_PERIOD) -> list[list[K]]:
    """Groups that may share memory within them, and share none between them.

    Comparing all in pairs would take quadratic time. So they are told apart by their bounds, then
    by their places in a row, as a matrix's columns are, and so on for each stride `below` that.
    """
    found = []
    for near in await _split(spans, _NO_PERIOD):
        period = 0
        for span in near.values():
            strides = (step for step in map(abs, span.strides) if 1 < step < below)
            period = math.gcd(period, max(strides, default=0))
            await pace()
        if period > 1:
            for group in await _split(near, period):
                found += await _tangles(group, period)
        elif len(near) > _MOST_IN_PAIRS:
            found.append(list(near))
        else:
            sharing = set()
            for one, other in combinations(near, 2):
                if _share_memory(near[one], near[other]):
                    sharing |= {one, other}
                await pace()
            found.append([key for key in near if key in sharing])
    return found


def _private(out: Operand) -> Operand:
    array = host_empty(out.shape, out.dtype)
    return replace(out, array=array, span=Span.of(array), backend=HOST, producer=None)


def _same_bytes(one: HostArray, other: HostArray) -> bool:
    first, second = (np.frombuffer(byte_view(each), np.uint8) for each in (one, other))
    return np.array_equal(first, second)


class Overlaps(Generic[K]):
    """Finds outs that share memory, and fills them safely. `name` words a key for an error.

    Attributes:
        private: After `find`, the array to read into in place of each out that may overlap another.
    """

    def __init__(self, outs: Mapping[K, Operand], name: Callable[[K], str]) -> None:
        self.private: dict[K, Operand] = {}
        self._outs = outs
        self._name = name
        self._groups: dict[K, int] = {}

    async def find(self) -> None:
        spans = {}
        for key, out in self._outs.items():
            if out.nbytes:
                spans[key] = out.span.merged()
            await pace()
        for number, group in enumerate(await _tangles(spans) if len(spans) > 1 else ()):
            self._groups |= dict.fromkeys(group, number)
        for key in filter(self._groups.__contains__, spans):
            self.private[key] = _private(self._outs[key])
            await pace()

    async def deliver(self, transfer: Transfer, filled: Collection[K] | None = None) -> None:
        """Copy the private arrays, or those that were `filled`, into their outs."""
        keys = [key for key in self.private if filled is None or key in filled]
        await transfer.drain()
        last = {}
        for key in keys:
            await copy_values(transfer, self._outs[key], self.private[key])
            last[self._groups[key]] = key
        for place, key in enumerate(keys):
            if key != last[self._groups[key]]:
                await copy_values(transfer, now := _private(self._outs[key]), self._outs[key])
                if not await transfer.proactor.offload(
                    _same_bytes, now.array, self.private[key].array
                ):
                    raise ValueError(
                        f"{self._name(key)} shares memory with "
                        f"{await self._partners(key, keys[place + 1 :])}, "
                        "but their stored values differ"
                    )

    async def _partners(self, key: K, later: list[K]) -> str:
        span, names = self._outs[key].span.merged(), list[str]()
        for other in later:
            near = self._groups[other] == self._groups[key] and len(names) < 8
            if near and _share_memory(span, self._outs[other].span.merged()):
                names.append(self._name(other))
            await pace()
        return ", ".join(names)
