"""A source that misbehaves."""

import errno

import anyio

from .._core import Buffer, byte_view, whole_number
from .._native import copy_bytes
from .._runtime import FifoLock

_MOST_BYTES = 256 << 10  # so that no copy holds the loop
_READS_PER_SECOND = 100


def _optional(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least=least)


class FaultyStream:
    """A `Readable` over `data`, which is slow or breaks as told.

    Every byte before a fault's offset arrives. A cancelled read consumes nothing.

    Args:
        max_read: The most bytes that one read gives.
        delay: The seconds that each read waits.
        bytes_per_second: The most that it gives.
        cut_at: End at this offset, as if the data did.
        stall_at: Wait at this offset until cancelled.
        error_at: Raise `error` from every read at this offset.
        error: By default, a `ConnectionResetError`.
    """

    def __init__(
        self,
        data: Buffer,
        *,
        max_read: int | None = None,
        delay: float = 0,
        bytes_per_second: float | None = None,
        cut_at: int | None = None,
        stall_at: int | None = None,
        error_at: int | None = None,
        error: BaseException | None = None,
    ) -> None:
        self._data = byte_view(data)
        if not delay >= 0:
            raise ValueError(f"delay must be at least 0, not {delay!r}")
        if bytes_per_second is not None and not bytes_per_second > 0:
            raise ValueError(f"bytes_per_second must be positive, not {bytes_per_second!r}")
        if error is not None and error_at is None:
            raise ValueError("error needs error_at")
        self._stop = len(self._data)
        for name, offset in (("cut_at", cut_at), ("stall_at", stall_at), ("error_at", error_at)):
            if (offset := _optional(name, offset, 0)) is not None:
                if offset > len(self._data):  # the fault would never happen
                    raise ValueError(f"{name} is {offset:,}, past the {len(self._data):,} bytes")
                self._stop = min(self._stop, offset)
        self._most = min(_optional("max_read", max_read, 1) or _MOST_BYTES, _MOST_BYTES)
        if bytes_per_second is not None:
            self._most = max(1, int(min(self._most, bytes_per_second / _READS_PER_SECOND)))
        self._delay, self._rate = delay, bytes_per_second
        self._stall_at, self._error_at = stall_at, error_at
        self._error = error or ConnectionResetError(
            errno.ECONNRESET, f"the FaultyStream broke at offset {error_at}"
        )
        self._position = 0
        self._due: float | None = None
        self._mutex = FifoLock()

    def tell(self) -> int:
        """How many bytes it has given."""
        return self._position

    async def _pace(self, nbytes: int) -> None:
        await anyio.sleep(self._delay)
        if self._rate is not None:
            # A timer that fired late is made up for; a reader that stayed away is not.
            now = anyio.current_time()
            start = now if self._due is None else max(self._due, now - 1 / _READS_PER_SECOND)
            await anyio.sleep_until(start + nbytes / self._rate)
            self._due = start + nbytes / self._rate

    async def readinto(self, buffer: Buffer, /) -> int:
        """Fill the start of `buffer`, and return the count."""
        view = byte_view(buffer, writable=True)
        async with self._mutex:
            start = self._position
            count = min(len(view), self._most, self._stop - start)
            await self._pace(count)
            if start == self._stall_at:
                await anyio.sleep_forever()
            if start == self._error_at:
                raise self._error
            copy_bytes(view[:count], self._data[start : start + count])
            self._position += count
            return count
