"""Whose fault an error is, and that a client which only writes learns of it."""

import errno
import os
import socket
from concurrent.futures.process import _ExceptionWithTraceback
from contextlib import ExitStack
from pickle import dumps, loads

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from .test_asgi import assert_refused, post
from .tools import LOOPBACK, echo, header_of, npy, on_asyncio, rest_of, until

pytestmark = pytest.mark.anyio


async def a_damaged_checkpoint(folder):
    async with at.Checkpoints(folder) as checkpoints:
        await checkpoints.save(1, {"w": np.ones(100, "f4")})
        await checkpoints.wait()
        [file] = folder.glob("*/*.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"\1")
        await checkpoints.load()


async def a_damaged_buffer(_):
    await at.load(b"private, and no tensor")


async def a_limit_of_its_own(folder):
    await at.save(folder / "a.npy", np.ones(9))
    async with at.open_reader(folder / "a.npy", limits=at.Limits(max_tensor_bytes=1)) as reader:
        await reader.read()


async def a_refusal_from_upstream(folder):
    async with ingest.ShardWriter(folder) as sink, ingest.serve(ingest.store(sink, "t")) as server:
        await ingest.Producer(port=server.port, name="private").__aenter__()


async def no_upstream(folder):
    await ingest.connect(path=folder / "private").__aenter__()


async def an_error_from_a_process_pool(folder):
    error = at.FormatError(f"{folder} is damaged")
    raise loads(dumps(_ExceptionWithTraceback(error, None)))


@on_asyncio
@pytest.mark.parametrize(
    ("work", "told"),
    [
        (a_damaged_checkpoint, "ChecksumError"),
        (a_damaged_buffer, "FormatError"),
        (a_limit_of_its_own, "LimitError"),
        (a_refusal_from_upstream, "RefusedError"),
        (no_upstream, os.strerror(errno.ENOENT)),
        (an_error_from_a_process_pool, "FormatError"),
    ],
)
async def test_what_a_handler_meets_elsewhere_is_the_servers_fault(tmp_path, work, told):
    (folder := tmp_path / "http").mkdir()
    reply = await post(ingest.asgi_app(lambda _: work(folder)), npy(1))
    assert (reply.status_code, reply.json()) == (503, {"error": f"the server failed: {told}"})
    async with ingest.serve(lambda *_: work(tmp_path)) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            assert await rest_of(stream) == f"ERROR the server failed: {told}\n".encode()


@on_asyncio
async def test_a_handlers_own_refusal_may_have_any_text():
    async def handler(_):
        raise at.FormatError("'label' is out of range")

    assert_refused(await post(ingest.asgi_app(handler), npy(1)), 400, "'label' is out of range")


@on_asyncio
@pytest.mark.parametrize(
    "take",
    [
        anext,
        lambda reader: reader.read(),
        lambda reader: reader.read(out=np.ones(1)),
        lambda reader: reader.peek(),
        lambda reader: reader.skip(),
        lambda reader: reader.read_stack(2),
        lambda reader: anext(reader.messages()),
    ],
)
async def test_a_clients_bad_data_is_its_own_fault_however_it_is_read(take):
    async with ingest.serve(lambda reader, _: take(reader)) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send(header_of((1,), "nonsense"))
            assert b"nonsense" in await rest_of(stream)
    assert (server.stats().refusals, server.stats().failures) == (1, 0)


@on_asyncio
async def test_a_damaged_log_is_no_refusal_of_a_producer(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink, ingest.serve(ingest.store(sink)) as server:
        await sink({"x": np.arange(2)})
        (tmp_path / ".00000000.commits.jsonl").write_bytes(b"")
        async with ingest.connect(port=server.port) as (reader, writer):
            await writer.send({}, metadata={"protocol": "1", "producer": "p"})
            with pytest.raises(ConnectionAbortedError, match=r"the server failed: FormatError'$"):
                await reader.receive()


@on_asyncio
async def test_a_batch_that_fails_is_not_blamed_on_all_its_clients():
    async def sink(batch):
        raise at.FormatError(f"bad labels in {batch['x']}")

    async def request():
        replies.append(await post(app, npy(np.array(1))))

    specs, replies = [at.TensorSpec("x", "i8", ())], []
    async with ingest.Batcher(sink, specs, max_rows=2, max_delay=1000) as batcher:
        app = ingest.asgi_app(batcher.submit, specs=specs)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(request)
            tasks.start_soon(request)
    assert [each.json() for each in replies] == [{"error": "the server failed: FormatError"}] * 2


async def full_disk(reader, writer):
    await writer.write((await reader.read())[1][:1])
    await reader.read()
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("client", ["leaves", "reads first", "stays", "goes on"])
async def test_a_client_that_writes_learns_of_a_refusal(tls, secure, client):
    async def write():
        async with ingest.connect(port=server.port, ssl=tls.client if secure else None) as ends:
            reader, writer = ends
            await writer.write(np.ones(100_000))
            if client == "reads first":
                await reader.read()
            await writer.write(np.ones(3))
            if client in ("stays", "goes on"):
                await until(lambda: server.stats().failures)
            while client == "goes on":
                await writer.write(np.ones(100_000))

    async with ingest.serve(full_disk, ssl=tls.server if secure else None) as server:
        with pytest.raises(ConnectionAbortedError, match="No space left"):
            await write()


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr("asyncio_tensors.ingest._tcp.server._REFUSAL_SECONDS", 0.02)


async def test_a_handler_that_is_cancelled_is_no_success():
    async def write():
        async with ingest.connect(port=server.port) as (_, writer):
            await writer.write(np.ones(3))
            await until(lambda: server.stats().active)
            await server.aclose()

    async with ingest.serve(lambda *_: anyio.sleep_forever(), drain_timeout=0) as server:
        with pytest.raises(ConnectionAbortedError, match="closed before it was done"):
            await write()


async def test_how_long_leaving_waits():
    async def feed(_, writer):
        while True:
            await writer.write(np.ones(100))

    async def visit(*, reads, **options):
        async with ingest.connect(port=server.port, **options) as (reader, writer):
            await writer.write(np.ones(1))
            if reads:
                await reader.read()

    async with ingest.serve(feed, drain_timeout=0) as server:
        with anyio.fail_after(30):
            await visit(reads=True, drain_timeout=None)
            await visit(reads=False, drain_timeout=0)
        with pytest.raises(TimeoutError, match=r"drain_timeout=0\.01"):
            await visit(reads=False, drain_timeout=0.01)


@on_asyncio
async def test_connections_leave_the_process_some_descriptors():
    resource = pytest.importorskip("resource")
    async with ingest.serve(echo) as server:
        with ExitStack() as stack:
            clients = [stack.enter_context(socket.socket()) for _ in range(120)]
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (clients[-1].fileno() + 100, limits[1]))
            for each in clients:
                each.connect((LOOPBACK, server.port))
            await until(lambda: server.stats().active + server.stats().refusals == len(clients))
            assert b"ulimit -n" in clients[-1].recv(999)
            stack.enter_context(socket.socket())
