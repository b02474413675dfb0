"""Sources and sinks: the public protocols, what the engine sees, and how they are opened."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Generic, Protocol, TypeVar, runtime_checkable

import anyio

from .._core import Ranges, regroup
from .._native import Extent, RowFiles, crc32, crc_join, gather_bytes
from .._runtime import Place, Proactor, acquire, current_lane, scratch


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
        """For each `(offset, buffer)` in `ranges`, fill the buffer from that offset, or raise."""
        ...


INLINE_BYTES = 256 << 10
"""A copy of up to this many bytes takes less time than handing it to a worker."""

PIECE_BYTES = 4 * INLINE_BYTES
"""The most that is passed at once to or from an object that does not work in our buffers."""


UNCACHED = -1
"""The lane whose extents bypass the page cache, where that is possible."""


def refuse_durable(label: str, durable: bool | None) -> None:
    """Raise if `durable` was asked of this target, which cannot be synced."""
    if durable:
        raise io.UnsupportedOperation(
            f"{label} cannot be synced to a disk; durable=True needs a regular file's path, "
            "a plain file object of one, or a bucket's URL"
        )


class Endpoint:
    """An open source or sink.

    Attributes:
        label: How messages name it.
        local: It never waits for a peer or for user code, so a lane may drive it, and lend it
            a slot of the ring.
        chunk_bytes: The most that it is asked to move in one call. This bounds how long a
            cancelled call waits, and how long one job keeps a worker.
    """

    local = False

    def __init__(self, label: str, proactor: Proactor) -> None:
        self.label = label
        self.proactor = proactor

    @property
    def chunk_bytes(self) -> int:
        return (32 if self.local else 4) << 20

    async def aclose(self) -> None:
        """Release what the library took, even if cancelled. A sink discards what is unpublished."""


class Source(Endpoint):
    """A `RangeSource` or a `StreamSource`.

    Attributes:
        start: The offset of the first byte to read.
        whole: It is an entire file, rather than a stream that others may go on reading.
        cold: It is a local file that seems not to be in the page cache.
        beside: Opens a file by its path from this one's folder, if it is in one.
        position: Where a stream that can seek is left on closing, if not where it was.
        path, status: Those of its file, if it was opened by a path.
        name: The last part of its path or URL.
        mappings: If its owner will close them, those that rows were gathered from, by extent.
        modified: When a remote object last changed, in seconds since 1970, if that is known.
    """

    size: int | None = None
    start = 0
    whole = cold = False
    position: int | None = None
    path: str | None = None
    status: os.stat_result | None = None
    beside: Callable[[str], Awaitable["Source"]] | None = None
    name = ""
    mappings: dict[Extent, RowFiles] | None = None
    modified: float | None = None

    @cached_property
    def verified(self) -> set[int]:
        """The offsets of the blobs that have been read only for their checksums, and are whole."""
        return set()

    @property
    def lanes(self) -> int:
        """How many reads are worth running at once."""
        return 1

    def is_same(self, other: "Source") -> bool:
        """Whether `other`, opened by the same name, is known to be this version."""
        return False

    async def replaced(self) -> bool:
        """Whether its name has come to mean another file since it was opened."""
        return False


class RangeSource(Source, ABC):
    """Bytes at any offset below `size`.

    Attributes:
        located: They lie in open files or in memory, so it has `extents`.
    """

    size: int
    located = False

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        """Where these bytes lie. Whoever reads them there must then `verify`. It may block."""
        raise NotImplementedError

    @abstractmethod
    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        """Fill each buffer. Offsets ascend. Reads at the same time give different `lane`s."""

    async def read_unverified(self, ranges: Ranges, lane: int) -> None:
        """As `read_ranges`, for a caller that will `verify` once, after many reads."""
        await self.read_ranges(ranges, lane)

    def verify(self) -> None:
        """Raise if the source has changed under those reads. This blocks."""


class StreamSource(Source, ABC):
    """Bytes in order, whose number is not known."""

    @abstractmethod
    async def readinto(self, view: memoryview) -> int:
        """Fill the start of `view`, and return the count: 0 only at the end."""

    async def scatter(self, views: list[memoryview]) -> int:
        """As `readinto`, over several buffers, in one system call where that is possible."""
        return await self.readinto(views[0])

    def available(self) -> int:
        """How many bytes can be read without waiting for a peer, and so from any scheduler."""
        return 0

    @property
    def fd(self) -> int | None:
        """A descriptor that gives its next bytes as they are, if it has one."""
        return None

    def own_error(self, error: OSError) -> OSError:
        """What it would have raised for an error of that descriptor."""
        return error

    async def by_ranges(self, consumed: int) -> RangeSource | None:
        """If it could seek after all: the same bytes, read by ranges.

        `consumed` bytes have been read from it so far. The result needs no closing.
        """
        return None


_SUMMED_BYTES = 4 << 20


def _copy_and_sum(views: list[memoryview]) -> tuple[memoryview, list[int]]:
    ends = list(accumulate(map(len, views), initial=0))
    gather_bytes(copy := scratch(ends[-1]), views)
    return copy, [crc32(copy[start:stop]) for start, stop in pairwise(ends)]


class Sink(Endpoint, ABC):
    """Takes bytes in order.

    Attributes:
        private: Nobody sees the bytes before `commit`, so small writes may be held back.
        written: How many bytes may have reached the target.
    """

    private = can_rewrite = False
    written = 0

    async def reserve(self, nbytes: int) -> None:
        """Say how many bytes are coming, so that lack of room is found before any is written."""

    @abstractmethod
    async def write(self, views: list[memoryview]) -> None: ...

    async def write_summed(self, views: list[memoryview]) -> list[int]:
        """As `write`, for buffers that are not empty. Gives the CRC-32 of each.

        They are copied first, so that the two agree even if the caller changes them meanwhile.
        """
        sums, number, left = [0] * len(views), 0, len(views[0])
        for group in regroup(views, _SUMMED_BYTES):
            nbytes = sum(map(len, group))
            if nbytes <= INLINE_BYTES:
                copy, crcs = _copy_and_sum(group)
            else:
                copy, crcs = await self.proactor.offload(_copy_and_sum, group)
            await self.write([copy])
            for piece, crc in zip(group, crcs, strict=True):
                if not left:
                    number += 1
                    left = len(views[number])
                sums[number], left = crc_join(sums[number], crc, len(piece)), left - len(piece)
        return sums

    def write_now(self, views: list[memoryview]) -> int:
        """Write what needs no waiting, and return how much that was. `write` reports any error."""
        return 0

    def whole_record(self) -> None:
        """What has been written so far ends with a whole tensor."""

    async def rewrite(self, patches: Ranges) -> None:
        """Replace bytes that were written. Offsets count from the first of them."""
        raise io.UnsupportedOperation(f"{self.label} cannot seek")

    async def flush(self) -> None:
        """Pass on whatever is buffered on the way."""

    async def prepare(self) -> None:
        """Flush for the last time, and do what is slow in `commit` while it can be cancelled."""
        await self.flush()

    async def commit(self) -> None:
        """Publish what was written and flushed. Once begun, this is not interrupted."""


E = TypeVar("E", bound=Endpoint)

_FIFO_POLL_SECONDS = 0.01  # nothing can be waited on for a FIFO's reader to arrive


class NoReaderYet(Exception):  # noqa: N818
    """The path is a FIFO that nobody has opened for reading."""


@dataclass(frozen=True, slots=True)
class Opener(Generic[E]):
    """A source or sink that is yet to be opened. If `open` is cancelled, nothing stays open.

    Attributes:
        place: Where it is best opened and used. With `CALLER_LOOP`, nowhere else will do.
        small: All of it can be handled in less time than a hop to another thread.
        name: Its file name, if it has one.
    """

    open: Callable[[Proactor], Awaitable[E]]
    place: Place
    small: bool = False
    name: str = ""


def at_once(
    make: Callable[[Proactor], E], place: Place, *, small: bool = False, name: str = ""
) -> Opener[E]:
    """An opener for a `make` that does not block."""

    async def open(proactor: Proactor) -> E:
        return make(proactor)

    return Opener(open, place, small, name)


def on_worker(make: Callable[[Proactor], E], *, name: str = "") -> Opener[E]:
    """An opener for a `make` that blocks, but never on a peer."""

    async def open(proactor: Proactor) -> E:
        while True:
            try:
                if current_lane() is not None:
                    return await proactor.offload(make, proactor)
                return await acquire(proactor.workers.submit(make, proactor), lambda e: e.aclose())
            except NoReaderYet:
                await proactor.on_loop(anyio.sleep, _FIFO_POLL_SECONDS)

    return Opener(open, Place.LANE, name=name)
