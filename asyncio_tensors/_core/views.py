"""Memoryviews that threads may share.

Without the GIL, CPython loses count of the slices of a buffer when two threads make or free them
at once, and then releases it under those that are left (python/cpython#155606). So there, the count
starts too high to reach zero, and the buffer is released when its last view is freed.
"""

import ctypes
import gc
import sysconfig
from collections.abc import Callable
from typing import Any

_SECOND_FIELD = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_SPARE_COUNT = 1 << 30
_FULL_READ_ONLY = 0x11C  # PyBUF_FULL_RO


def _second_field(address: int) -> ctypes.c_ssize_t:
    """A memoryview's managed buffer, and a managed buffer's count of views, are both there."""
    return ctypes.c_ssize_t.from_address(address + _SECOND_FIELD)


def _layout_is_known() -> bool:
    view = memoryview(b"")
    views, managed = [view, view[:], view[:]], id(gc.get_referents(view)[0])
    return _second_field(id(view)).value == managed and _second_field(managed).value == len(views)


def _guarded_view(buffer: Any) -> memoryview:
    view: Any = memoryview(buffer)
    if isinstance(buffer, memoryview):  # its count is the caller's, so take one of our own
        view = view.__buffer__(_FULL_READ_ONLY)
    _second_field(_second_field(id(view)).value).value += _SPARE_COUNT
    guarded: memoryview = view
    return guarded


# A debug build asserts that the count ends at zero.
_GUARDED = sysconfig.get_config_var("Py_GIL_DISABLED") and not sysconfig.get_config_var("Py_DEBUG")

view_of: Callable[[Any], memoryview] = (
    _guarded_view if _GUARDED and _layout_is_known() else memoryview
)
"""Use this in place of `memoryview(buffer)` and `array.data`."""
