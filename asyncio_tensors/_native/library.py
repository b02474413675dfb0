"""Loads the core, and declares its functions."""

import ctypes
import shlex
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import build

_REBUILD = f"build it with: {shlex.join([sys.executable, build.__file__])}"

try:
    _holding, _releasing = ctypes.PyDLL(str(build.LIBRARY)), ctypes.CDLL(str(build.LIBRARY))
except OSError as error:
    raise ImportError(f"cannot load the core of asyncio_tensors ({error}); {_REBUILD}") from None

POINTER, INT, INT64, SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_size_t


def declare(name: str, result: Any, *arguments: Any, blocks: bool = False) -> Callable[..., Any]:
    """A function of the core. It keeps the GIL unless it `blocks`: retaking that can cost 5 ms."""
    function = (_releasing if blocks else _holding)[name]
    function.restype, function.argtypes = result, arguments
    return function


def address(view: memoryview) -> int:
    """Where a flat buffer starts."""
    if view.readonly or not view:
        return np.frombuffer(view, np.uint8).ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


if declare("at_sources", ctypes.c_char_p)().decode() != build.digest():
    raise ImportError(f"the core of asyncio_tensors is older than its sources; {_REBUILD}")
