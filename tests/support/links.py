"""Both ends of a connection, in one test."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from asyncio_tensors import ingest
from asyncio_tensors._io import Segment

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")


@asynccontextmanager
async def linked(path=None, *, serving=None, connecting=None, to_client=False):
    """Gives a `writer`, the `reader` that it feeds, the `server`, and the way `back`.

    The two ends have heard from each other, so they know whether they share memory.
    """
    ends, met, over = [], anyio.Event(), anyio.Event()

    async def handler(reader, writer):
        await writer.write((await reader.read())[1])
        ends.extend([reader, writer])
        met.set()
        await over.wait()

    async with ingest.serve(handler, path=path, **serving or {}) as server:
        options = {"path": path, "drain_timeout": 0, **(connecting or {})}
        try:
            async with ingest.connect(port=server.port, **options) as (reader, writer):
                await writer.write(np.zeros(1))
                await reader.read()
                await met.wait()
                ways = [
                    SimpleNamespace(writer=writer, reader=ends[0], server=server),
                    SimpleNamespace(writer=ends[1], reader=reader, server=server),
                ]
                for way in ways:  # as if large records had gone before
                    if outbox := getattr(getattr(way.writer, "_connection", None), "_outbox", None):
                        outbox._records = 10
                ways[to_client].back = ways[not to_client]
                yield ways[to_client]
        finally:
            over.set()


async def passed(link, array):
    """What arrives for an array. It is written while it is read, since it may fill a socket."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(link.writer.write, array)
        return (await link.reader.read())[1]


async def delivered(link, tensors, **options):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: link.writer.send(tensors, **options))
        return await link.reader.receive()


def segment_of(array):
    """The shared memory that it lies in, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, Segment) else None


def mapped_segments(process="self"):
    """The inodes of those that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:asyncio_tensors" in line}
