import io
import os
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._cli import main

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


def batch_of(*ids):
    """With a column of varying length."""
    return {"id": np.array(ids, np.int64), "tokens": [np.full(n % 4, n, "i4") for n in ids]}


async def ids_in(log, **options):
    """Those of its rows, each of which must be as `batch_of` makes it."""
    found = await at.load_dict(log, **options)
    ids = found["id"].tolist()
    assert [row.tolist() for row in found["tokens"]] == [[n] * (n % 4) for n in ids]
    return ids


async def verify(folder):
    """The command's status and output."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
        return await anyio.to_thread.run_sync(main, ["verify", str(folder)]), out.getvalue()


def files_of(folder):
    """The bytes of each, but for locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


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
