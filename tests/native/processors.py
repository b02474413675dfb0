"""Lets a test run the loops that other processors would."""

import ctypes
from contextlib import contextmanager

from asyncio_tensors._native import build

VECTORS, CRC, WIDE_CRC = 1, 2, 4


@contextmanager
def without(features):
    present = ctypes.c_uint.in_dll(ctypes.CDLL(str(build.LIBRARY)), "at_cpu")
    before = present.value
    present.value &= ~features
    try:
        yield
    finally:
        present.value = before
