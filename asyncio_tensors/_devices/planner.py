"""Chooses how a GPU makes a strided copy. This is arithmetic only."""

from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import or_

from .._core.spans import Span, merge_axes

MAX_PITCH = 2**31 - 1
_NARROW_ROW_BYTES = 64
_FEW_ROWS = 4096
_WIDEST_UNIT = 16


class Method(Enum):
    FLAT = "one run of bytes"
    PITCHED = "equal rows at a fixed distance"
    PACKED = "element by element, in a kernel"


@dataclass(frozen=True, slots=True)
class CopyPlan:
    """Two spans of one shape that pair up the same bytes as those that were planned for."""

    method: Method
    target: Span
    source: Span

    @property
    def unit(self) -> int:
        """The widest word that a kernel may move: it divides every run, address and stride."""
        spans = (self.target, self.source)
        if any(span.strides[-1] != 1 for span in spans):
            return 1
        numbers = [n for span in spans for n in (span.address, *map(abs, span.strides[:-1]))]
        bits = reduce(or_, numbers, self.target.shape[-1] | _WIDEST_UNIT)
        return bits & -bits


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


def plan_copy(target: Span, source: Span) -> CopyPlan:
    """The spans have one shape, and do not overlap."""
    if not (target.flat and source.flat):  # most copies are a slot's, and flat already
        target, source = simplify(target, source)
    if target.flat and source.flat:
        return CopyPlan(Method.FLAT, target, source)
    if len(target.shape) == 1:  # single bytes at a distance are rows of one byte
        target, source = (s.at(0, (*s.shape, 1), (*s.strides, 1)) for s in (target, source))
    if len(target.shape) == 2:
        rows, width = target.shape
        # A copy engine pays for each row, so very many narrow ones are faster in a kernel.
        if (width >= _NARROW_ROW_BYTES or rows <= _FEW_ROWS) and all(
            span.strides[1] == 1 and width <= span.strides[0] <= MAX_PITCH
            for span in (target, source)
        ):
            return CopyPlan(Method.PITCHED, target, source)
    return CopyPlan(Method.PACKED, target, source)
