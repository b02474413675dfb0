"""`Producer` and `store`, over real connections."""

import errno
import socket
import ssl
from contextlib import asynccontextmanager
from functools import wraps

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest import _producer as producing

from ..docs.pages import PAGES, fences
from ..support.cancelling import every_way
from .tools import LOOPBACK, stored, until

pytestmark = pytest.mark.anyio


def rows(*ids):
    return {"id": np.array(ids, np.int64)}


@asynccontextmanager
async def storing(folder, token=None, **options):
    async with (
        ingest.ShardWriter(folder) as sink,
        ingest.serve(ingest.store(sink, token), drain_timeout=0.1, **options) as server,
    ):
        yield server.port


async def test_many_producers_are_stored_once_and_in_their_order(tmp_path):
    async def produce(number):
        async with ingest.Producer(LOOPBACK, port, name=f"p{number}", window_bytes=4000) as out:
            batch = {"who": np.array([number]), "id": np.zeros(1, np.int64)}
            for each in range(200):
                batch["id"][0] = each  # its arrays may be changed after `send`
                await out.send(batch)

    async with storing(tmp_path) as port, anyio.create_task_group() as tasks:
        for number in range(4):
            tasks.start_soon(produce, number)
    found = stored(tmp_path)
    assert [found["id"][found["who"] == n].tolist() for n in range(4)] == [[*range(200)]] * 4


async def test_any_column_and_size_gets_through(tmp_path):
    half = np.ones((2, 600_000), ml_dtypes.bfloat16)
    batch = {"half": half, "tokens": [np.arange(2), np.arange(0)], "label": ["名", ""]}
    async with storing(tmp_path) as port, ingest.Producer(LOOPBACK, port, name="p") as producer:
        for _ in range(3):
            await producer.send(batch)
    found = await at.load_dict(tmp_path)
    assert (found["half"].dtype, found["half"].shape) == (half.dtype, (6, 600_000))
    assert [row.tolist() for row in found["tokens"]] == [[0, 1], []] * 3
    assert found["label"].tolist() == ["名", ""] * 3


async def test_a_restarted_producer_learns_its_number_and_refuses_lower_ones(tmp_path):
    async with storing(tmp_path) as port:
        async with ingest.Producer(LOOPBACK, port, name="p") as producer:
            assert (producer.sequence, producer.acknowledged) == (0, None)
            await producer.send(rows(0))
            await producer.send(rows(1), sequence=10)
        async with ingest.Producer(LOOPBACK, port, name="p") as producer:
            assert producer.sequence == 11
            assert producer.acknowledged == 10
            for used_or_skipped in (10, 5):
                with pytest.raises(ValueError, match="expected a sequence of 11 or more"):
                    await producer.send(rows(9), sequence=used_or_skipped)
            await producer.send(rows(2))
            assert producer.acknowledged == 10
        assert producer.acknowledged == 11
    assert stored(tmp_path)["id"].tolist() == [0, 1, 2]


async def test_it_reconnects_to_a_server_that_comes_back(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as listener:
        producer = ingest.Producer(LOOPBACK, listener.getsockname()[1], name="p")
        async with storing(tmp_path, sock=listener):
            await producer.__aenter__()
            await producer.send(rows(0))
            await producer.flush()
        await producer.send(rows(1))
        async with storing(tmp_path, sock=listener):
            await producer.aclose()
    assert stored(tmp_path)["id"].tolist() == [0, 1]


@pytest.mark.parametrize("sender", ["client", "server"])
async def test_a_cut_in_a_batch_or_its_reply_loses_and_repeats_nothing(
    tmp_path, tensor_proxy, sender
):
    async with storing(tmp_path) as port:
        link = await tensor_proxy.to(LOOPBACK, port)
        async with ingest.Producer(LOOPBACK, link.port, name="p") as producer:
            for each, after in enumerate([0, 5, 40]):
                link.cut(after, sender=sender)
                await producer.send(rows(each))
                await producer.flush()
    assert (link.cuts, stored(tmp_path)["id"].tolist()) == (3, [0, 1, 2])


async def test_it_resends_after_the_disk_has_failed(tmp_path, replace_call):
    outcomes = [0, 0, -errno.EIO] * 3

    def sync(real, fd):
        return (outcomes and outcomes.pop(0)) or real(fd)

    async with storing(tmp_path) as port, ingest.Producer(LOOPBACK, port, name="p") as producer:
        replace_call("fdatasync", sync)
        for each in range(30):
            await producer.send(rows(each))
            if each % 3 == 0:
                await producer.flush()
    assert not outcomes
    assert stored(tmp_path)["id"].tolist() == list(range(30))


async def test_a_new_connection_fences_off_the_old_one(tmp_path):
    async def zombie():
        async with ingest.Producer(LOOPBACK, port, name="p") as old:
            async with ingest.Producer(LOOPBACK, port, name="p") as new:
                await new.send(rows(0))
            await old.send(rows(9))

    async with storing(tmp_path) as port:
        with pytest.raises(ingest.RefusedError, match="newer connection"):
            await zombie()
    assert stored(tmp_path)["id"].tolist() == [0]


async def test_a_refusal_that_send_has_raised_is_raised_by_flush_and_on_leaving(tmp_path):
    async with storing(tmp_path) as port:
        old = await ingest.Producer(LOOPBACK, port, name="p").__aenter__()
        async with ingest.Producer(LOOPBACK, port, name="p"):
            await until(lambda: old._task.done)
        for call in old.send(rows(0)), old.flush(), old.__aexit__(None, None, None):
            with pytest.raises(ingest.RefusedError, match="newer connection"):
                await call


async def test_a_server_that_answers_with_an_error_is_not_suspected_of_tls():
    async def failing(reader, writer):
        await reader.receive()
        raise RuntimeError("broken")

    async with ingest.serve(failing) as server:
        with pytest.raises(ConnectionError, match="no progress") as caught:
            await ingest.Producer(LOOPBACK, server.port, name="p", timeout=0.5).__aenter__()
    assert "TLS" not in str(caught.value)


def test_serve_refuses_a_handler_that_takes_no_reader_and_writer(tmp_path):
    async def one(message): ...

    async def three(reader, writer, more): ...

    for handler in ingest.ShardWriter(tmp_path), one, three:
        with pytest.raises(TypeError, match=r"a reader and a writer.*ingest\.store"):
            ingest.serve(handler)
    ingest.serve(wraps(three)(lambda reader, writer: three(reader, writer, 0)))


@pytest.mark.parametrize("batches", [1, 5], ids=["one batch", "joined batches"])
async def test_a_fenced_producer_cannot_take_its_name_back(tmp_path, tensor_proxy, batches):
    async with storing(tmp_path) as port:
        link = await tensor_proxy.to(LOOPBACK, port)
        old = await ingest.Producer(LOOPBACK, link.port, name="p").__aenter__()
        # It has not heard of the fencing, and finds its connection broken with batches in flight.
        link.stall()
        async with ingest.Producer(LOOPBACK, port, name="p") as new:
            await new.send(rows(0))
            await new.flush()
            for each in range(batches):
                await old.send(rows(100 + each))
            link.cut()
            link.resume()
            with pytest.raises(ingest.RefusedError, match="newer connection"):
                await old.aclose()
            await new.send(rows(1))
    assert stored(tmp_path)["id"].tolist() == [0, 1]


async def test_a_resumed_greeting_is_refused_after_its_successor_has_left(tmp_path):
    async def greet(**more):
        async with ingest.connect(LOOPBACK, port) as (replies, writer):
            await writer.send({}, metadata={"protocol": "1", "producer": "p", **more})
            return (await replies.receive()).metadata.get("refused")

    async with storing(tmp_path) as port:
        assert await greet(instance="old") is None
        async with ingest.Producer(LOOPBACK, port, name="p") as new:
            await new.send(rows(0))
        assert "newer connection" in await greet(instance="old", resumed="1")


async def test_a_number_that_it_never_sent_is_no_acknowledgement(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as listener:
        old = ingest.Producer(LOOPBACK, listener.getsockname()[1], name="p")
        async with storing(tmp_path, sock=listener):
            await old.__aenter__()
        await until(lambda: old._connection._socket.fileno() < 0)
        async with ingest.ShardWriter(tmp_path) as sink:
            await sink.append(rows(0), producer="p", sequence=0)
        await old.send(rows(9))
        async with storing(tmp_path, sock=listener):
            with pytest.raises(ingest.RefusedError, match="taken the name"):
                await old.aclose()


async def test_a_batch_that_a_default_does_not_fit_is_refused_not_retried(tmp_path):
    async with (
        ingest.ShardWriter(tmp_path, defaults={"id": 0.5}) as sink,
        ingest.serve(ingest.store(sink)) as server,
    ):
        producer = await ingest.Producer(LOOPBACK, server.port, name="p").__aenter__()
        await producer.send(rows(1))
        with pytest.raises(ingest.RefusedError, match="default of 'id' does not fit"):
            await producer.aclose()


async def test_an_old_connection_that_greets_late_does_not_fence_the_new_one(tmp_path):
    async with (
        storing(tmp_path) as port,
        ingest.connect(LOOPBACK, port) as (replies, old),
        ingest.Producer(LOOPBACK, port, name="p") as new,
    ):
        await old.send({}, metadata={"protocol": "1", "producer": "p"})
        assert "newer connection" in (await replies.receive()).metadata["refused"]
        await new.send(rows(0))
    assert stored(tmp_path)["id"].tolist() == [0]


async def test_a_refused_batch_is_named_and_nothing_after_it_is_stored(tmp_path):
    async def produce():
        async with ingest.Producer(LOOPBACK, port, name="p") as producer:
            for batch in (rows(0), rows(1), {"id": np.ones(1)}, {"id": np.ones(1)}, rows(4)):
                await producer.send(batch)

    async with storing(tmp_path) as port:
        with pytest.raises(ingest.RefusedError, match=r"batch 2 of producer 'p'.*float64"):
            await produce()
    assert stored(tmp_path)["id"].tolist() == [0, 1]


async def test_a_batch_past_the_servers_limit_is_refused_not_retried(tmp_path):
    async with storing(tmp_path, limits=at.Limits(max_tensor_bytes=1 << 20)) as port:
        producer = await ingest.Producer(LOOPBACK, port, name="p").__aenter__()
        await producer.send({"x": np.zeros((1, 1 << 20))})
        with pytest.raises(ingest.RefusedError, match=r"batch 0 .*max_tensor_bytes"):
            await producer.aclose()


async def test_a_token_and_tls(tmp_path, tls):
    async with storing(tmp_path, "secret", ssl=tls.server) as port:
        for token in (None, "wrong"):
            with pytest.raises(ingest.RefusedError, match="valid token"):
                await ingest.Producer(
                    LOOPBACK, port, name="p", token=token, ssl=tls.client
                ).__aenter__()
        distrusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with pytest.raises(ssl.SSLCertVerificationError):
            await ingest.Producer(LOOPBACK, port, name="p", ssl=distrusting).__aenter__()
        async with ingest.Producer(LOOPBACK, port, name="p", token="secret", ssl=tls.client) as out:
            await out.send(rows(1))
    assert stored(tmp_path)["id"].tolist() == [1]


@pytest.mark.parametrize("column", [np.zeros((1, 1000)), ["x" * 8000]], ids=["numbers", "text"])
async def test_a_silent_server_fills_the_window_and_then_times_out(column):
    async def silent(reader, writer):
        await reader.receive()
        await writer.send({"__sequence__": np.array(-1)})
        async for _ in reader.messages():
            pass

    async def produce():
        options = {"name": "p", "window_bytes": 25_000, "timeout": 0.5}
        async with ingest.Producer(LOOPBACK, server.port, **options) as producer:
            while True:
                await producer.send({"x": column})
                sent.append(producer.sequence)

    sent = []
    async with ingest.serve(silent) as server:
        with pytest.raises(ConnectionError, match="no progress"):
            await produce()
    assert sent == [1, 2, 3]


@pytest.mark.parametrize(
    ("late", "delivery", "survives"),
    [(0, None, False), (0, False, False), (0, True, True), (100, None, True)],
    ids=["silent", "delivered but unanswered", "a slow link", "a loop that is held up"],
)
async def test_what_counts_as_silence(monkeypatch, late, delivery, survives):
    class Clock:
        now, looks = 0.0, 0

        async def sleep(self, seconds):
            self.now, self.looks = self.now + seconds + late * (not self.looks), self.looks + 1
            if self.looks == (5 if late else 50):
                raise EOFError

    clock, producer = Clock(), ingest.Producer(LOOPBACK, 1, name="p", timeout=8)
    monkeypatch.setattr(producing, "monotonic", lambda: clock.now)
    monkeypatch.setattr(producing, "anyio", clock)
    producer._delivery = lambda: (0, False) if delivery is None else (clock.looks, delivery)
    with pytest.raises(EOFError if survives else TimeoutError):
        await producer._watch()
    assert survives or clock.now == 8


@every_way
async def test_a_cancelled_producer_leaves_a_prefix_of_its_batches(canceller, tmp_path):
    async def produce():
        async with ingest.Producer(LOOPBACK, port, name="p") as producer:
            await producer.send(rows(producer.sequence))

    async with storing(tmp_path) as port:
        for step in canceller.steps():
            await canceller.cancels(step, produce)
    ids = stored(tmp_path)["id"].tolist()
    assert ids == list(range(len(ids)))


async def test_the_manuals_client_needs_only_a_socket_and_safetensors(tmp_path):
    [page] = [page for page in PAGES if page.name == "log.md"]
    [code] = [text for _, text in fences(page) if "def produce(" in text]
    assert "asyncio_tensors" not in code
    exec(code, client := {})
    batches = [rows(each) for each in range(5)]
    async with storing(tmp_path, "secret") as port:
        for count in (3, 5, 5):
            arguments = (LOOPBACK, port), "p", batches[:count], "secret"
            await anyio.to_thread.run_sync(client["produce"], *arguments)
        with pytest.raises(ValueError, match="valid token"):
            await anyio.to_thread.run_sync(client["produce"], (LOOPBACK, port), "p", batches)
    assert stored(tmp_path)["id"].tolist() == list(range(5))
