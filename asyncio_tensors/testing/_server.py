"""What the `tensor_server` fixture gives."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from io import BytesIO
from itertools import repeat

import anyio

from .._api import save
from .._core import Array, whole_number
from .._runtime import block_on
from ._http import Behaviour, HttpServer, Request

_POLL_SECONDS = 0.002


def _encoded(name: str, data: Array | Mapping[str, Array] | bytes) -> bytes:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    file = BytesIO()
    file.name = name  # its suffix chooses the format
    block_on(save, file, data)
    return file.getvalue()


class TensorServer:
    """Serves tensors over HTTP on loopback, with ranges and ETags.

    A `name` is a file's name on the server. Faults belong to one name, and apply to its requests in
    the order in which they were added: each to `times` requests, or with None, to all the rest.
    """

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._faults: defaultdict[str, deque[Iterator[Behaviour]]] = defaultdict(deque)
        self._swaps: dict[tuple[str, int], bytes] = {}
        server.script = self._script

    def _script(self, request: Request) -> Behaviour | None:
        name = request.name
        with self._lock:
            if (content := self._swaps.pop((name, self._counts[name]), None)) is not None:
                self._server.put(name, content)
            self._counts[name] += 1
            faults = self._faults[name]
            while faults:
                if (behaviour := next(faults[0], None)) is not None:
                    return behaviour
                faults.popleft()
        return None

    def _add(self, name: str, behaviour: Behaviour, times: int | None) -> None:
        count = () if times is None else (whole_number("times", times, least=1),)
        with self._lock:
            self._faults[name].append(repeat(behaviour, *count))

    def put(self, name: str, data: Array | Mapping[str, Array] | bytes) -> str:
        """Serve `data`, and return its URL.

        Bytes are served as they are, and tensors as `save` would write them to a file of that name.
        This blocks while it encodes.
        """
        return self._server.put(name, _encoded(name, data))

    def requests(self, name: str) -> int:
        """How many requests have come for `name`."""
        with self._lock:
            return self._counts[name]

    def refuse(self, name: str, *, status: int = 503, times: int | None = 1) -> None:
        """Answer with `status` and no body."""
        self._add(name, Behaviour(status=whole_number("status", status, least=200)), times)

    def cut(self, name: str, *, after: int = 0, times: int | None = 1) -> None:
        """Close the connection once `after` bytes of the reply's body have been sent."""
        self._add(name, Behaviour(cut_after=whole_number("after", after, least=0)), times)

    def stall(self, name: str, *, after: int = 0, times: int | None = 1) -> None:
        """Fall silent once `after` bytes of the reply's body have been sent, until `release`."""
        self._server.hold()
        self._add(name, Behaviour(stall_after=whole_number("after", after, least=0)), times)

    async def wait_stalled(self) -> None:
        """Wait until a reply has fallen silent."""
        while not self._server.stalled.is_set():
            await anyio.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """End every stall that has been asked for."""
        self._server.release()

    def swap(
        self, name: str, data: Array | Mapping[str, Array] | bytes, *, after_requests: int = 1
    ) -> None:
        """Serve `data` once `after_requests` more requests have come: in the middle of a load."""
        content = _encoded(name, data)
        later = whole_number("after_requests", after_requests, least=0)
        with self._lock:
            self._swaps[name, self._counts[name] + later] = content
