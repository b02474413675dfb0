"""Device memory and ordered copies. Nothing here knows a format or a source."""

from .base import Consumer, Copies, Copy, DeviceBackend, Fence, Stream
from .cuda import current_consumer, current_gpu
from .host import HOST, CpuDevice, HostStream, copy_all
from .operands import (
    Operand,
    check_no_objects,
    is_instance,
    is_plain_array,
    matched_operands,
    operand,
    span_of,
)
from .registry import gpu_named, known_backend, known_gpu, open_backend
from .strided import Method, plan_copy
