"""Strided layouts of bytes, in host or GPU memory.

A span has no dtype: an element's bytes are its last axis. So a transfer may be cut at any byte,
and a change of byte order is one more reversed axis. Its bytes in C order are what a file holds.
Only a cast needs a span of elements, whose addresses are those of whole values.
A region, which is NumPy's basic indexing, is arithmetic on spans.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from .dtypes import HostArray, Shape
from .limits import MAX_RANK
from .views import view_of


class Exposed:
    """Shows NumPy some host memory, and keeps that memory's owner alive."""

    def __init__(
        self, owner: object, address: int, shape: Shape, strides: Shape | None, typestr: str
    ):
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "descr": [("", typestr)],  # optional, but without it a void type crashes NumPy 2.1
        }


def address_of(array: HostArray) -> int:
    return array.ctypes.data


class Span:
    """Bytes at `address + index · strides`, on GPU number `gpu` or else on the host."""

    __slots__ = ("address", "gpu", "nbytes", "owner", "shape", "strides")

    def __init__(
        self, address: int, shape: Shape, strides: Shape, owner: Any, gpu: int | None = None
    ) -> None:
        self.address = address
        self.shape = shape
        self.strides = strides
        self.owner = owner
        self.gpu = gpu
        self.nbytes = math.prod(shape)

    @staticmethod
    def of(array: HostArray) -> "Span":
        return Span(address_of(array), (*array.shape, array.itemsize), (*array.strides, 1), array)

    @staticmethod
    def of_bytes(buffer: bytes | memoryview) -> "Span":
        array = np.frombuffer(buffer, np.uint8)
        return Span(address_of(array), array.shape, (1,), array)

    def at(self, offset: int, shape: Shape, strides: Shape) -> "Span":
        """Another layout of the same memory, `offset` bytes on."""
        return Span(self.address + offset, shape, strides, self.owner, self.gpu)

    def packed(self, offset: int, shape: Shape) -> "Span":
        """A C-order layout of the same memory, `offset` bytes on."""
        return self.at(offset, shape, c_strides(shape))

    def transposed(self) -> "Span":
        """The same elements, with their axes in reverse order."""
        return self.at(
            0, (*self.shape[-2::-1], self.shape[-1]), (*self.strides[-2::-1], self.strides[-1])
        )

    def elements(self) -> "Span":
        """The span without the axis of an element's bytes. Its `nbytes` then counts elements."""
        return self.at(0, self.shape[:-1] or (1,), self.strides[:-1] or (self.shape[-1],))

    def with_bytes(self, itemsize: int) -> "Span":
        """The reverse of `elements`."""
        return self.at(0, (*self.shape, itemsize), (*self.strides, 1))

    def permuted(self, order: Sequence[int]) -> "Span":
        """The same elements, with their axes in this order."""
        axes = (*order, -1)
        return self.at(0, tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def swapped(self, unit: int) -> "Span":
        """The same elements, with every `unit` bytes in reverse order."""
        shape = (*self.shape[:-1], self.shape[-1] // unit, unit)
        return self.at(unit - 1, shape, (*self.strides[:-1], unit, -1))

    def merged(self) -> "Span":
        """The same bytes in the same order, with as few axes as possible."""
        return merge_axes(self, self)[0]

    @property
    def flat(self) -> bool:
        """Whether a merged span is one run of bytes."""
        return self.strides == (1,)

    def bounds(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(step for step in reach if step < 0)
        return self.address + low, self.address + sum(reach) - low + 1

    def may_overlap(self, other: "Span") -> bool:
        if self.gpu != other.gpu or not self.nbytes or not other.nbytes:
            return False
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        return low < other_high and other_low < high

    def blocks(self, start: int, stop: int) -> Iterator["Span"]:
        """Cover bytes `start` to `stop`, in order, with at most two blocks for each axis."""
        if start >= stop:
            return
        row = self.nbytes // self.shape[0]
        first, last = -(-start // row), stop // row
        if first > last:
            yield from self._row(last).blocks(start - last * row, stop - last * row)
            return
        if start % row:
            yield from self._row(first - 1).blocks(start % row, row)
        if first < last:
            yield self.at(first * self.strides[0], (last - first, *self.shape[1:]), self.strides)
        if stop % row:
            yield from self._row(last).blocks(0, stop % row)

    def _row(self, index: int) -> "Span":
        return self.at(index * self.strides[0], self.shape[1:], self.strides[1:])

    def array(self, typestr: str = "|u1") -> HostArray:
        """A NumPy view of a host span, with one `typestr` at each of its addresses."""
        assert self.gpu is None
        return np.asarray(Exposed(self.owner, self.address, self.shape, self.strides, typestr))

    def view(self) -> memoryview:
        """The bytes of a flat host span."""
        return view_of(self.array())


def c_strides(shape: Shape, itemsize: int = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def merge_axes(first: Span, second: Span) -> tuple[Span, Span]:
    """Join the neighbouring axes that are contiguous in both of two spans of one shape."""
    axes: list[tuple[int, int, int]] = []
    for size, one, other in zip(first.shape, first.strides, second.strides, strict=True):
        if axes and axes[-1][1:] == (size * one, size * other):
            axes[-1] = (axes[-1][0] * size, one, other)
        elif size != 1:
            axes.append((size, one, other))
    if not axes or not first.nbytes:
        axes = [(first.nbytes, 1, 1)]
    shape, ones, others = zip(*axes, strict=True)
    return first.at(0, shape, ones), second.at(0, shape, others)


def simplify(target: Span, source: Span) -> tuple[Span, Span]:
    """Flip, sort and merge axes, so that the target is written forwards with the fewest."""
    axes = []
    target_shift = source_shift = 0
    for size, into, out_of in zip(target.shape, target.strides, source.strides, strict=True):
        if into < 0:
            target_shift += (size - 1) * into
            source_shift += (size - 1) * out_of
            axes.append((size, -into, -out_of))
        else:
            axes.append((size, into, out_of))
    shape, intos, out_ofs = zip(*sorted(axes, key=lambda axis: -axis[1]), strict=True)
    return merge_axes(
        target.at(target_shift, shape, intos), source.at(source_shift, shape, out_ofs)
    )


@dataclass(frozen=True, slots=True)
class Region:
    """Part of a tensor.

    Attributes:
        shape: Of the result.
        picks: For each of the tensor's axes, the positions that are taken, in the result's order.
        axes: For each of the tensor's axes, which of the result's it becomes, if any.
        rows: If an array chose them, the rows to gather first. `picks` then apply to those.
    """

    shape: Shape
    picks: tuple[range, ...]
    axes: tuple[int | None, ...]
    rows: npt.NDArray[np.int64] | None = None

    @staticmethod
    def of(index: object, shape: Shape) -> "Region":
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if shape and (isinstance(first, list) or getattr(first, "ndim", False)):
            rows = row_numbers(first, shape[0])
            return replace(Region.of((slice(None), *rest), (len(rows), *shape[1:])), rows=rows)
        result: list[int] = []
        picks: list[range] = []
        axes: list[int | None] = []
        for item in _expanded(index, len(shape)):
            if item is None:
                result.append(1)
                continue
            size = shape[len(picks)]
            if isinstance(item, slice):
                picks.append(range(size)[item])
                axes.append(len(result))
                result.append(len(picks[-1]))
            elif -size <= item < size:
                picks.append(range(size)[item % size :][:1])
                axes.append(None)
            else:
                raise IndexError(f"index {item} is out of bounds for axis {len(picks)} of {shape}")
        if len(result) > MAX_RANK:
            raise IndexError(f"the region has {len(result)} axes; an array has at most {MAX_RANK}")
        return Region(tuple(result), tuple(picks), tuple(axes))

    @property
    def ascending(self) -> list[range]:
        """`picks`, in the order of the tensor's bytes."""
        return [
            range(p[0], p[0] + 1) if len(p) == 1 else p[::-1] if p.step < 0 else p
            for p in self.picks
        ]

    def within(self, whole: Span) -> Span:
        """Its part of a tensor's bytes, with the tensor's own axes, each ascending."""
        pairs = list(zip(self.ascending, whole.strides, strict=False))
        return whole.at(
            sum(pick.start * stride for pick, stride in pairs),
            (*(len(pick) for pick, _ in pairs), whole.shape[-1]),
            (*(pick.step * stride for pick, stride in pairs), 1),
        )

    def in_result(self, span: Span) -> Span:
        """The memory of a result, with the tensor's own axes, each ascending."""
        shift, strides = 0, []
        for pick, axis in zip(self.picks, self.axes, strict=True):
            stride = 0 if axis is None else span.strides[axis]
            if pick.step < 0:
                shift, stride = shift + (len(pick) - 1) * stride, -stride
            strides.append(stride)
        return span.at(shift, (*map(len, self.picks), span.shape[-1]), (*strides, 1))


def row_numbers(given: object, count: int) -> npt.NDArray[np.int64]:
    """A new array of these numbers among `count` rows. Negative ones count from the end."""
    rows = np.asarray(given)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise IndexError(f"row numbers are integers along one axis, not {rows.dtype} {rows.shape}")
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -count <= row < count:
            raise IndexError(f"there is no row {row:,} among {count:,}")
    numbers = rows.astype(np.int64)
    numbers[numbers < 0] += count
    return numbers


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    try:
        if not isinstance(item, bool) and not getattr(item, "ndim", 0):
            return operator.index(item)
    except TypeError:
        pass
    raise IndexError(
        "a region is made of integers, slices, ... and None, after an array of row numbers if any; "
        f"not {type(item).__name__}"
    )


def _expanded(index: object, rank: int) -> list[Any]:
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    if items.count(...) > 1:
        raise IndexError("a region can have only one ...")
    used = sum(item is not None and item is not ... for item in items)
    if used > rank:
        raise IndexError(f"the region has {used} indices, but the tensor has {rank} axes")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (rank - used)
    return items
