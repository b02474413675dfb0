"""Strided copies on a GPU: the choice of method, and their kernel.

The kernel includes no header, so NVRTC alone can build it.
"""

from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import or_

import numpy as np

from .._core import HostArray, Span, simplify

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


KERNEL_NAME = "strided_copy"
KERNEL_THREADS = 256
_MAX_BLOCKS = 1 << 16
_MAX_AXES = 64  # merged axes have two or more positions, so no array that fits in memory has more

KERNEL_SOURCE = f"""
struct Layout {{
    long long target, source, count, unit, rank;
    long long shape[{_MAX_AXES}], target_strides[{_MAX_AXES}], source_strides[{_MAX_AXES}];
}};

struct __align__(16) Wide {{ long long low, high; }};

extern "C" __global__ void {KERNEL_NAME}(const Layout layout) {{
    const long long step = (long long)gridDim.x * blockDim.x;
    const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (long long i = first; i < layout.count; i += step) {{
        long long rest = i, target = layout.target, source = layout.source;
        for (int axis = (int)layout.rank - 1; axis >= 0; --axis) {{
            const long long index = rest % layout.shape[axis];
            rest /= layout.shape[axis];
            target += index * layout.target_strides[axis];
            source += index * layout.source_strides[axis];
        }}
        switch (layout.unit) {{
            case 16: *(Wide*)target = *(const Wide*)source; break;
            case 8: *(long long*)target = *(const long long*)source; break;
            case 4: *(int*)target = *(const int*)source; break;
            case 2: *(short*)target = *(const short*)source; break;
            default: *(char*)target = *(const char*)source;
        }}
    }}
}}
"""

_LAYOUT = np.dtype(
    [(name, np.int64) for name in ("target", "source", "count", "unit", "rank")]
    + [(name, np.int64, _MAX_AXES) for name in ("shape", "target_strides", "source_strides")]
)


def grid_blocks(count: int) -> int:
    return min(-(-count // KERNEL_THREADS), _MAX_BLOCKS)


def launch_arguments(plan: CopyPlan) -> tuple[int, HostArray]:
    """The number of blocks, and the kernel's argument: CuPy passes a one-element array by value."""
    unit, rank = plan.unit, len(plan.target.shape)
    count = plan.target.nbytes // unit
    layout = np.zeros(1, _LAYOUT)
    layout["count"], layout["unit"], layout["rank"] = count, unit, rank
    layout["shape"][0, :rank] = (*plan.target.shape[:-1], plan.target.shape[-1] // unit)
    for name, span in (("target", plan.target), ("source", plan.source)):
        layout[name] = span.address
        layout[f"{name}_strides"][0, :rank] = (*span.strides[:-1], span.strides[-1] * unit)
    return grid_blocks(count), layout
