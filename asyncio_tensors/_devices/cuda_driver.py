"""Starts CUDA with the GIL released.

Starting the driver, and a GPU's context, can each take seconds. CuPy's `getDeviceCount` and
`setDevice` would do both while holding the GIL, which stops every loop in the process. Failures
are left for CuPy to meet again and to report.
"""

import ctypes
import sys
from contextlib import suppress
from typing import Any


def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def start_driver() -> None:
    with suppress(OSError):
        _library().cuInit(0)


def start_context(gpu: int) -> None:
    """Start the primary context, which CuPy and torch share. It lasts as long as the process."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with suppress(OSError):
        driver = _library()
        if driver.cuDeviceGet(ctypes.pointer(device), gpu) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)
