"""Calls on the CUDA driver itself, to start CUDA with the GIL released, and for the core.

Starting the driver, and a GPU's context, can each take seconds. CuPy's `getDeviceCount` and
`setDevice` would do both while holding the GIL, which stops every loop in the process. Failures
are left for CuPy to meet again and to report.
"""

import ctypes
import threading
from contextlib import suppress
from typing import Any

from .._native import Driver

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_thread_state = threading.local()


def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def start_driver() -> None:
    with suppress(OSError):
        _library().cuInit(0)


def start_context(gpu: int) -> Driver | None:
    """Start the primary context, and give the functions by which the core uses it.

    CuPy and torch share that context. It lasts as long as the process.
    """
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with suppress(OSError):
        driver = _library()
        if driver.cuDeviceGet(ctypes.pointer(device), gpu) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)
        if context.value:
            return Driver(
                driver.cuMemcpyHtoDAsync_v2,
                driver.cuEventRecord,
                driver.cuEventSynchronize,
                context=context.value,
                select=driver.cuCtxSetCurrent,
                exchange_capture=driver.cuThreadExchangeStreamCaptureMode,
            )
    return None


def gpu_count() -> int:
    """How many GPUs the driver sees, whether or not there is CuPy."""
    count = ctypes.c_int()
    with suppress(OSError, AttributeError):
        driver = _library()
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.pointer(count))
    return count.value


def started_gpus() -> list[int]:
    """Those whose primary context has been started, by anybody in this process."""
    started = []
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    with suppress(OSError, AttributeError):
        driver = _library()
        for gpu in range(gpu_count()):
            failed = driver.cuDeviceGet(ctypes.pointer(device), gpu) or (
                driver.cuDevicePrimaryCtxGetState(
                    device, ctypes.pointer(flags), ctypes.pointer(active)
                )
            )
            if not failed and active.value:
                started.append(gpu)
    return started


def relax_capture_mode() -> None:
    """Exempt this library thread from the rules of a graph capture on another.

    While torch captures, in its default mode, `cudaMalloc` or a wait on any thread would fail, and
    spoil the graph. CuPy does not offer this call.
    """
    if not hasattr(_thread_state, "relaxed"):
        _thread_state.relaxed = True
        with suppress(OSError, AttributeError):
            _library().cuThreadExchangeStreamCaptureMode(ctypes.pointer(ctypes.c_int(_RELAXED)))
