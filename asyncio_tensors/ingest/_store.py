"""`store`: the server's side of the producers' protocol, as in docs/specifications.md."""

import secrets
from collections import deque
from typing import Any

import anyio
import numpy as np

from .._api import Reader, Writer
from .._core import EndOfTensors, FormatError, LimitError, MismatchError, TruncatedError
from .._reading import Message
from .._runtime import Wakeup, together, wait_detached, wait_or_cancel
from ._access import Token
from ._clients import Client, current_client
from ._commits import Entry, Greeting, fenced
from ._faults import BusyError, ConflictError, RefusedError, TokenError, blame, refusal_status
from ._http.request import Headers, Request, bearer
from ._shards import ShardWriter, check_producer, check_sequence
from ._tcp.server import Guarded, connection_number

PROTOCOL = "1"
SEQUENCE = "__sequence__"
_INSTANCE_CHARACTERS = 64
_PENDING_BYTES = 8 << 20
_ENTRY_BYTES = 1024
"""How much a connection may have on its way to the disk, and what a batch counts for at least."""


def numbered(sequence: int | None) -> dict[str, Any]:
    return {SEQUENCE: np.array(-1 if sequence is None else sequence, "<i8")}


def sequence_of(message: Message) -> int:
    number = message.pop(SEQUENCE, None)
    if getattr(number, "dtype", None) != np.int64 or number.shape:
        raise MismatchError(f"a message needs the tensor {SEQUENCE!r}, an int64 scalar")
    return int(number)


class _Session:
    """One connection of a producer. Its batches go to the disk while it sends the next."""

    def __init__(
        self, sink: ShardWriter, name: str, instance: str, reader: Reader, writer: Writer
    ) -> None:
        self._sink, self._name, self._reader, self._writer = sink, name, reader, writer
        self._instance = instance
        self.connection = f"{instance}/{secrets.token_hex(4)}"
        self._pending: deque[Entry] = deque()
        self._nbytes = 0
        self._ended = False
        self._added, self._removed = Wakeup(), Wakeup()
        self._taking = anyio.CancelScope()
        self.refusal: Exception | None = None

    def give_way(self, instance: str) -> None:
        """It takes no more batches. If the name stays with its instance, that may return."""
        self.refusal = None if instance == self._instance else fenced(self._name)
        self._taking.cancel()

    async def _take(self) -> None:
        last: Entry | None = None
        while True:
            message = await self._reader.receive()
            sequence = check_sequence(sequence_of(message))
            entry = Entry(self._name, sequence, last, self.connection)
            await self._sink._fill(entry, message)
            self._sink._enqueue(last := entry)
            self._pending.append(entry)
            self._nbytes += entry.nbytes + _ENTRY_BYTES
            self._added.fire()
            del message
            while self._nbytes > _PENDING_BYTES:
                await wait_detached(self._removed.arm())

    async def take(self) -> None:
        try:
            with self._taking:
                await self._take()
        except (EndOfTensors, TruncatedError):  # the producer will send that batch again
            pass
        except (FormatError, LimitError, MismatchError) as error:
            self.refusal = error
        finally:
            self._ended = True
            self._added.fire()

    async def acknowledge(self) -> None:
        pending = self._pending
        while pending or not self._ended:
            if not pending:
                await wait_detached(self._added.arm())
                continue
            await wait_detached(pending[0])
            while pending and pending[0].done and pending[0].error is None:
                entry = pending.popleft()
                self._nbytes -= entry.nbytes + _ENTRY_BYTES
            self._removed.fire()
            await self._writer.send(numbered(entry.sequence))


def _request_of(message: Message) -> Request | None:
    """A message that the handler has made anew, or has pickled, stands for the one it was given."""
    own: Request | None = getattr(message, "request", None)
    if own is not None and isinstance(own.headers, Headers):
        return own
    return (current_client.get() or Client()).request or own


class Store(Guarded):
    """A handler that appends to a log, for `serve` or for `asgi_app`; get one from `store`."""

    def __init__(self, _sink: ShardWriter, _token: Token) -> None:
        self._sink, self._token = _sink, _token
        if _token:
            _sink._tokens.append(_token)
        self._sessions: dict[str, _Session] = {}
        self._newest: dict[str, int] = {}  # the connection of each name's latest new instance

    async def __call__(self, source: Any, writer: Writer | None = None, /) -> None:
        """Serve a producer, given a reader as `source` and its `writer`; or store a `Message`."""
        if writer is None:
            await self._store_request(source)
            return
        client = current_client.get() or Client()
        try:
            if client.exposed and not self._token:
                raise MismatchError("off loopback, the server's store needs a token, and has none")
            await self._converse(source, writer)
        except (FormatError, LimitError, MismatchError, ConflictError) as error:
            if refusal_status(error, client.label) is None:  # the log's own files, say
                raise
            reason = str(error)
            if isinstance(error, FormatError) and not source._position:  # it may quote the token
                reason = "the first message is not a safetensors file"
        else:
            return
        await writer.send({}, metadata={"refused": reason})
        raise blame(RefusedError(reason), client.label)

    async def _store_request(self, message: Message) -> None:
        request = _request_of(message)
        headers = {} if request is None else request.headers
        if not self._token.allows(bearer(headers.get("authorization", "").encode())):
            raise TokenError
        if self._sink._closed is not None:
            raise BusyError("the server is shutting down")
        name, number = headers.get("tensor-producer"), headers.get("tensor-sequence")
        if request is None or (name is None and number is None):
            await self._sink(message)
            return
        if name is None or number is None or not (number.isdecimal() and len(number) < 20):
            raise MismatchError("Tensor-Producer and Tensor-Sequence, a whole number, go together")
        entry = Entry(check_producer(name), check_sequence(int(number)))
        offset = await self._sink._store(entry, message)
        request.reply_headers["tensor-offset"] = "duplicate" if offset is None else str(offset)

    async def _converse(self, reader: Reader, writer: Writer) -> None:
        hello = (await reader.receive()).metadata
        if not self._token.allows(hello.get("token", "").encode(errors="replace")):
            raise MismatchError("a valid token is needed")
        if hello.get("protocol") != PROTOCOL or "producer" not in hello:
            raise MismatchError(
                f'the first message needs "protocol": "{PROTOCOL}" and a "producer"'
            )
        name = check_producer(hello["producer"])
        instance = hello.get("instance", "")[:_INSTANCE_CHARACTERS] or secrets.token_hex(8)
        session = _Session(self._sink, name, instance, reader, writer)
        greeting = Greeting(name, session.connection, resumed="resumed" in hello)
        # After a restart, greetings are read in any order. The later connection is the newer.
        number = None if greeting.resumed else connection_number.get()
        if number is not None and self._newest.setdefault(name, number) > number:
            raise fenced(name)
        try:
            if number is not None:
                self._newest[name] = number
            self._sink._enqueue(greeting)
            last = await wait_or_cancel(greeting)
            if (old := self._sessions.get(name)) is not None:
                old.give_way(instance)
            self._sessions[name] = session
            await writer.send(numbered(last))
            await together([session.take, session.acknowledge])
        finally:
            if self._sessions.get(name) is session:
                del self._sessions[name]
            if self._newest.get(name, -1) == number:
                del self._newest[name]
        if session.refusal is not None:
            raise session.refusal


def store(sink: ShardWriter, token: str | None = None) -> Store:
    """The handler that stores what `Producer`s send, each batch exactly once.

    Give it to `serve`. It also works in `asgi_app`, where the headers `Tensor-Producer` and
    `Tensor-Sequence` make a request exactly-once. A handler of your own may call it.

    Args:
        sink: The `ShardWriter` of the log.
        token: Producers and requests must bear it, also to read the log's numbers and metrics.
    """
    if not isinstance(sink, ShardWriter):
        raise TypeError(f"sink must be a ShardWriter, not {type(sink).__name__}")
    return Store(sink, Token(token))
