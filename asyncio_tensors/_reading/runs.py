"""Runs: tensors of one dtype and shape that follow one another, and are read together."""

import numpy as np

from .._core import Array, DType, HostArray, Layout
from .._runtime import Future

RUN_OVERHEAD_BYTES = 1024


class Run:
    """Tensors that follow one another in a source, and share a dtype and a shape.

    Attributes:
        name: The first one's. The others are named by number, from `index` on.
        block: The tensor itself if there is one; else all of them, along a first axis.
        start, stride: Where the first record starts in the source, and how long each is.
        cost: What it counts against a budget of bytes.
        taken: How many have been handed out.
        ready: Done when the device has the values.
        borrowed: `block` is part of a large array, which a tensor must not keep alive.
    """

    __slots__ = (
        "block", "borrowed", "cost", "count", "index", "layout", "name", "ready", "start",
        "stride", "taken",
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
        self.cost = count * max(stride, layout.nbytes) + RUN_OVERHEAD_BYTES
        self.taken = 0
        self.ready: Future[None] | None = None
        self.borrowed = False

    def lie_in(self, memory: HostArray, offset: int) -> None:
        """Take as its values those that lie end to end, as stored, from `offset` on."""
        dtype, shape, _, fortran = layout = self.layout
        if self.count > 1:
            self.block = np.ndarray((self.count, *layout.stored_shape), dtype, memory, offset)
        else:
            self.block = np.ndarray(shape, dtype, memory, offset, None, "F" if fortran else "C")

    def hold(self, block: Array, dtype: DType) -> None:
        """Take these values, which were cast to `dtype` if that is another."""
        self.block, layout = block, self.layout
        self.layout = Layout.of(dtype, layout.shape, layout.fortran)
        self.cost = self.count * max(self.stride, self.layout.nbytes) + RUN_OVERHEAD_BYTES

    @property
    def end(self) -> int:
        return self.start + self.count * self.stride

    @property
    def is_message(self) -> bool:
        """Its `block` is then a `Message`, and its `layout` only tells that one's size."""
        return isinstance(self.block, dict)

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
