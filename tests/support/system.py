"""Replaces the system calls that the core makes."""

import ctypes
import errno
import os
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_int64, c_void_p

import pytest

from asyncio_tensors._native.library import declare

PARAMETERS = {
    "preadv": (c_int, c_void_p, c_int, c_int64),
    "pwritev": (c_int, c_void_p, c_int, c_int64),
    "readv": (c_int, c_void_p, c_int),
    "fdatasync": (c_int,),
    "flock": (c_int, c_int),
    "map": (c_int, ctypes.c_size_t, c_int64),
    "stat": (c_char_p, c_void_p),
    "fstat": (c_int, c_void_p),
    "open": (c_char_p, c_int),
    "close": (c_int,),
}
_swap = declare("at_system_swap", c_void_p, c_char_p, c_void_p)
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


@pytest.fixture
def replace_call():
    """As `replaced`, from its call until the test ends."""
    with ExitStack() as stack:
        yield lambda name, function: stack.enter_context(replaced(name, function))


def grudging(calls, most):
    """For `preadv` or `pwritev`: every other of `calls` is interrupted, and the rest are short."""

    def call(real, fd, vector, count, offset):
        if next(calls) % 2:
            return -errno.EINTR
        start, nbytes = (ctypes.c_size_t * 2).from_address(vector)
        return real(fd, (ctypes.c_size_t * 2)(start, min(nbytes, most)), 1, offset)

    return call


def _as_result(function, *arguments):
    try:
        return function(*arguments) or 0
    except OSError as error:
        return -error.errno


@contextmanager
def writes_through_os():
    """Have the core write and sync by `os.pwritev` and `os.fdatasync`, so that patches see it."""

    def pwritev(_, fd, parts, count, offset):
        words = (ctypes.c_size_t * (2 * count)).from_address(parts)
        pairs = zip(words[::2], words[1::2], strict=True)
        views = [memoryview((ctypes.c_char * n).from_address(at)).cast("B") for at, n in pairs if n]
        return _as_result(os.pwritev, fd, views, offset)

    def fdatasync(_, fd):
        return _as_result(getattr(os, "fdatasync", os.fsync), fd)

    with replaced("pwritev", pwritev), replaced("fdatasync", fdatasync):
        yield
