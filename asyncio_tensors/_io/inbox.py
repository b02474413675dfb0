"""The receiving end of shared memory. segments.py has the protocol."""

import errno
import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._core import FormatError, HostArray
from .._runtime import SHARED_BYTES, Proactor
from .channels import receive_descriptors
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
    TAKEN,
    Holder,
    Segment,
    too_many_segments,
)

_LENT_BYTES, _LENT_SEGMENTS, _LENT_ALWAYS = 64 << 20, 128, 4
"""What results may hold. Later values are copied, so that the sender need not make segments."""
_PATIENCE = 16
"""Once so many times its size has been copied instead, a result is left with its segment."""


class Claim(NamedTuple):
    """A part of a record's values. Its segment is free again once `memory` is gone.

    Attributes:
        least: A tensor of at least so many bytes may be a view of it; others must be copied.
    """

    memory: HostArray
    least: float
    segment: Segment


class Inbox(Holder):
    """Finds the values that references name, for one task at a time.

    Unless the sender is `welcome`, it is only listened to for its farewell.

    Attributes:
        claimed: How many parts have been claimed.
    """

    def __init__(
        self,
        channel: socket.socket,
        budget: Callable[[int], bool],
        proactor: Proactor,
        label: str,
        *,
        welcome: bool,
    ) -> None:
        super().__init__(channel, budget, proactor)
        self._label, self._welcome = label, welcome
        self._segments: dict[int, Segment] = {}  # in the order of their last claims
        self._copied = self.claimed = 0
        self._farewell = False
        if welcome:
            self.ring()

    def ring(self) -> None:
        """After claims: wake the sender. If its socket is full, it has enough to wake it."""
        with suppress(OSError):
            self._channel.send(b"!", socket.MSG_NOSIGNAL)

    @staticmethod
    def reference_bytes(head: memoryview) -> int:
        """The length of the reference that begins so, as far as that tells; 0 if it is none."""
        if head[: len(MAGIC)] != MAGIC:
            return 0
        count = REFERENCE.unpack_from(head)[1] if len(head) >= REFERENCE.size else 1
        return REFERENCE.size + PART.size * (count if 0 < count <= MOST_PARTS else 0)

    @staticmethod
    def parts(reference: memoryview) -> list[tuple[int, int]]:
        return list(PART.iter_unpack(reference[REFERENCE.size :]))

    def _fault(self, what: str) -> FormatError:
        return FormatError(f"{self._label}: {what}")

    def claim(self, number: int, nbytes: int) -> Claim:
        with self._lock:
            segment = self._segments.get(number) or self._find(number)
            may_lend = self._counts(segment) and self._has_room_for(segment)
            memory = self._take(segment, nbytes)
            if not may_lend:
                self._note_copy(segment.nbytes)
        return Claim(memory, segment.nbytes - SHARED_BYTES if may_lend else math.inf, segment)

    def lend(self, number: int, nbytes: int) -> HostArray | None:
        """As `claim`, for one tensor, if its segment is known and it may be a view of that."""
        with self._lock:
            segment = self._segments.get(number)
            if segment is None or segment.when_returned != FREE:
                return None
            fits = segment.nbytes - nbytes <= SHARED_BYTES and self._has_room_for(segment)
            return self._take(segment, nbytes) if fits else None

    def _take(self, segment: Segment, nbytes: int) -> HostArray:
        if not 0 < nbytes <= segment.nbytes:
            raise self._fault(
                f"a record has {nbytes:,} bytes in a segment of shared memory of {segment.nbytes:,}"
            )
        if segment.lent or segment.detached:
            raise self._fault("a record names a segment of shared memory that is still in use")
        del self._segments[segment.number]
        if segment.when_returned == FREE:
            self._segments[segment.number] = segment
        segment.mark(TAKEN)
        self.claimed += 1
        return segment.lend(nbytes)

    def _counts(self, segment: Segment) -> bool:
        """Whether it is within the budget, and so may stay."""
        new = segment.when_returned != FREE
        if new and not too_many_segments() and self._charge(segment.nbytes):
            segment.when_returned = FREE
        return segment.when_returned == FREE

    def _has_room_for(self, segment: Segment) -> bool:
        if self._nbytes <= _LENT_BYTES and len(self._segments) <= _LENT_SEGMENTS:
            return True
        lent = self._lent()
        nbytes = segment.nbytes + sum([each.nbytes for each in lent])
        return len(lent) < _LENT_ALWAYS or (nbytes <= _LENT_BYTES and len(lent) < _LENT_SEGMENTS)

    def _lent(self) -> list[Segment]:
        return [each for each in self._segments.values() if each.lent and not each.detached]

    def _note_copy(self, nbytes: int) -> None:
        """Results that are kept for good must not make all later ones copies."""
        self._copied += nbytes
        lent = self._lent()
        if len(lent) > _LENT_ALWAYS and self._copied >= _PATIENCE * lent[0].nbytes:
            self._copied = 0
            lent[0].detach()
            self._sweep()

    def _sweep(self) -> None:
        for segment in list(self._segments.values()):
            if segment.detached or (segment.state.value == DROPPED and not segment.lent):
                del self._segments[segment.number]
                if segment.when_returned == FREE:
                    self._charge(-segment.nbytes)

    def _find(self, number: int) -> Segment:
        while number not in self._segments:
            self._sweep()
            if not self._take_notice():
                raise self._fault("a record names a segment of shared memory that was never sent")
        return self._segments[number]

    def _take_notice(self) -> bool:
        """False if there is none."""
        try:
            notice, fds = receive_descriptors(self._channel, NOTICE.size, 1)
        except (BlockingIOError, ConnectionError):
            return False
        try:
            if len(notice) < NOTICE.size:
                return False
            if (number := NOTICE.unpack(notice)[0]) == FAREWELL:
                self._farewell = True
                return False
            if not self._welcome or number in self._segments:
                raise self._fault("it sent a segment of shared memory that was not asked for")
            if len(self._segments) >= MOST_SEGMENTS:
                raise self._fault(f"it sent over {MOST_SEGMENTS} segments of shared memory")
            self._open(number, fds)
            return True
        finally:
            for fd in fds:
                os.close(fd)

    def _open(self, number: int, fds: list[int]) -> None:
        segment = Segment(number, REFUSED)
        try:
            if not fds:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            segment.open(fds[0], MOST_BYTES)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EACCES, errno.EPERM):
                raise self._fault(
                    "expected shared memory that is writable, sealed against shrinking, and of "
                    f"up to {MOST_BYTES:,} bytes in ordinary pages, found another file"
                ) from None
            why = f"cannot map the shared memory of {self._label}: {error.strerror}"
            raise OSError(error.errno, why) from None
        self._segments[number] = segment

    def has_farewell(self) -> bool:
        """At the end of the stream: whether the sender has said that it meant that."""
        with self._lock:
            while not self._farewell and self._take_notice():
                self._sweep()
        return self._farewell

    def _take_all(self) -> list[Segment]:
        segments, self._segments = self._segments, {}
        return list(segments.values())
