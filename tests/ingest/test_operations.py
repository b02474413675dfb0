"""Clients that stall, leave or go on sending, and faults that are the server's own."""

import json
import select
import socket
from contextlib import ExitStack

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest import _bounds

from .test_asgi import INFER, SPECS, identity, post, rows, then_silence
from .tools import LOOPBACK, child, echo, header_of, npy, rest_of, until

pytestmark = pytest.mark.anyio
MIB = 1 << 20


async def test_a_small_tensor_does_not_queue_behind_stalled_clients():
    async with ingest.serve(echo, idle_timeout=None) as server:
        with ExitStack() as clients:
            for _ in range(12):
                client = clients.enter_context(socket.create_connection((LOOPBACK, server.port)))
                client.sendall(header_of((256 * MIB,)) + bytes(20_000))
            await until(lambda: server.stats().queue_depth == 9)
            async with ingest.connect(LOOPBACK, server.port) as (reader, writer):
                await writer.write(np.ones(100_000, "u1"))
                assert (await reader.read())[1].sum() == 100_000


async def test_a_small_request_does_not_queue_behind_stalled_ones():
    app = ingest.asgi_app(identity, idle_timeout=None)

    async def stall():
        await post(app, then_silence(header_of((255 * MIB,))), content_length=str(256 * MIB))

    async with anyio.create_task_group() as tasks:
        for _ in range(8):
            tasks.start_soon(stall)
        await until(lambda: app.stats().queue_depth == 5)
        assert (await post(app, npy(np.ones(100_000)))).status_code == 200
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("stalled", [4, 36, 300])
def test_stalled_clients_cost_about_one_timeout_in_all(stalled):
    """Three fit at once, and each is dropped when its allowance is spent."""
    now = 0
    for waiting in range(stalled - 2, 0, -3):
        allowance = _bounds.Allowance(_bounds.TimeoutPolicy(60, 16384))
        allowance.queued(now, lambda count=waiting: count)
        allowance.earn(MIB)
        now += allowance.left
    assert 60 <= now < 2 * 60
    allowance.queued(now)
    assert allowance.left == 60  # once nobody waits, it has all its time again


async def test_time_in_the_queue_counts_against_a_client_that_stalls(monkeypatch):
    forfeits, forfeit = [], _bounds.Allowance._forfeit
    monkeypatch.setattr(
        _bounds.Allowance, "_forfeit", lambda *a: forfeits.append(forfeit(*a)) or forfeits[-1]
    )
    async with ingest.serve(echo, idle_timeout=0.3, max_buffered_bytes=64 * MIB) as server:
        with ExitStack() as clients:
            for _ in range(4):
                client = clients.enter_context(socket.create_connection((LOOPBACK, server.port)))
                client.sendall(header_of((40 * MIB,)) + bytes(20_000))
            await until(lambda: server.stats().refusals == 4)
    assert max(forfeits) > 0


async def test_leaving_takes_a_backlog_that_hides_the_end_of_a_stream():
    arrays, taken = [np.full(2000, n) for n in range(700)], []

    async def handler(reader, writer):
        flow = reader._flow
        async for _, array in reader:
            taken.append(array)
            await until(lambda: flow.connection.draining)
            await until(lambda: len(taken) > 400 or flow.connection.available())

    def send():
        with socket.create_connection((LOOPBACK, server.port)) as sock:
            sock.sendall(npy(*arrays))

    async with anyio.create_task_group() as tasks, ingest.serve(handler) as server:
        tasks.start_soon(anyio.to_thread.run_sync, send)
        [flow] = await flows_of(server)
        await until(lambda: taken and flow.connection.available() > 50_000)
    assert len(taken) == len(arrays)


async def test_a_client_learns_that_its_server_was_killed_with_records_unhandled():
    code = """
        async def handler(reader, writer):
            [_ async for _ in reader]
            os.kill(os.getpid(), 9)

        async def main():
            async with ingest.serve(handler) as server:
                print(server.port, flush=True)
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with child(code) as process:
        port = int(await anyio.to_thread.run_sync(process.stdout.readline))
        with pytest.raises(ConnectionError):
            async with ingest.connect(port=port) as (_, writer):
                await writer.write(np.ones(3))


async def flows_of(server):
    await until(lambda: server._connections)
    return list(server._connections.values())


@pytest.mark.skipif(not hasattr(select, "POLLRDHUP"), reason="needs Linux")
async def test_leaving_takes_all_from_a_client_that_has_finished():
    arrays = [np.full(100, n) for n in range(20)]

    async def handler(reader, writer):
        [flow] = await flows_of(server)
        await until(lambda: flow.connection.draining)
        await anyio.wait_all_tasks_blocked()
        await echo(reader, writer)

    async with ingest.serve(handler) as server:
        stream = await anyio.connect_tcp(LOOPBACK, server.port)
        await stream.send(npy(*arrays))
        await stream.send_eof()
        [flow] = await flows_of(server)
        await until(flow.connection.peer_has_finished)
    async with stream:
        assert await rest_of(stream) == npy(*arrays)


async def call(app, body, *, gone=None, send=None, headers=()):
    """A request whose client leaves once `gone` is set."""
    messages, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        if messages:
            return messages.pop()
        await (gone or anyio.Event()).wait()
        return {"type": "http.disconnect"}

    async def keep(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/", "headers": headers}
    await app(scope, receive, send or keep)
    return sent[0]["status"] if sent else None


async def test_rows_that_wait_for_a_batch_are_dropped_when_their_client_goes():
    go_on, gone, stored = anyio.Event(), anyio.Event(), []

    async def sink(batch):
        await go_on.wait()
        stored.extend(batch["x"].tolist())

    specs = [at.TensorSpec("x", "i8", ())]
    async with ingest.Batcher(sink, specs, max_rows=1, max_delay=0) as batcher:
        app = ingest.asgi_app(batcher.submit, specs=specs)
        async with anyio.create_task_group() as tasks:
            for number in range(5):
                tasks.start_soon(lambda n: call(app, npy(np.array(n)), gone=gone), number)
                await until(lambda n=number: batcher.stats().queue_depth >= n)
                await anyio.wait_all_tasks_blocked()
            gone.set()
            await anyio.wait_all_tasks_blocked()
            go_on.set()
    assert stored == [0, 1, 2]


async def test_a_request_that_waits_for_memory_is_dropped_when_its_client_goes():
    go_on, gone, calls = anyio.Event(), anyio.Event(), []

    async def handler(tensors):
        calls.append(tensors)
        await go_on.wait()

    app = ingest.asgi_app(handler, max_buffered_bytes=10_000)
    async with anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(lambda: call(app, npy(np.ones(1000)), gone=gone))
        await until(lambda: app.stats().queue_depth and calls)
        gone.set()
        go_on.set()
    assert len(calls) == 1


async def test_an_error_from_send_is_a_client_that_left():
    async def send(_):
        raise OSError("closed")

    await call(app := ingest.asgi_app(identity), npy(np.ones(2)), send=send)
    assert (app.stats().failures, app.stats().refusals) == (0, 1)


async def test_a_broken_file_of_the_handlers_is_the_servers_fault(tmp_path):
    (path := tmp_path / "private.npy").write_bytes(npy(np.ones(9))[:-1])
    response = await post(ingest.asgi_app(lambda _: at.load(path)), npy(np.ones(2)))
    assert (response.status_code, response.json()) == (
        503,
        {"error": "the server failed: TruncatedError"},
    )
    async with ingest.serve(lambda *_: at.load(path)) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            assert await stream.receive() == b"ERROR the server failed: TruncatedError\n"


async def test_a_folder_of_other_columns_is_the_servers_fault(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        early = ingest.asgi_app(sink, specs=SPECS)
        await sink({"y": np.ones(2)})
        with pytest.raises(ValueError, match="has the columns 'y'"):
            ingest.asgi_app(sink, specs=SPECS)
        with pytest.raises(ValueError, match="has the columns 'y'"):
            await ingest.Batcher(sink, SPECS, max_rows=1, max_delay=0).__aenter__()
        assert (await post(early, npy(*rows(1).values()))).status_code == 503
        assert (await post(ingest.asgi_app(sink), npy(np.ones(2)))).status_code == 400
        sender, receiver = anyio.create_memory_object_stream(1)
        with sender, receiver:
            await sender.send({"type": "lifespan.startup"})
            await early({"type": "lifespan"}, receiver.receive, sender.send)
            assert (await receiver.receive())["type"] == "lifespan.startup.failed"


def request(datatype, data):
    entry = {"name": "x", "datatype": datatype, "shape": [len(data)], "data": data}
    return json.dumps({"inputs": [entry]}).encode()


async def test_a_reply_is_valid_json_or_an_error():
    response = await post(ingest.asgi_app(identity), request("FP32", [1, float("nan")]), INFER)
    assert response.status_code == 400
    assert "binary_data" in response.json()["error"]


@pytest.mark.parametrize("dtype", ["U3", "S4"])
async def test_bytes_fill_a_text_column_that_can_hold_them(dtype):
    async def handler(tensors):
        assert tensors["x"].dtype == dtype
        return tensors

    app = ingest.asgi_app(handler, specs=[at.TensorSpec("x", dtype, ())])
    response = await post(app, request("BYTES", ["né", "cat"]), INFER)
    assert response.json()["outputs"][0]["data"] == ["né", "cat"]
    response = await post(app, request("BYTES", ["horse"]), INFER)
    assert (response.status_code, "cannot hold" in response.text) == (400, True)


async def test_readiness_covers_the_handler_and_the_store_or_what_it_is_told(tmp_path):
    async def statuses():
        return [(await post(app, b"", "/v2/health/ready", "GET")).status_code for app in apps]

    sink = ingest.ShardWriter(tmp_path)
    batcher = ingest.Batcher(identity, [at.TensorSpec("x", "float32", ())], max_rows=1, max_delay=0)
    apps = [
        ingest.asgi_app(batcher.submit, store=sink),
        ingest.asgi_app(identity, store=sink),
        ingest.asgi_app(identity, ready=batcher.ready),
    ]
    async with batcher:
        async with sink:
            assert await statuses() == [200, 200, 200]
        assert await statuses() == [503, 503, 200]
    assert await statuses() == [503, 503, 503]


async def test_headers_in_any_case_head_and_statistics():
    app = ingest.asgi_app(identity, token="t")
    assert await call(app, npy(np.ones(2)), headers=[(b"Authorization", b"Bearer t")]) == 200
    response = await post(app, b"", "/v2/health/ready", "HEAD")
    assert (response.status_code, response.content) == (200, b"")
    response = await post(app, b"", "/v2/models/stats", "GET", authorization="Bearer t")
    assert response.status_code == 404


async def test_a_forked_child_keeps_no_port_and_leaves_its_parents_handles_alone(tmp_path):
    code = """
        async def main():
            async with ingest.serve(print) as server:
                if not (pid := os.fork()):
                    os.read(reading, 1)
                    os._exit(0)
            try:
                async with ingest.serve(print, port=server.port):
                    print("served again")
            finally:
                os.write(writing, b"x")
                os.waitpid(pid, 0)

        reading, writing = os.pipe()
        asyncio.run(main())
        with at.sync.open_writer(sys.argv[1]) as writer:
            writer.write(np.ones(3))
            sys.stdout.flush()
            if not (pid := os.fork()):
                sys.exit(0)
            print(os.waitpid(pid, 0)[1])
        print(np.load(sys.argv[1]).sum())
    """
    with child(code, tmp_path / "a.npy") as process:
        assert await anyio.to_thread.run_sync(process.stdout.read) == "served again\n0\n3.0\n"
