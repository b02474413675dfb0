"""What the engine sees of any source or target."""

import io
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from .._core.buffers import Ranges
from .._runtime.proactor import Proactor

INLINE_BYTES = 256 << 10
"""A copy of up to this many bytes takes less time than handing it to a worker."""

PIECE_BYTES = 4 * INLINE_BYTES
"""The most that is passed at once to or from an object that does not work in our buffers."""


def refuse_durable(label: str, durable: bool) -> None:
    """For a target that cannot be synced."""
    if durable:
        raise io.UnsupportedOperation(
            f"{label} cannot be synced to a disk; durable=True needs a regular file's path, "
            "a plain file object of one, or a bucket's URL"
        )


class Endpoint:
    """An open source or sink.

    Attributes:
        label: How messages name it.
        local: It never waits for a peer or for user code, so it may be given a ring slot.
        chunk_bytes: The most that it is asked to move in one call. This bounds how long a
            cancelled call waits, and how long one job keeps a worker.
    """

    label: str
    local = False
    proactor: Proactor

    @property
    def chunk_bytes(self) -> int:
        return (32 if self.local else 4) << 20

    async def aclose(self) -> None:
        """Release what the library took, even if cancelled. A sink discards what is unpublished."""


class Source(Endpoint):
    """Either sequential, with `readinto`, or of known `size`, with `read_ranges`.

    Attributes:
        start: The offset of the first byte to read.
        whole: It is an entire file, rather than a stream that others may go on reading.
        beside: Opens a file by its path from this one's folder, if it is in one.
        position: Where a stream that can seek is left on closing, if not where it was.
    """

    size: int | None = None
    start = 0
    whole = False
    position: int | None = None
    beside: Callable[[str, Proactor], Awaitable["Source"]] | None = None

    @property
    def lanes(self) -> int:
        """How many reads are worth running at once."""
        return 1

    async def readinto(self, view: memoryview) -> int:
        raise io.UnsupportedOperation(f"{self.label} is read by ranges")

    def available(self) -> int:
        """How many bytes `readinto` can give without waiting for a peer."""
        return 0

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        raise io.UnsupportedOperation(f"{self.label} cannot seek")

    async def by_ranges(self, consumed: int) -> "Source | None":
        """For a sequential source that could seek after all: the same bytes, read by ranges.

        `consumed` bytes have been read from it so far. The result needs no closing.
        """
        return None

    async def replaced(self) -> bool:
        """Whether its name has come to mean another file since it was opened."""
        return False


class Sink(Endpoint, ABC):
    """Takes bytes in order.

    Attributes:
        private: Nobody sees the bytes before `commit`, so small writes may be held back.
        written: How many bytes may have reached the target.
    """

    private = False
    written = 0

    async def reserve(self, nbytes: int) -> None:
        """Say how many bytes are coming, so that lack of room is found before any is written."""

    @abstractmethod
    async def write(self, views: list[memoryview]) -> None: ...

    def write_now(self, data: bytes) -> int:
        """Write what needs no waiting, and return how much that was. `write` reports any error."""
        return 0

    @property
    def can_rewrite(self) -> bool:
        return False

    def whole_record(self) -> None:
        """What has been written so far ends with a whole tensor."""

    async def rewrite(self, patches: Ranges) -> None:
        """Replace bytes that were written. Offsets count from the first of them."""
        raise io.UnsupportedOperation(f"{self.label} cannot seek")

    async def flush(self) -> None:
        """Pass on whatever is buffered on the way."""

    async def commit(self) -> None:
        """Publish what was written and flushed. Once begun, this is not interrupted."""
