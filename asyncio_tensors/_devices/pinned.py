"""NumPy arrays in page-locked memory."""

import warnings
from functools import partial

from .._core import DeviceError, DType, HostArray, Shape, Span
from .._runtime import HUGE_PAGE, mapped_bytes, release_later
from .base import Consumer, strided_bytes
from .cuda import Cuda, register
from .host import HOST, Allocation, Host


class Pinned(Host):
    name = "pinned"
    pinned = True
    instant = False

    def __init__(self, cuda: Cuda) -> None:
        """Memory is pinned for every GPU, but that takes the context of one."""
        self._cuda = cuda

    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> HostArray:
        try:
            allocation = self._allocate(max(1, strided_bytes(shape, dtype, strides)))
        except DeviceError as error:
            message = f"could not pin memory, so it will be pageable: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return HOST.empty(shape, dtype, consumer, strides)
        return allocation.array(shape, dtype, strides)

    def _allocate(self, nbytes: int) -> Allocation:
        cupy = self._cuda.cupy
        if nbytes <= HUGE_PAGE:  # CuPy's pool rounds up to a power of two, but is quick
            with self._cuda.selected():
                block = cupy.cuda.alloc_pinned_memory(nbytes)
            return Allocation(self, block, block.ptr, nbytes)
        span = Span.of(mapped_bytes(nbytes))
        with self._cuda.selected():
            register(cupy, span)
        allocation = Allocation(self, span, span.address, nbytes)
        release_later(allocation, partial(self._cuda.unregister, span))
        return allocation
