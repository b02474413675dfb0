"""The one kernel: a copy between any two strided layouts on a GPU.

It includes no header, so NVRTC alone can build it.
"""

import numpy as np

from .._core.dtypes import HostArray
from .planner import CopyPlan

NAME = "strided_copy"
THREADS = 256
_MAX_BLOCKS = 1 << 16
_MAX_AXES = 64  # merged axes have two or more positions, so no array that fits in memory has more

SOURCE = f"""
struct Layout {{
    long long target, source, count, unit, rank;
    long long shape[{_MAX_AXES}], target_strides[{_MAX_AXES}], source_strides[{_MAX_AXES}];
}};

struct __align__(16) Wide {{ long long low, high; }};

extern "C" __global__ void {NAME}(const Layout layout) {{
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
    return min(-(-count // THREADS), _MAX_BLOCKS), layout
