"""A real HTTP server on loopback, which misbehaves on request. Standard library only."""

import gzip
import os
import re
import socket
import socketserver
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from itertools import count
from typing import BinaryIO, Self
from urllib.parse import quote, unquote

_RANGE = re.compile(r"bytes=(\d*)-(\d*)")
_PIECE_BYTES = 256 << 10
_FIRST_CHANGE = 1_700_000_000


@dataclass(frozen=True)
class Behaviour:
    """How a request is answered.

    Attributes:
        status: Answer with this and no body. With a `Location` in `headers`, it redirects.
        headers: These are added, or replace the server's own. None removes one.
        ranges: Honour `Range`.
        max_range: Give at most this many bytes of a range.
        chunked: Send no `Content-Length`.
        gzip: Act as if the file were stored compressed, under `Content-Encoding: gzip`.
        delay: The seconds to wait before answering.
        bytes_per_second: The most that the connection carries.
        cut_after: Close the connection after this many bytes of the body.
        stall_after: Fall silent after this many bytes of the body, until `release`.
    """

    status: int | None = None
    headers: Mapping[str, str | None] = field(default_factory=dict)
    ranges: bool = True
    max_range: int | None = None
    chunked: bool = False
    gzip: bool = False
    delay: float = 0
    bytes_per_second: float | None = None
    cut_after: int | None = None
    stall_after: int | None = None


@dataclass
class Request:
    """One that the server received.

    Attributes:
        index: How many came before it.
        name: Its path, decoded and without the first slash.
        target: Its path and query, as they were sent.
        headers: With names in lower case.
        sent: How many bytes of body the server has begun to send.
    """

    index: int
    method: str
    name: str
    target: str
    headers: Mapping[str, str]
    sent: int = 0


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves what `put` gave it, from `with` to the end of the block.

    Attributes:
        behaviour: How to answer, unless `script` says otherwise.
        script: Called with each request, on the server's thread, before the file is looked up.
        requests: All that came, in order.
        stalled: Set when a reply has fallen silent.
        connections: How many were ever made.
    """

    request_queue_size = 256

    def __init__(
        self, behaviour: Behaviour | None = None, *, tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port: int = self.server_address[1]
        self.behaviour = behaviour or Behaviour()
        self.script: Callable[[Request], Behaviour | None] = lambda request: None
        self.requests: list[Request] = []
        self.stalled = threading.Event()
        self.connections = 0
        self._tls = tls
        self._files: dict[str, tuple[bytes | os.PathLike[str], int]] = {}
        self._versions = count(1)
        self._released = threading.Event()
        self._closing = threading.Event()
        self._changed = threading.Condition()
        self._open: set[socket.socket] = set()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(
            target=self.serve_forever, args=(0.01,), name="tensor-server", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.release()
        self.shutdown()
        self._thread.join()
        with self._changed:
            for connection in self._open:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()

    def url(self, name: str = "") -> str:
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}/{quote(name)}"

    def put(self, name: str, content: bytes | os.PathLike[str]) -> str:
        """Serve these bytes or this file as a new version of `name`, and return its URL."""
        self._files[name] = content, next(self._versions)
        return self.url(name)

    def delete(self, name: str) -> None:
        del self._files[name]

    @property
    def bytes_sent(self) -> int:
        return sum(request.sent for request in self.requests)

    def release(self) -> None:
        """Let stalled replies go on, now and until `hold`."""
        self._released.set()

    def hold(self) -> None:
        """Undo `release`, and forget that any reply has stalled."""
        self._released.clear()
        self.stalled.clear()

    def wait_idle(self, timeout: float | None = None) -> bool:
        """Block until every connection has ended. False if the time ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, timeout)

    def get_request(self) -> tuple[socket.socket, object]:
        connection, address = super().get_request()
        if self._tls is not None:
            connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        with self._changed:
            self._open.add(connection)
            self.connections += 1
        return connection, address

    def close_request(self, request: socket.socket | tuple[bytes, socket.socket]) -> None:
        assert isinstance(request, socket.socket)
        with self._changed:
            request.close()
            self._open.discard(request)
            self._changed.notify_all()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), (ConnectionError, ssl.SSLError)):  # a client may hang up
            raise


def _wanted(header: str, size: int) -> range | None:
    found = _RANGE.fullmatch(header)
    if found is None or not any(found.groups()):
        return None
    if not found[1]:
        return range(max(0, size - int(found[2])), size)
    return range(int(found[1]), min(int(found[2] or size) + 1, size))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: HttpServer

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        owner = self.server
        name = unquote(self.path.partition("?")[0]).removeprefix("/")
        headers = {key.lower(): value for key, value in self.headers.items()}
        with owner._changed:
            request = Request(len(owner.requests), self.command, name, self.path, headers)
            owner.requests.append(request)
        how = owner.script(request) or owner.behaviour
        owner._closing.wait(how.delay)
        stored = owner._files.get(name)
        if how.status is not None or stored is None:
            self._begin(how.status or 404, {"Content-Length": "0"}, how)
            return
        content, version = stored
        with ExitStack() as stack:
            file: BinaryIO = (
                BytesIO(content)
                if isinstance(content, bytes)
                else stack.enter_context(open(content, "rb"))
            )
            if how.gzip:
                file = BytesIO(gzip.compress(file.read(), 1, mtime=0))
            self._answer(request, how, file, version)

    do_HEAD = do_GET  # noqa: N815

    def _begin(self, status: int, headers: Mapping[str, str], how: Behaviour) -> None:
        self.send_response_only(status)
        merged = {key.lower(): value for key, value in (*headers.items(), *how.headers.items())}
        for key, value in merged.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()

    def _answer(self, request: Request, how: Behaviour, file: BinaryIO, version: int) -> None:
        size, tag = file.seek(0, os.SEEK_END), f'"v{version}"'
        headers = {"ETag": tag, "Last-Modified": formatdate(_FIRST_CHANGE + version, usegmt=True)}
        span = _wanted(request.headers.get("range", ""), size) if how.ranges else None
        if request.headers.get("if-match", tag) not in (tag, "*"):
            self._begin(412, {"Content-Length": "0"}, how)
            return
        if span is None:
            status, span = 200, range(size)
        elif span:
            status, span = 206, span[: how.max_range]
            headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{size}"
        else:
            self._begin(416, {"Content-Range": f"bytes */{size}", "Content-Length": "0"}, how)
            return
        if how.ranges:
            headers["Accept-Ranges"] = "bytes"
        if how.gzip:
            headers["Content-Encoding"] = "gzip"
        if how.chunked:
            headers["Transfer-Encoding"] = "chunked"
        else:
            headers["Content-Length"] = str(len(span))
        self._begin(status, headers, how)
        if request.method == "GET":
            file.seek(span.start)
            for piece in self._pieces(request, how, file, len(span)):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if how.chunked else piece)

    def _pieces(
        self, request: Request, how: Behaviour, file: BinaryIO, size: int
    ) -> Iterator[bytes]:
        """The body at its pace, then an empty piece if it is whole."""
        owner, due = self.server, time.perf_counter()
        marks = [mark for mark in (how.cut_after, how.stall_after, size) if mark is not None]
        while request.sent < size:
            if request.sent == how.stall_after:
                owner.stalled.set()
                owner._released.wait()
            nbytes = min([_PIECE_BYTES] + [m - request.sent for m in marks if m > request.sent])
            if request.sent == how.cut_after or not (piece := file.read(nbytes)):
                self.close_connection = True
                return
            if how.bytes_per_second is not None:
                # Time lost to a slow client is not made up, beyond one piece.
                due = max(due + len(piece) / how.bytes_per_second, time.perf_counter())
                time.sleep(max(0, due - time.perf_counter()))
            request.sent += len(piece)
            yield piece
        yield b""
