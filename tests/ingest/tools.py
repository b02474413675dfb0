import io
import os
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager

import anyio
import numpy as np
import pytest

from asyncio_tensors import ingest

from ..support.children import PRELUDE, ROOT

LOOPBACK = "127.0.0.1"
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def header_of(shape, descr="|u1"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.002)


async def rest_of(stream):
    """All that an anyio stream still gives."""
    return b"".join([piece async for piece in stream])


async def echo(reader, writer):
    async for _, array in reader:
        await writer.write(array)


@contextmanager
def under_uvicorn(app):
    """Give the port of a real server, on a thread of its own."""
    uvicorn = pytest.importorskip("uvicorn")
    config = uvicorn.Config(app, log_config=None, ws="none", lifespan="on")
    server = uvicorn.Server(config)
    with socket.create_server((LOOPBACK, 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def child(code, *arguments):
    """A running interpreter, with pipes of text, that is killed at the end."""
    script = PRELUDE + "from asyncio_tensors import ingest\n" + textwrap.dedent(code)
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def stored(folder):
    """Every row of a folder of shards, read by NumPy alone."""
    return np.concatenate([np.load(path) for path in sorted(folder.glob("*.npy"))])


async def followed(folder, count, **options):
    """The ids of the first `count` rows that a follower gives."""
    ids = []
    with anyio.fail_after(30):
        async with ingest.follow(folder, **options) as follower:
            while len(ids) < count:
                ids += (await anext(follower))[1]["id"].tolist()
    return ids


def http_client(app):
    """It calls the application itself, as a server on loopback would."""
    httpx = pytest.importorskip("httpx")
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://{LOOPBACK}:8000")
