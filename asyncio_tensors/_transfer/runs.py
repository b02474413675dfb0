"""Runs of small records with one header, decoded together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import Array, HostArray
from .._core.limits import MAX_RANK
from .._formats.base import Extent, Layout
from .._runtime.futures import Future
from .context import Transfer
from .copy import place
from .placement import Destination


class Alike(NamedTuple):
    """Records that follow one another with one header, and have not been read."""

    first: Extent
    number: int
    stride: int


def numbered(runs: Iterable[Alike]) -> Iterator[Extent]:
    """Each record of a source, from all of its runs."""
    index = 0
    for first, number, stride in runs:
        for offset in range(first.offset, first.offset + number * stride, stride):
            yield Extent(f"arr_{index}", first.layout, offset)
            index += 1


class Run:
    """Tensors that follow one another in a source, and share a dtype and a shape.

    Attributes:
        name: The first one's. The others are named by number, from `index` on.
        block: The tensor itself if there is one; else all of them, along a first axis.
        start, stride: Where the first record starts in the source, and how long each is.
        taken: How many have been handed out.
        ready: Done when the device has the values.
        borrowed: `block` is part of a large array, which a tensor must not keep alive.
    """

    __slots__ = (
        "block", "borrowed", "count", "index", "layout", "name", "ready", "start", "stride",
        "taken",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        index: int,
        count: int,
        layout: Layout,
        block: Array,
        start: int,
        stride: int,
    ) -> None:
        self.name = name
        self.index = index
        self.count = count
        self.layout = layout
        self.block = block
        self.start = start
        self.stride = stride
        self.taken = 0
        self.ready: Future[None] | None = None
        self.borrowed = False

    @property
    def next_name(self) -> str:
        return f"arr_{self.index + self.taken}" if self.taken else self.name

    def item(self, row: int) -> tuple[str, Array]:
        if self.count == 1:
            return self.name, self.block
        array = self.block[row, ...]
        return f"arr_{self.index + row}", array.T if self.layout.fortran else array

    def rows(self, count: int) -> Array:
        """The next `count` tensors along a first axis."""
        if self.count == 1:
            return self.block[None]
        rows = self.block[self.taken : self.taken + count]
        return rows.transpose(0, *range(rows.ndim - 1, 0, -1)) if self.layout.fortran else rows

    def without_values(self, count: int) -> "Run":
        """A run for the next `count` tensors, whose block, in C order, is yet to be given."""
        start = self.start + self.taken * self.stride
        layout = self.layout._replace(fortran=False)
        return Run(self.next_name, self.index + self.taken, count, layout, None, start, self.stride)


def _strided(data: memoryview, offset: int, shape: tuple[int, int], stride: int) -> HostArray:
    return np.ndarray(shape, np.uint8, data, offset, (stride, 1))


def count_alike(
    data: memoryview,
    layout: Layout,
    stride: int,
    recall: Callable[[memoryview], tuple[int, Layout] | None],
) -> int:
    """How many whole records like the first are in `data`, which starts at the first's values."""
    nbytes = layout.nbytes
    size, more = stride - nbytes, (len(data) - nbytes) // stride
    if not more or len(layout.shape) == MAX_RANK or recall(data[nbytes:]) != (size, layout):
        return 1
    headers: Any = _strided(data, nbytes, (more, size), stride)
    if size % 8 == 0:
        headers = headers.view(np.uint64)
    done, step = 1, 32
    while done < more:  # in growing steps, so that short runs cost little
        same = headers[done : done + step] == headers[0]
        if not same.all():
            return 1 + done + int(same.all(axis=1).argmin())
        done, step = done + step, step * 32
    return 1 + more


def decode_run(data: memoryview, layout: Layout, count: int, stride: int) -> HostArray:
    """A copy of the values of `count` records, as `Run.block` holds them."""
    shape = layout.shape[::-1] if layout.fortran else layout.shape
    if count == 1 and layout.nbytes:
        tensor = np.ndarray(shape, layout.dtype, bytearray(data[: layout.nbytes]))
        return tensor.T if layout.fortran else tensor
    block = np.ndarray(layout.shape if count == 1 else (count, *shape), layout.dtype)
    if layout.nbytes:
        rows = (count, layout.nbytes)
        np.ndarray(rows, np.uint8, block)[...] = _strided(data, 0, rows, stride)
    return block


async def place_runs(transfer: Transfer, destination: Destination, runs: Sequence[Run]) -> None:
    """Move runs from the host to their device."""
    blocks = await place(transfer, destination, [run.block for run in runs])
    for run, block in zip(runs, blocks, strict=True):
        run.block = block
