"""The sending end of shared memory. segments.py has the protocol."""

import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from time import monotonic

from .._runtime import SHARED_BYTES, Proactor
from .channels import Readiness, send_descriptors
from .segments import (
    DROPPED,
    FAREWELL,
    FREE,
    MAGIC,
    MOST_BYTES,
    MOST_PARTS,
    MOST_SEGMENTS,
    NOTICE,
    PART,
    REFERENCE,
    REFUSED,
    RETIRED,
    SENT,
    TAKEN,
    Holder,
    Segment,
    too_many_segments,
)

_LEAST_BYTES = 64 << 10
_SENT_BYTES, _SENT_SEGMENTS = 8 << 20, 32
"""What may wait for the receiver's reader, as in a socket's buffer."""
_POOL_BYTES, _POOL_SEGMENTS, _POOL_LARGEST = 96 << 20, 192, 6
"""Past this, or as much as so many of its largest, a new segment replaces free ones."""
_STEP_BYTES = SHARED_BYTES // 2
_SLACK_BYTES = 3 * SHARED_BYTES // 4
_PATIENCE_SECONDS = 1.0
"""After this long a wait the socket takes over, and with it the connection's deadlines."""
_BACK_OFF = 32
"""After a failure, so many times its bytes go through the socket."""
_PROOF = 2
"""So many records go through the socket before a segment is made, which costs as much as two."""


def _rounded(nbytes: int) -> int:
    """So that records whose lengths vary can use each other's segments."""
    if nbytes > _STEP_BYTES:
        return nbytes + -nbytes % _STEP_BYTES
    return max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)


def _is_free(segment: Segment) -> bool:
    return segment.state.value == FREE and not (segment.lent or segment.detached)


class Outbox(Holder):
    """Gives out segments to fill, to one task at a time.

    The receiver writes a byte to its channel once it is willing, and whenever it has taken some.
    """

    def __init__(
        self, channel: socket.socket, budget: Callable[[int], bool], proactor: Proactor
    ) -> None:
        super().__init__(channel, budget, proactor)
        self._sizes: list[int] = []  # of all its segments, those that are being filled too
        self._welcome = False
        self._backing_off = self._records = 0
        self._numbers = count(FAREWELL + 1)
        self._sent: deque[tuple[Segment, int]] = deque()
        self._sent_bytes = 0
        self._pool: list[Segment] = []  # the others, with the latest last

    def wants(self, nbytes: int) -> bool:
        """Whether a record with so many bytes of values is to go this way."""
        if not _LEAST_BYTES < nbytes <= MOST_BYTES:
            return False
        if self._backing_off > 0:
            self._backing_off -= nbytes
            return False
        self._records += 1
        return self._records > _PROOF and (self._welcome or self._listen())

    @staticmethod
    def parts(sizes: Sequence[int]) -> list[int]:
        """Group a record's tensors, so that none keeps much of the others alive."""
        parts = [0]
        for size in sizes:
            if min(size, parts[-1]) > _LEAST_BYTES and parts[-1] + size > SHARED_BYTES:
                parts.append(0)
            parts[-1] += size
        return parts if len(parts) <= MOST_PARTS else [sum(parts)]

    def _listen(self) -> bool:
        try:
            self._welcome = bool(self._channel.recv(4096))
        except BlockingIOError:
            pass
        except OSError:
            self._welcome = False
        return self._welcome

    def _collect(self) -> None:
        sent = self._sent
        while sent and sent[0][0].state.value != SENT:
            segment, nbytes = sent.popleft()
            self._sent_bytes -= nbytes
            self._pool.append(segment)

    def _is_full(self) -> bool:
        with self._lock:
            self._collect()
        return len(self._sent) >= _SENT_SEGMENTS or self._sent_bytes >= _SENT_BYTES

    def _sweep(self) -> None:
        self._collect()
        for segment in list(self._pool):
            if segment.idle and segment.state.value != TAKEN:
                self._drop(segment)
            segment.idle = segment.state.value != TAKEN
        if not self._sizes:
            self._records = 0

    def _reuse(self, nbytes: int, slack: int = _SLACK_BYTES) -> Segment | None:
        with self._lock:
            pool = self._pool
            for place in range(len(pool) - 1, -1, -1):
                if 0 <= pool[place].nbytes - nbytes <= slack and _is_free(pool[place]):
                    pool[place].idle = False
                    return pool.pop(place)
        return None

    def take_now(self, parts: Sequence[int]) -> list[Segment]:
        """As `take`, if that needs neither a wait nor a new segment."""
        taken: list[Segment] = []
        if not self._is_full():
            for nbytes in parts:
                if (segment := self._reuse(nbytes)) is None:
                    self.put_back(taken)
                    return []
                taken.append(segment)
        return taken

    async def take(self, parts: Sequence[int]) -> list[Segment]:
        """A segment for each part, to `post` or `put_back`; or none, if the socket must do."""
        deadline = monotonic() + _PATIENCE_SECONDS
        while self._is_full():
            if not self._listen() or (left := deadline - monotonic()) <= 0:
                return []
            if self._is_full():
                await Readiness().wait(self._channel.fileno(), left)
        taken: list[Segment] = []
        try:
            for nbytes in parts:
                if not (segment := self._reuse(nbytes) or await self._find_room(nbytes)):
                    self._backing_off = _BACK_OFF * sum(parts)
                    return []
                taken.append(segment)
            whole, taken = taken, []
            return whole
        finally:
            self.put_back(taken)

    async def _find_room(self, nbytes: int) -> Segment | None:
        size, sizes = _rounded(nbytes), self._sizes
        with self._lock:
            refused = any(each.state.value == REFUSED for each in self._pool)
            for each in list(self._pool):
                state = each.state.value
                if state in (RETIRED, REFUSED) or (each.detached and state == FREE):
                    self._drop(each)
            excess = size + sum(sizes) - max(_POOL_BYTES, _POOL_LARGEST * max([size, *sizes]))
        if refused:
            return None
        if excess > 0 and (larger := self._reuse(nbytes, 3 * nbytes)):
            return larger
        with self._lock:
            for each in list(self._pool):
                if (excess > 0 or len(sizes) >= _POOL_SEGMENTS) and each.state.value == FREE:
                    excess -= each.nbytes
                    self._drop(each)
        if len(sizes) < MOST_SEGMENTS and not too_many_segments():
            with suppress(OSError):
                await self._proactor.offload(self._add, size)
        return self._reuse(nbytes)

    def _drop(self, segment: Segment) -> None:
        """Under the lock. The receiver lets go of it at its next sweep."""
        segment.mark(DROPPED)
        self._pool.remove(segment)
        self._sizes.remove(segment.nbytes)
        self._charge(-segment.nbytes)

    def _add(self, size: int) -> None:
        with self._lock:
            if not self._charge(size):
                return
            self._sizes.append(size)
        segment = Segment(next(self._numbers))
        try:
            fd = segment.create(size)
            try:
                send_descriptors(self._channel, NOTICE.pack(segment.number), [fd])
            finally:
                os.close(fd)
        except BaseException:
            with self._lock:
                self._sizes.remove(size)
                self._charge(-size)
            raise
        self.put_back([segment])

    def post(self, segments: Sequence[Segment], parts: Sequence[int]) -> bytes:
        """Hand over filled segments, and give the reference to send."""
        reference = REFERENCE.pack(MAGIC, len(parts))
        with self._lock:
            for segment, nbytes in zip(segments, parts, strict=True):
                segment.mark(SENT)
                self._sent.append((segment, nbytes))
                self._sent_bytes += nbytes
                reference += PART.pack(segment.number, nbytes)
        return reference

    def recall(self, segments: Sequence[Segment]) -> None:
        """Undo the last `post`, of whose reference no byte was sent."""
        for segment in segments:
            segment.mark(FREE)

    def put_back(self, segments: Sequence[Segment]) -> None:
        with self._lock:
            self._pool += segments if self._sizes else ()  # unless it has closed

    def say_farewell(self) -> None:
        """Tell the receiver that the end of the stream is no accident."""
        with suppress(OSError):
            self._channel.send(NOTICE.pack(FAREWELL), socket.MSG_NOSIGNAL)

    def _take_all(self) -> list[Segment]:
        segments = [*self._pool, *(each for each, _ in self._sent)]
        self._pool, self._sent, self._sizes, self._welcome = [], deque(), [], False
        return segments
