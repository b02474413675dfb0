"""The protocols that make a user's own object a source or a target."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class Readable(Protocol):
    """Bytes in order. Its methods run on the caller's loop."""

    async def readinto(self, buffer: memoryview, /) -> int:
        """Fill the start of `buffer`, and return the count: it may be short, 0 only at the end.

        Once this has returned or raised, it must not touch `buffer` again.
        """
        ...


@runtime_checkable
class Writable(Protocol):
    """Takes bytes in order. Its methods run on the caller's loop."""

    async def write(self, *buffers: memoryview) -> object:
        """Write all of `buffers`, and keep none of them."""
        ...


@runtime_checkable
class RangeReadable(Protocol):
    """Bytes at any offset. Its methods run on the caller's loop, several calls at a time."""

    @property
    def size(self) -> int:
        """The number of bytes."""
        ...

    async def read_ranges(self, ranges: Sequence[tuple[int, memoryview]], /) -> object:
        """Fill each buffer with the bytes at its offset, or raise."""
        ...
