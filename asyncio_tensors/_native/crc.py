"""CRC-32, as in zip and zlib, of data that arrives in any order."""

from ctypes import c_uint32, c_uint64

from .._core import view_of
from .library import POINTER, SIZE, address, declare

_SHORT_BYTES = 256 << 10
"""To sum this much takes far less time than it may take to get the GIL back."""

_short = declare("at_crc", c_uint32, c_uint32, POINTER, SIZE)
_long = declare("at_crc", c_uint32, c_uint32, POINTER, SIZE, blocks=True)
_join = declare("at_crc_join", c_uint32, c_uint32, c_uint32, c_uint64)


def crc32(data: bytes | bytearray | memoryview, crc: int = 0) -> int:
    """As `zlib.crc32`. It releases the GIL only for a long buffer."""
    view = view_of(data)
    add = _short if view.nbytes <= _SHORT_BYTES else _long
    return add(crc, address(view), view.nbytes) if view.nbytes else crc


def crc_join(first: int, second: int, second_bytes: int) -> int:
    """The CRC of two pieces end to end, from the CRC of each."""
    joined: int = _join(first, second, second_bytes)
    return joined
