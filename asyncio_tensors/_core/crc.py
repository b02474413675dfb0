"""CRC-32, of data that arrives in any order."""

import re
import zlib
from functools import cache, lru_cache
from typing import Any

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31


@cache
def fast_zlib() -> Any:
    """isal where it is installed, being several times faster. The first call blocks."""
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib
    return isal_zlib


@cache
def fast_gzip() -> Any:
    """As `fast_zlib`, for gzip streams. An older isal fails if a piece ends inside their header."""
    if fast_zlib() is not zlib:
        import isal

        if tuple(map(int, re.findall(r"\d+", isal.__version__))) >= (1, 9, 1):
            return fast_zlib()
    return zlib


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@lru_cache(maxsize=256)
def _shift(nbytes: int) -> int:
    """x to the power of 8 * nbytes, modulo the polynomial."""
    if nbytes < 2:
        return _ONE >> 8 * nbytes
    half = _shift(nbytes // 2)
    return _multiply(_multiply(half, half), _shift(nbytes % 2))


def combine(first: int, second: int, second_bytes: int) -> int:
    """The CRC of two pieces end to end, from the CRC of each."""
    return _multiply(_shift(second_bytes), first) ^ second
