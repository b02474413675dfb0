"""Replaces the system calls that the core makes."""

import ctypes
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_void_p

from asyncio_tensors._native.library import declare

PARAMETERS = {
    "preadv": (c_int, c_void_p, c_int, c_int64),
    "map": (c_int, ctypes.c_size_t),
    "stat": (c_char_p, c_void_p),
    "fstat": (c_int, c_void_p),
    "open": (c_char_p, c_int),
    "close": (c_int,),
}
_swap = declare("at_system_swap", c_void_p, ctypes.c_char_p, c_void_p)
_callbacks = []  # a lane may still be returning from one


@contextmanager
def replaced(name, function):
    """Have the core call `function(real, *arguments)`, which gives a result or minus an errno."""
    kind = ctypes.CFUNCTYPE(c_int64, *PARAMETERS[name])
    real, errors = _swap(name.encode(), None), []

    def call(*arguments):
        try:
            return function(kind(real), *arguments)
        except BaseException as error:
            errors.append(error)
            return -5  # EIO

    _callbacks.append(kind(call))
    _swap(name.encode(), ctypes.cast(_callbacks[-1], c_void_p))
    try:
        yield
    finally:
        _swap(name.encode(), real)
    if errors:
        raise errors[0]
