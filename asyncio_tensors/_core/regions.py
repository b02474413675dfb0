"""NumPy's basic indexing, as arithmetic on layouts."""

import operator
from dataclasses import dataclass
from typing import Any

from .dtypes import Shape
from .limits import MAX_RANK
from .spans import Span


@dataclass(frozen=True, slots=True)
class Region:
    """Part of a tensor.

    Attributes:
        shape: Of the result.
        picks: For each of the tensor's axes, the positions that are taken, in the result's order.
        axes: For each of the tensor's axes, which of the result's it becomes, if any.
    """

    shape: Shape
    picks: tuple[range, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def of(index: object, shape: Shape) -> "Region":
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


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    try:
        if not isinstance(item, bool) and not getattr(item, "ndim", 0):
            return operator.index(item)
    except TypeError:
        pass
    raise IndexError(
        f"a region is made of integers, slices, ... and None, not {type(item).__name__}"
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
