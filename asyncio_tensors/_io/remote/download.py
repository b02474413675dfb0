"""Bytes of one version of an object, over as many requests as it takes.

An interrupted range resumes from its last byte. A download of a whole object starts again, and the
bytes that come twice are compared.
"""

import errno
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from ..._core import Buffer, Ranges, SourceChangedError, TruncatedError, quote, view_of, yield_gil
from ..._native import copy_bytes, crc32
from ..base import Source
from .session import Session
from .urls import RemoteOptions

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 30.0
_HEADWAY_BYTES = 64 << 10
"""An attempt that brings this much is not held against the next, so a long read survives many
cuts, and a server that only ever gives a few bytes is still given up on."""

_jitter = random.SystemRandom()  # the global generator is the user's, who may have seeded it


class Version(NamedTuple):
    """An object's size and validators. Each may be unknown.

    Attributes:
        tag: The ETag, without a `W/`.
        modified: The text of Last-Modified.
        place: A hash of where a redirect led, if another object may have the same validators.
    """

    size: int | None
    tag: str | None
    modified: str | None = None
    place: str | None = None

    def __str__(self) -> str:
        size = "unknown size" if self.size is None else f"{self.size:,} bytes"
        validators = " of ".join(quote(each) for each in self[1:3] if each)
        size += f", at the place {self.place[:8]}" if self.place else ""
        return f"{validators} ({size})" if validators else size

    def matches(self, later: "Version") -> bool:
        """All that both give must agree, and if this has validators, `later` must give one."""
        pairs = list(zip(self, later, strict=True))
        shared = not any(self[1:3]) or any(all(pair) for pair in pairs[1:3])
        return shared and all(None in pair or pair[0] == pair[1] for pair in pairs)


class TransientError(Exception):
    """A failure that another attempt may not meet. If none is left, it becomes a `kind`."""

    def __init__(self, what: str, kind: type[OSError] = ConnectionError, pause: float = 0) -> None:
        super().__init__(what)
        self.kind = kind
        self.pause = pause


def not_found(label: str, why: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, f"{label}: {why}")


def refused(label: str, why: str) -> OSError:
    return PermissionError(errno.EACCES, f"{label}: {why}")


def changed(label: str, how: str) -> SourceChangedError:
    return SourceChangedError(f"{label} changed while it was being read: {how}")


@dataclass(slots=True)
class Reply:
    """A body that holds the object's bytes from `start` to `stop`, or to an unknown end.

    Attributes:
        ranged: It answers a request for a range with one, rather than with the whole object.
        strong: Its ETag is not marked as weak.
        modified: When the object last changed, in seconds since 1970.
        recent: That is within a second of this reply. It may yet change again under the same date,
            and under the same ETag, which many servers make from the date.
        identity: What else but the URL that was given chose the object. It may be secret.
    """

    version: Version
    start: int
    stop: int | None
    ranged: bool
    pieces: AsyncGenerator[Buffer, None]
    release: Callable[[], Awaitable[object]] | None = None
    strong: bool = True
    modified: float | None = None
    recent: bool = False
    identity: str = field(default="", repr=False)

    @property
    def identifiable(self) -> bool:
        """Whether other replies can be told to be of this version, as RFC 9110 requires."""
        return bool((self.strong and self.version.tag) or self.version.modified) and not self.recent

    @property
    def combinable(self) -> bool:
        return self.ranged and self.identifiable

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.pieces.aclose()
            if self.release is not None:
                await self.release()


class Origin(ABC):
    """Where an object comes from. Its constructor may block, but takes nothing that needs closing.

    Its errors, and those of its replies, hold no credential.
    """

    def __init__(self, label: str, options: RemoteOptions) -> None:
        self.label = label
        self.options = options

    @abstractmethod
    async def get(self, span: tuple[int, int] | None, pinned: Version | None) -> Reply:
        """Ask once for these offsets, or for everything. `pinned` is what earlier replies were."""

    async def aclose(self) -> None:  # noqa: B027
        pass


class RemoteSource(Source):
    """A source behind a URL. `version` shows if the object has changed between two opens.

    Attributes:
        reopen: Opens its URL again, if that may come to mean another object and this can be told.
    """

    whole = True
    version: Version
    reopen: Callable[[], Awaitable["RemoteSource"]] | None = None

    def _attach(self, session: Session, version: Version) -> None:
        self._session = session
        self.label, self.proactor = session.label, session.proactor
        self.version = version
        self.size = version.size

    def is_same(self, other: Source) -> bool:
        return isinstance(other, RemoteSource) and self.version.matches(other.version)

    async def replaced(self) -> bool:
        if self.reopen is None:
            return False
        try:
            now = await self.reopen()
        except FileNotFoundError:
            return True
        await now.aclose()
        return not self.is_same(now) or now.modified != self.modified

    def check_range(self, offset: int, nbytes: int) -> None:
        assert self.size is not None
        if nbytes and not 0 <= offset <= self.size - nbytes:
            raise TruncatedError(
                f"{self.label}: expected {nbytes:,} bytes at offset {offset:,}, "
                f"but the data ends at {self.size:,}"
            )

    async def aclose(self) -> None:
        await self._session.aclose()


class Download:
    """The bytes from `position` to `stop`. Without a `version`, the first reply sets it.

    A range resumes where it was cut. A whole object starts again, and what comes twice must be
    the same both times, since such servers often give no tag.
    """

    version: Version

    def __init__(
        self, origin: Origin, position: int, stop: int, version: Version | None = None
    ) -> None:
        self.position = position
        self._origin = origin
        self._stop: int | None = stop
        self._pinned = version is not None
        if version is not None:
            self.version = version
        self._whole = False
        self._reply: Reply | None = None
        self._arrived = 0  # the offset of the reply's next byte
        self._crc = self._crc_again = 0
        self._failures = 0
        self._failed_at = position

    async def begin(self) -> Reply:
        """The reply that the next bytes will come from."""
        while self._reply is None:
            try:
                await self._request()
            except TransientError as error:
                await self._recover(error)
        return self._reply

    async def take_whole(self) -> None:
        """Before any byte is taken: go on to the object's end, and ask for no more ranges."""
        reply = await self.begin()
        self._whole = True
        if reply.stop != reply.version.size:
            self._pinned = False
            await self.aclose()
        self._stop = (await self.begin()).version.size

    async def _request(self) -> None:
        label = self._origin.label
        span = None if self._whole or self._stop is None else (self.position, self._stop)
        try:
            reply = await self._origin.get(span, self.version if self._pinned else None)
        except FileNotFoundError:
            if self._pinned:
                raise changed(label, "it is gone") from None
            raise
        self._reply, self._arrived, self._crc_again = reply, reply.start, 0
        size = reply.version.size
        if not self._pinned:
            self.version, self._pinned = reply.version, True
            if reply.recent and reply.strong and reply.version.tag:
                # The date may be the reply's own.
                self.version = reply.version._replace(modified=None)
            if size is not None and self._stop is not None:
                self._stop = min(self._stop, size)
        elif not self.version.matches(reply.version):
            raise changed(label, f"expected {self.version}, found {reply.version}")
        end = reply.stop
        if reply.start > self.position or (reply.ranged and end and end <= self.position):
            raise OSError(
                f"{label}: asked for the bytes from offset {self.position:,}, "
                f"but the server sent those from {reply.start:,} to {end:,}"
            )

    async def _recover(self, error: TransientError) -> None:
        await self.aclose()
        if self.position - self._failed_at >= _HEADWAY_BYTES:
            self._failures = 0
        self._failures, self._failed_at = self._failures + 1, self.position
        if self._failures > self._origin.options.retries:
            at = f" at offset {self.position:,}" if self.position else ""
            tries = f" ({self._failures} attempts)" if self._failures > 1 else ""
            raise error.kind(f"{self._origin.label}{at}: {error}{tries}")
        pause = FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 16) * _jitter.uniform(0.5, 1.5)
        await anyio.sleep(max(min(pause, LONGEST_PAUSE_SECONDS), error.pause))

    async def next_piece(self) -> memoryview | None:
        """Some more bytes, or None at the end."""
        while self.position != self._stop:
            reply = await self.begin()
            try:
                piece = await anext(reply.pieces, None)
                if piece is not None:
                    yield_gil()
                    self._check_length(reply, len(view_of(piece)))
                    if fresh := self._unseen(view_of(piece)):
                        return fresh
                elif self._stop is None and self._arrived == self.position:
                    break
                elif self._stop is None:
                    raise changed(self._origin.label, "it has become shorter")
                elif self._arrived == reply.stop:  # a server may give less than it is asked for
                    await self.aclose()
                else:
                    raise TransientError("the reply ended early")
            except TransientError as error:
                await self._recover(error)
        await self._finish()
        return None

    def _check_length(self, reply: Reply, more: int) -> None:
        if reply.stop is not None and self._arrived + more > reply.stop:
            raise OSError(
                f"{self._origin.label}: the server announced the bytes from offset {reply.start:,} "
                f"to {reply.stop:,}, but sent more"
            )

    def _unseen(self, piece: memoryview) -> memoryview:
        seen = min(self.position - self._arrived, len(piece))
        self._arrived += len(piece)
        fresh = piece[seen : None if self._stop is None else seen + self._stop - self.position]
        if self._whole:
            self._crc_again = crc32(piece[:seen], self._crc_again)
            if seen and self._arrived >= self.position and self._crc_again != self._crc:
                raise changed(self._origin.label, f"its first {self.position:,} bytes differ")
            self._crc = crc32(fresh, self._crc)
        self.position += len(fresh)
        return fresh

    async def _finish(self) -> None:
        """A connection is used again only if the end of its reply has been seen."""
        if self._reply is not None and self._arrived == self._reply.stop:
            with suppress(TransientError):
                if (piece := await anext(self._reply.pieces, None)) is not None:
                    self._check_length(self._reply, len(view_of(piece)))
        await self.aclose()

    async def fill(self, ranges: Ranges) -> None:
        """Fill ranges that ascend, do not overlap, and end where the download does."""
        piece, start = view_of(b""), self.position
        for offset, view in ranges:
            done = 0
            while done < len(view):
                while offset + done >= start + len(piece):
                    start = self.position
                    more = await self.next_piece()
                    assert more is not None
                    piece = more
                part = piece[offset + done - start : offset + len(view) - start]
                copy_bytes(view[done : done + len(part)], part)
                done += len(part)
        await self._finish()

    async def aclose(self) -> None:
        """Drop the reply. Reading on makes a new request."""
        reply, self._reply = self._reply, None
        if reply is not None:
            await reply.aclose()
