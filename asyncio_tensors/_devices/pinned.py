"""NumPy arrays in page-locked memory."""

import _thread
import warnings
import weakref
from contextlib import suppress

from .._core.dtypes import DType, HostArray, Shape
from .._core.errors import DeviceError
from .._core.spans import Span
from .._runtime.memory import HUGE_PAGE, mapped_bytes
from .base import strided_bytes
from .cuda import Cuda, register
from .host import HOST, Allocation, Host


def _release(cuda: Cuda, span: Span) -> None:
    # Unregistering waits for the GPU, and a finalizer may run on the caller's loop, under any
    # lock. So it gets a bare thread, which keeps the memory mapped until then.
    with suppress(RuntimeError):
        _thread.start_new_thread(lambda: cuda.unregister(span.address), ())


class Pinned(Host):
    name = "pinned"
    pinned = True
    instant = False

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda

    def empty(
        self, shape: Shape, dtype: DType, consumer: object, strides: Shape | None = None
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
        weakref.finalize(allocation, _release, self._cuda, span).atexit = False
        return allocation
