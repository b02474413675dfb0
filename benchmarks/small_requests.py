"""The CPU that a small request costs in `asgi_app`, called as a server would, but with none.

The time is that of all threads. The bare ASGI app beside it only decodes the body: it checks
nothing and enforces no limit.
"""

import io
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import safetensors.numpy

from asyncio_tensors import ingest

from .harness import Bench

_HEADERS = [
    (b"host", b"127.0.0.1:8000"),
    (b"accept", b"*/*"),
    (b"user-agent", b"benchmark"),
    (b"content-type", b"application/octet-stream"),
]
_TURNS = 20
"""Short turns in each round, so that a change in the machine's speed meets both contenders."""


def bare_app(load: Callable[[bytes], dict], handler):
    async def app(scope, receive, send) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        await handler(load(body))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"{}"})

    return app


async def post(app, body: bytes) -> None:
    async def receive() -> dict:
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(message: dict) -> None:
        if message.get("status", 200) != 200:
            raise AssertionError("the request was refused")

    scope = {
        "type": "http",
        "method": "POST",
        "path": "/",
        "query_string": b"",
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 8000),
        "headers": [*_HEADERS, (b"content-length", b"%d" % len(body))],
    }
    await app(scope, receive, send)


async def _cpu_seconds(app, bodies: list[bytes]) -> float:
    """For each request, in all threads."""
    began = time.process_time()
    for body in bodies:
        await post(app, body)
    return (time.process_time() - began) / len(bodies)


def _npy(row: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), row)
    return file.getvalue()


async def _compare(bench: Bench, title: str, encode, load, least: float | None = None) -> None:
    async def handler(tensors) -> None:
        latest[:] = tensors.values()

    latest: list[np.ndarray] = []
    rows = np.random.default_rng(0).random((bench.scaled(200), 256), np.float32)
    bodies = [encode(number, row) for number, row in enumerate(rows)]
    times = {ingest.asgi_app(handler): [], bare_app(load, handler): []}
    for _ in range(1 + _TURNS * bench.rounds):
        for app, own in times.items():
            own.append(await _cpu_seconds(app, bodies))
            if not np.array_equal(latest.pop(), rows[-1]):
                raise AssertionError(f"{title}: a handler got wrong values")
    ours, bare = (statistics.median(own[1:]) for own in times.values())
    bench.note(f"{title}: CPU in asgi_app", ours * 1e6, " µs")
    bench.note(f"{title}: a bare ASGI app's CPU over ours", bare / ours, "", least=least)


async def run(bench: Bench) -> None:
    compare, save, load = partial(_compare, bench), safetensors.numpy.save, safetensors.numpy.load
    await compare("A request of 1 KiB, safetensors", lambda _, row: save({"x": row}), load, 0.2)
    await compare(
        "The same, each with another header", lambda n, row: save({"x": row}, {"id": str(n)}), load
    )
    await compare(
        "A request of 1 KiB, npy",
        lambda _, row: _npy(row),
        lambda body: {"x": np.load(io.BytesIO(body))},
    )
