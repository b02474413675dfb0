"""One HTTP request and its response, as bytes: deadlines, sizes, inflating and borrowed memory."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from time import monotonic
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import anyio

from ..._core import (
    Buffer,
    FormatError,
    LimitError,
    Limits,
    TruncatedError,
    fast_gzip,
    quote,
    view_of,
)
from ..._io import PIECE_BYTES
from ..._runtime import Future, Proactor, Scheduler, current_scheduler, pace, spawn, wait_or_cancel
from .._bounds import Allowance, TimeoutPolicy
from .._clients import Client
from .._faults import BusyError, PeerGoneError, TooSlowError
from .._memory import Loan, Memory
from .deadlines import ExpiredError, within

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Fields: TypeAlias = dict[bytes, bytes]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

LABEL = "the request"
JSON, BINARY = "application/json", "application/octet-stream"
_EMPTY = view_of(b"")
_GZIP_START = 0x1F
_INFLATE_HERE_BYTES = 64 << 10
"""Inflating the first so many bytes takes less time than a hop."""
_FREE_MEMBERS, _BYTES_PER_MEMBER = 256, 4096
"""Each member of a gzip body costs a hop, so past the first few they must bring some bytes."""


class Bounds(NamedTuple):
    """What an app allows a request."""

    max_request_bytes: int
    memory: Memory
    timeouts: TimeoutPolicy
    limits: Limits


def size_header(headers: Fields, name: str) -> int | None:
    if (text := headers.get(name.lower().encode())) is None:
        return None
    if not (text.isdigit() and len(text) < 20):
        raise FormatError(f"the header {name} is {quote(text)}, not a size")
    return int(text)


class Body(Client):
    """A request's body after inflating. `release` gives back the memory that it borrowed.

    Attributes:
        length: Its size, where the headers tell that.
        queued: It has had to wait for memory.
        watcher: Waits for the client to leave, once `watch` has been called.
    """

    queued = _compressed = False
    watcher: Future[None] | None = None
    _loan: Loan | None = None
    _received = _inflated = _members = 0
    _raw = _unread = _EMPTY
    _more = True
    _inflater: Any = None

    def __init__(
        self, headers: Fields, receive: Receive, bounds: Bounds, proactor: Proactor, loop: Scheduler
    ) -> None:
        self._receive, self._proactor, self._scheduler = receive, proactor, loop
        self._most, self._memory, timeouts, _ = bounds
        self._timeout, self._allowance = timeouts.timeout, Allowance(timeouts)
        if headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
            raise FormatError("the request is a form; send the file itself as the body")
        self.length = size_header(headers, "Content-Length")
        self.check_size(self.length or 0)
        if (encoding := headers.get(b"content-encoding")) is None:
            return
        encoding = encoding.strip().lower()
        self._compressed = encoding in (b"gzip", b"x-gzip", b"deflate")
        if self._compressed:
            self.length = None
        elif encoding != b"identity":
            raise FormatError(f"the Content-Encoding {quote(encoding)} is not gzip or deflate")

    def _begin_member(self) -> Any:
        self._members += 1
        if self._members > _FREE_MEMBERS + self._inflated // _BYTES_PER_MEMBER:
            raise FormatError(f"{LABEL} has {self._members:,} gzip members with little in them")
        zlib = fast_gzip()
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either kind of header
        return self._inflater

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._most:
            raise LimitError(
                f"{LABEL} has {nbytes:,} bytes or more, past the limit "
                f"max_request_bytes={self._most:,}"
            )

    async def cover(self, nbytes: int) -> None:
        """Have `nbytes` borrowed in all.

        Only the first loan waits: requests that each held some and waited for more could deadlock.
        """
        memory, held = self._memory, self._loan
        nbytes = min(max(nbytes, self.length or 0), memory.limit)
        if nbytes <= (held.nbytes if held else 0):
            return
        loan = memory.try_extend(held, nbytes) if held else memory.try_borrow(nbytes)
        if loan is None and held is None:
            self.queued, began = True, monotonic()
            with anyio.move_on_after(self._timeout):
                loan = await memory.borrow(nbytes)
            self._allowance.queued(monotonic() - began, memory.waiting)
        if loan is None:
            raise BusyError(f"the server is at its limit max_buffered_bytes={memory.limit:,}")
        self._loan = loan

    def release(self) -> None:
        if self._loan is not None:
            self._loan.repay()
            self._loan = None

    @property
    def ended(self) -> bool:
        """Whether it is known, without waiting, that `pull` has no more to give."""
        return not (self._more or self._raw or self._unread or self._compressed)

    def watch(self) -> None:
        here = current_scheduler().key is self._scheduler.key
        if here and self.watcher is None and self.request is not None:
            self.watcher = spawn(self._await_disconnect)

    async def _await_disconnect(self) -> None:
        self.gone = (await self._receive())["type"] == "http.disconnect"

    async def _next_raw(self) -> memoryview:
        """The next bytes as they were sent; empty only at the end."""
        await pace()
        while not self._raw and self._more:
            if (left := self._allowance.left) <= 0:
                raise self._allowance.too_slow(LABEL, "sent")
            began = monotonic()
            try:
                message = await within(left, self._receive(), self._scheduler)
            except ExpiredError:  # perhaps early, but the `receive` may have lost bytes
                raise self._allowance.too_slow(LABEL, "sent") from None
            if message["type"] != "http.request":
                raise PeerGoneError("the client left before the end of its request")
            self._raw = view_of(message.get("body", b""))
            self._more = message.get("more_body", False)
            if self._more:
                self._allowance.spend(monotonic() - began)
                self._allowance.earn(len(self._raw))
            self._received += len(self._raw)
            self.check_size(self._received)
        piece, self._raw = self._raw[:PIECE_BYTES], self._raw[PIECE_BYTES:]
        return piece

    async def _next_inflated(self) -> memoryview:
        if self._inflater is None:
            if not fast_gzip.cache_info().currsize:
                await wait_or_cancel(self._proactor.workers.submit(fast_gzip))
            self._begin_member()
        while True:
            inflater = self._inflater
            ahead = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            data = ahead or await self._next_raw()
            if inflater.eof:
                if not data:
                    return _EMPTY
                if data[0] != _GZIP_START:
                    raise FormatError(f"{LABEL} has bytes after its compressed data")
                inflater = self._begin_member()
            try:
                if self._inflated + len(data) < _INFLATE_HERE_BYTES:
                    piece = inflater.decompress(data, _INFLATE_HERE_BYTES)
                else:
                    job = self._proactor.workers.submit(inflater.decompress, data, PIECE_BYTES)
                    piece = await wait_or_cancel(job)
            except fast_gzip().error as error:
                raise FormatError(f"{LABEL} cannot be inflated: {error}") from None
            if piece:
                self._inflated += len(piece)
                self.check_size(self._inflated)
                return view_of(piece)
            if not data and not inflater.eof:
                raise TruncatedError(f"{LABEL} ends inside its compressed data")

    async def pull(self, _: int = 0) -> memoryview | None:
        """The next piece, or None at the end."""
        piece, self._unread = self._unread, _EMPTY
        if not piece:
            piece = await (self._next_inflated() if self._compressed else self._next_raw())
        return piece or None

    async def peek(self, nbytes: int) -> bytes:
        head = _EMPTY
        while len(head) < nbytes and (piece := await self.pull()):
            head = view_of(b"".join([head, piece])) if head else piece
        self._unread = head
        return bytes(head[:nbytes])

    def at_hand(self) -> memoryview:
        """Take what has been peeked at, or left over."""
        piece, self._unread = self._unread, _EMPTY
        return piece

    def prepend(self, data: bytes) -> None:
        """Before any is read: have these bytes come first."""
        self._unread = view_of(data)

    async def size(self) -> int:
        """Before any is read. If the headers do not tell it, all of the body is held."""
        if self.length is None:
            self._raw = view_of(await self.take(None, weight=2))
            self.length, self._compressed = len(self._raw), False
        return self.length

    async def take(self, nbytes: int | None, *, weight: int = 1) -> bytearray:
        """Up to `nbytes`, or all. Each is counted as `weight` bytes of memory."""
        data = bytearray()
        await self.cover(weight * (nbytes or self.length or 0))
        while len(data) != nbytes and (piece := await self.pull()):
            count = len(piece) if nbytes is None else nbytes - len(data)
            await self.cover(weight * (len(data) + min(count, len(piece))))
            data += piece[:count]
            self._unread = piece[count:]
        return data


class Response:
    """An HTTP response.

    The status goes out with the first piece, so that an error before then can replace it.
    """

    started = False
    extra_headers: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, send: Send, timeouts: TimeoutPolicy, scheduler: Scheduler, *, head: bool
    ) -> None:
        self.headers: dict[str, object] = {}
        self._send, self._timeouts, self._head = send, timeouts, head
        self.scheduler = scheduler

    async def _messages(self, piece: bytes, status: int, more: bool) -> None:
        if not self.started:
            self.started = True
            named = {**self.extra_headers, **self.headers} if self.extra_headers else self.headers
            headers = [(name.encode(), str(value).encode()) for name, value in named.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})

    async def send(self, piece: bytes, *, status: int = 200, more: bool = True) -> None:
        piece, rate = b"" if self._head else piece, self._timeouts.rate
        seconds = self._timeouts.timeout + (len(piece) / rate if rate else 0)
        try:
            await within(seconds, self._messages(piece, status, more), self.scheduler)
        except ExpiredError:
            raise TooSlowError("the client read its response too slowly") from None
        except OSError:  # how an ASGI server says so
            raise PeerGoneError("the client left before the end of its response") from None

    async def send_whole(self, parts: Iterable[Buffer], *, status: int = 200) -> None:
        views = [view_of(part) for part in parts]
        self.headers["content-length"] = size = sum(map(len, views))
        if size <= PIECE_BYTES:
            await self.send(b"".join(views), status=status, more=False)
            return
        for view in views:
            for start in range(0, len(view), PIECE_BYTES):
                await self.send(bytes(view[start : start + PIECE_BYTES]), status=status)
                await pace()
        await self.send(b"", more=False)
