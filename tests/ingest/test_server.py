import contextvars
import errno
import io
import logging
import os
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._io.channels import SocketChannel
from asyncio_tensors.ingest._tcp.connection import Connection

from ..support.cancelling import every_way
from .tools import LOOPBACK, echo, header_of, npy, rest_of, until

pytestmark = pytest.mark.anyio
MIB = 1 << 20
ARRAYS = [
    np.arange(5.0),
    np.arange(3 * MIB, dtype=np.uint16).reshape(3, -1),
    np.asfortranarray(np.arange(12, dtype=">i4").reshape(3, 4)),
    np.zeros((0, 3)),
    np.array(7),
    np.arange(70_000, dtype=np.uint8),
]


def collector(seen):
    async def handler(reader, writer):
        async for _, array in reader:
            seen.append(array)

    return handler


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("unix", [False, True])
async def test_tensors_go_there_and_back(request, tmp_path, pool, unix, secure):
    tls = request.getfixturevalue("tls") if secure else SimpleNamespace(server=None, client=None)
    path = tmp_path / "s" if unix else None
    async with ingest.serve(echo, path=path, ssl=tls.server, pool=pool) as server:
        connection = ingest.connect(LOOPBACK, server.port, path=path, ssl=tls.client, pool=pool)
        async with connection as (reader, writer), anyio.create_task_group() as tasks:

            async def send():
                for array in ARRAYS:
                    await writer.write(array)
                await writer.aclose()

            tasks.start_soon(send)
            assert_same([array async for _, array in reader], ARRAYS)
    assert server.stats() == ingest.Stats(tensors=6, bytes=sum(a.nbytes for a in ARRAYS))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("secure", [False, True])
async def test_np_save_to_a_plain_socket_is_a_client(request, secure):
    tls = request.getfixturevalue("tls") if secure else None
    seen = []

    def client():
        sock = socket.create_connection((LOOPBACK, server.port))
        sock = tls.client.wrap_socket(sock, server_hostname=LOOPBACK) if tls else sock
        # With the mode "wb", NumPy would ask for a position, which a socket does not have.
        with sock, sock.makefile("rwb") as file:
            for array in ARRAYS:
                np.save(file, array)
            file.flush()
            return np.lib.format.read_array(file)

    async def handler(reader, writer):
        seen.extend([(await reader.read())[1] for _ in ARRAYS])
        await writer.write(np.array(len(seen)))

    async with ingest.serve(handler, ssl=tls and tls.server) as server:
        assert await anyio.to_thread.run_sync(client) == len(ARRAYS)
    assert_same(seen, ARRAYS)


async def test_handlers_stay_home_and_large_tensors_move_on_every_loop(monkeypatch):
    variable, schedulers, movers = contextvars.ContextVar("v"), set(), set()
    receive = Connection.receive

    async def noting(wire, view):
        movers.add(threading.get_ident())
        return await receive(wire, view)

    async def handler(reader, writer):
        schedulers.add((threading.get_ident(), variable.get()))
        async for _ in reader:
            await writer.write(np.array(1))

    monkeypatch.setattr(Connection, "receive", noting)
    variable.set("the opener's")
    async with at.ProactorPool(3) as pool, ingest.serve(handler, pool=pool) as server:
        assert server._listener.socket.getsockname()[0] == LOOPBACK
        streams = [await anyio.connect_tcp(LOOPBACK, server.port) for _ in range(9)]
        for stream in streams:
            await stream.send(npy(np.ones(10_000)))
            await stream.receive()
        for stream in streams:
            await stream.aclose()
    assert schedulers == {(threading.get_ident(), "the opener's")}
    assert len(movers - {threading.get_ident()}) == 3


async def test_a_large_payload_is_received_in_place(monkeypatch):
    out, direct = np.zeros(8 * MIB, np.uint8), []
    receive = SocketChannel.receive

    def noting(channel, views):
        count, view = receive(channel, views), views[0]
        direct.append(count * np.may_share_memory(out, np.frombuffer(view, np.uint8)))
        return count

    async def handler(reader, writer):
        assert (await reader.peek()).shape == out.shape
        await reader.read(out=out)
        await writer.write(np.array(1))

    monkeypatch.setattr(SocketChannel, "receive", noting)
    async with (
        ingest.serve(handler) as server,
        ingest.connect(port=server.port) as (reader, writer),
    ):
        await writer.write(np.ones_like(out))
        await reader.read()
    assert out.all()
    assert sum(direct) > 0.99 * out.size
    assert server.stats().bytes == out.size


async def test_tensors_arrive_on_a_device(pool):
    seen = []
    async with ingest.serve(collector(seen), device="cpu:0", pool=pool) as server:
        async with ingest.connect(port=server.port) as (_, writer):
            for array in ARRAYS:
                await writer.write(array)
        await until(lambda: len(seen) == len(ARRAYS))
    assert_same(seen, ARRAYS)
    assert pool.stats().slots


@pytest.mark.parametrize("size", [1000, MIB])
async def test_a_slow_handler_holds_back_the_sender(size, tmp_path):
    go, seen, sent = anyio.Event(), [], 0
    record = npy(np.ones(size, np.uint8)) * (MIB // size)

    async def handler(reader, writer):
        await reader.peek()
        seen.append((await reader.read())[1].size)
        await go.wait()
        seen.extend([array.size async for _, array in reader])

    async with ingest.serve(handler, path=tmp_path / "s") as server:
        with socket.socket(socket.AF_UNIX) as sock:  # unlike TCP's, its buffers do not grow
            sock.connect(str(tmp_path / "s"))
            sock.setblocking(False)

            async def push(goal):
                nonlocal sent
                while sent < goal:
                    with anyio.move_on_after(0.2 if not go.is_set() else 30) as scope:
                        await anyio.wait_writable(sock)
                    if scope.cancelled_caught:
                        return
                    sent += sock.send(memoryview(record)[sent % len(record) :])

            await push(8 * len(record))
            assert sent < 8 * len(record)
            assert server.stats().buffered_bytes <= 7 * MIB  # four windows and three tensors
            assert server.stats().bytes <= 4 * MIB
            go.set()
            await push(8 * len(record))
        await until(lambda: len(seen) == 8 * (MIB // size))


async def test_tensors_wait_for_memory_and_small_ones_pass():
    go, seen = anyio.Event(), []

    async def handler(reader, writer):
        async for _, array in reader:
            seen.append(array.size)
            if array.size > 1:
                await go.wait()

    async def send(size):
        async with ingest.connect(port=server.port) as (_, writer):
            await writer.write(np.ones(size, np.uint8))

    async with ingest.serve(handler, max_buffered_bytes=5 * MIB) as server:
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(send, 2 * MIB)
            await until(lambda: server.stats().queue_depth == 3 and len(seen) == 2)
            assert 4 * MIB < server.stats().buffered_bytes <= 5 * MIB
            await send(1)
            await until(lambda: 1 in seen)
            go.set()
        await until(lambda: len(seen) == 6)
    assert server.stats().buffered_bytes == 0


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", b"not a tensor file"),
        (header_of((1 << 40,)), b"max_tensor_bytes=268,435,456"),
        (header_of((3,), "|O"), b"pickled"),
        (npy(np.ones(100))[:-1], b"the data ends"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", b"max_header_bytes"),
    ],
    ids=["http", "huge", "pickle", "cut", "long header"],
)
async def test_a_bad_client_is_told_why_and_harms_nobody(caplog, sent, reason):
    caplog.set_level(logging.INFO, "asyncio_tensors.ingest")
    async with ingest.serve(echo) as server, ingest.connect(port=server.port) as (reader, writer):
        async with await anyio.connect_tcp(LOOPBACK, server.port) as bad:
            await bad.send(sent)
            await bad.send_eof()
            answer = await rest_of(bad)
        await writer.write(np.array(3))
        assert (await reader.read())[1] == 3
    assert answer.startswith(b"ERROR ")
    assert reason in answer
    with pytest.raises(ValueError, match="magic"):
        np.lib.format.read_array(io.BytesIO(answer))
    assert (server.stats().refusals, server.stats().failures) == (1, 0)
    assert reason.decode() in caplog.text


async def test_a_failing_handler_is_reported_after_its_replies_without_its_secrets(caplog):
    async def handler(reader, writer):
        await writer.write((await reader.read())[1])
        raise KeyError("a secret")

    async with (
        ingest.serve(handler) as server,
        ingest.connect(port=server.port) as (reader, writer),
    ):
        await writer.write(np.array(1))
        assert (await reader.read())[1] == 1
        with pytest.raises(ConnectionAbortedError, match=r"the server failed: KeyError'$"):
            await reader.read()
    assert server.stats().failures == 1
    assert "a secret" in caplog.text


async def test_the_reason_never_completes_a_reply_that_was_cut():
    scope, cut = anyio.CancelScope(), anyio.Event()

    async def handler(reader, writer):
        with scope:
            await writer.write(np.zeros(64 * MIB, np.uint8))
        cut.set()
        raise KeyError

    async with ingest.serve(handler) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send_eof()
            await stream.receive(1)
            scope.cancel()
            await cut.wait()
            assert b"ERROR" not in await rest_of(stream)
    assert server.stats().failures == 1


async def test_reading_to_the_end_is_no_failure():
    async def handler(reader, writer):
        while True:
            await writer.write((await reader.read())[1])

    async with (
        ingest.serve(handler) as server,
        ingest.connect(port=server.port) as (reader, writer),
    ):
        await writer.write(np.array(1))
        await writer.aclose()
        assert [array async for _, array in reader] == [1]
    assert server.stats().failures == 0


async def test_connections_past_the_limit_are_turned_away():
    async with ingest.serve(echo, max_connections=1) as server:
        for _ in range(2):
            async with ingest.connect(port=server.port) as (reader, writer):
                await writer.write(np.array(1))
                await reader.read()
                async with ingest.connect(port=server.port) as (refused, _):
                    with pytest.raises(ConnectionAbortedError, match="max_connections=1"):
                        await refused.read()
            await until(lambda: not server.stats().active)
    assert server.stats().refusals == 2


@pytest.mark.parametrize(
    "sent", [b"", npy(1), b"\x93NUM", header_of((MIB,)) + bytes(30_000)], ids=len
)
async def test_a_silent_client_is_dropped(sent):
    was_sent = anyio.Event()

    async def handler(reader, writer):
        await was_sent.wait()
        await echo(reader, writer)

    async with ingest.serve(handler, idle_timeout=0.05) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send(sent)
            was_sent.set()
            assert b"idle_timeout=0.05" in await rest_of(stream)
    whole = sent == npy(1)
    assert server.stats() == ingest.Stats(refusals=1, tensors=whole, bytes=8 * whole)


async def test_a_trickling_client_is_dropped():
    begun, errors = anyio.Event(), []

    async def handler(reader, writer):
        await begun.wait()
        with pytest.raises(TimeoutError) as caught:
            await reader.read()
        errors.append(caught.value)

    async with ingest.serve(handler, idle_timeout=0.1) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send(header_of((3000,)))
            begun.set()
            with suppress(anyio.BrokenResourceError):
                while not errors and not server.stats().failures:
                    await stream.send(b"x")
                    await anyio.sleep(0.01)
    assert "too slowly" in str(errors[0])


async def test_a_client_that_never_reads_is_dropped():
    async def handler(reader, writer):
        await writer.write(np.zeros(64 * MIB, np.uint8))

    async with ingest.serve(handler, idle_timeout=0.05) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port):
            await until(lambda: server.stats().refusals and not server.stats().active)


@pytest.mark.parametrize("size", [1, 10_000], ids=["small", "large"])
async def test_waiting_for_a_slow_handler_is_not_idleness(size):
    sent = [anyio.Event(), anyio.Event()]

    async def handler(reader, writer):
        for event in sent:
            await event.wait()
            _, array = await reader.read()
            await anyio.sleep(0.15 * (event is sent[0]))
            await writer.write(array[:1])

    async with ingest.serve(handler, idle_timeout=0.05, min_bytes_per_second=0) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            for number, event in enumerate(sent):
                await stream.send(npy(np.full(size, number)))
                event.set()
                assert await stream.receive() == npy([number])


async def test_bad_tls_clients_are_refused(tls):
    async with ingest.serve(echo, ssl=tls.server) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            async with ingest.connect(
                port=server.port, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            ):
                pass
        async with await anyio.connect_tcp(LOOPBACK, server.port) as plain:
            await plain.send(npy(np.ones(3)))
            await until(lambda: server.stats().refusals == 2)
    assert server.stats() == ingest.Stats(refusals=2)


async def test_a_tls_client_that_never_shakes_hands_is_dropped(tls):
    async with ingest.serve(echo, ssl=tls.server, idle_timeout=0.05) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            assert await rest_of(stream) == b""
    assert server.stats() == ingest.Stats(refusals=1)


async def test_closing_drains_what_is_on_its_way():
    record, seen = npy(np.arange(100_000)), []
    async with ingest.serve(collector(seen)) as server, anyio.create_task_group() as tasks:
        idle = await anyio.connect_tcp(LOOPBACK, server.port)
        halfway = await anyio.connect_tcp(LOOPBACK, server.port)
        await halfway.send(record[:1000])
        await until(lambda: server.stats().active == 2)
        with socket.create_connection((LOOPBACK, server.port)) as not_yet_accepted:
            not_yet_accepted.sendall(npy(np.array(1)) * 50)
        tasks.start_soon(server.aclose)
        async with idle, halfway:
            assert await rest_of(idle) == b""
            await halfway.send(record[1000:])
            assert await rest_of(halfway) == b""
    assert sorted(array.size for array in seen) == [1] * 50 + [100_000]
    with pytest.raises(ConnectionRefusedError, match=str(server.port)):
        async with ingest.connect(port=server.port):
            pass


async def test_closing_ends_a_client_that_never_pauses():
    def flood():
        with socket.create_connection((LOOPBACK, server.port)) as sock, suppress(ConnectionError):
            while True:
                sock.sendall(npy(np.ones(20_000)) * 8)

    async def handler(reader, writer):
        async for _ in reader:
            await anyio.sleep(0.0005)
        ended.set()

    ended = anyio.Event()
    async with anyio.create_task_group() as tasks, ingest.serve(handler) as server:
        tasks.start_soon(anyio.to_thread.run_sync, flood)
        await until(lambda: server.stats().tensors > 10)
    assert ended.is_set()


@pytest.mark.parametrize("failing", [False, True])
async def test_handlers_that_never_end_are_cancelled(failing):
    began, ended = anyio.Event(), anyio.Event()

    async def handler(reader, writer):
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            ended.set()

    async with ingest.serve(handler, idle_timeout=None if failing else 0.05) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port):
            await began.wait()
            await server.__aexit__(None, KeyError() if failing else None, None)
            assert ended.is_set()


@every_way
async def test_cancelling_at_any_step_leaks_nothing(canceller, pool):
    psutil = pytest.importorskip("psutil")

    async def call():
        async with ingest.serve(echo, pool=pool) as server:
            async with ingest.connect(port=server.port, pool=pool) as (reader, writer):
                await writer.write(np.ones(100_000, np.uint8))
                await reader.read()

    await call()
    before = psutil.Process().num_fds()
    for step in canceller.steps():
        await canceller.cancels(step, call)
        assert psutil.Process().num_fds() <= before


async def test_a_stale_unix_socket_is_replaced_but_no_other_file(tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "s"))
    (tmp_path / "f").write_text("data")
    async with ingest.serve(echo, path=tmp_path / "s"):
        for name in "sf":
            with pytest.raises(OSError, match=os.strerror(errno.EADDRINUSE)):
                async with ingest.serve(echo, path=tmp_path / name):
                    pass
    assert os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"host": ""}, ValueError),
        ({"port": 70_000}, ValueError),
        ({"port": 1, "path": "s"}, ValueError),
        ({"ssl": True}, TypeError),
        ({"idle_timeout": float("nan")}, ValueError),
        ({"max_connections": 0}, ValueError),
        ({"max_buffered_bytes": 10, "limits": at.Limits(max_tensor_bytes=11)}, ValueError),
    ],
)
def test_wrong_arguments_are_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        ingest.serve(echo, **arguments)


async def test_small_replies_stay_whole_when_the_socket_is_full():
    arrays = [np.full(7001, number) for number in range(300)]
    written = []

    async def handler(reader, writer):
        for array in arrays:
            await writer.write(array)
            written.append(array)

    async with ingest.serve(handler) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await until(
                lambda: any(w.connection._sent_at == np.inf for w in server._connections.values())
            )
            assert len(written) < len(arrays)
            assert await rest_of(stream) == npy(*arrays)


async def test_a_handler_cannot_wait_for_itself_by_closing_the_server(caplog):
    async def handler(reader, writer):
        await server.aclose()

    async with ingest.serve(handler) as server, ingest.connect(port=server.port) as (reader, _):
        with pytest.raises(ConnectionAbortedError, match="RuntimeError"):
            await reader.read()
    assert "closing waits for the handlers" in caplog.text


async def test_leaving_by_an_error_does_not_wait_until_no_more_clients_connect():
    handled = []

    async def handler(reader, writer):
        handled.append(reader)

    with ExitStack() as clients, suppress(ZeroDivisionError):
        async with ingest.serve(handler) as server:
            await anyio.wait_all_tasks_blocked()
            for _ in range(100):
                client = clients.enter_context(socket.socket())
                client.setblocking(False)
                client.connect_ex((LOOPBACK, server.port))
            raise ZeroDivisionError
    assert len(handled) < 50
