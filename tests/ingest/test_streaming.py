"""Records that come back to back are received by the core, which hands back whatever is unusual."""

import errno
import itertools
import random
import socket
import threading
from contextlib import contextmanager, suppress

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._reading.receiving import StreamPrefetch

from ..support.arrays import assert_all_same, noise, safetensors
from ..support.cancelling import every_way
from ..support.system import replaced
from .tools import LOOPBACK, npy, until

pytestmark = pytest.mark.anyio
USUAL = [
    np.array(7),
    noise((5, 3), ">i2").T,
    np.zeros((0, 2)),
    noise(40_000),
    noise((70, 999), "<f4"),
    noise(600_000),
]
UNUSUAL = [np.ones(2, [("a", "u1"), ("b", "f8")]), np.ones(30_000, [("a", "<f4", (3,))])]
FEED = [noise(n, seed=n) for n in (*range(1000, 1100), *range(70_000, 70_060))]


@pytest.fixture(autouse=True)
def takeovers(monkeypatch):
    """Each test must reach the core."""
    begin, began = StreamPrefetch.begin_between, []

    def noting(*arguments):
        began.append(begin(*arguments))
        return began[-1]

    monkeypatch.setattr(StreamPrefetch, "begin_between", noting)
    yield
    assert any(began)


@contextmanager
def sending(sock, data):
    def send():
        with suppress(OSError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    (thread := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        thread.join()
        sock.close()


@contextmanager
def fed(data):
    """A socket that gives `data`."""
    ours, theirs = socket.socketpair()
    with sending(theirs, data), ours:
        yield ours


@contextmanager
def sent_to(server, data):
    sock = socket.socket()
    sock.setblocking(False)
    sock.connect_ex((LOOPBACK, server.port))
    sock.setblocking(True)
    with sending(sock, data):
        yield


@pytest.mark.parametrize("seed", range(4))
async def test_any_records_are_read_in_any_way(seed):
    chance, seen, expected = random.Random(seed), [], []
    kinds = chance.choices(USUAL + UNUSUAL, [8] * len(USUAL) + [1] * len(UNUSUAL), k=60)
    arrays = FEED + [each for each in kinds for _ in range(chance.choice([1, 1, 3]))]
    with fed(npy(*arrays)) as sock:
        async with at.open_reader(sock, read_ahead=chance.choice([1 << 19, 1 << 24])) as reader:
            for number, array in enumerate(arrays):
                way = chance.choice(["out", "skip", "peek"] + ["read"] * 20)
                if way == "skip" and number > len(FEED):
                    await reader.skip()
                    continue
                if way == "peek" and number > len(FEED):
                    assert (await reader.peek()).shape == array.shape
                out = np.empty_like(array) if way == "out" and number > len(FEED) else None
                name, got = await reader.read(out)
                assert name == f"arr_{number}"
                assert got.flags.aligned
                assert got.flags.writeable
                seen.append(got)
                expected.append(array)
            assert [each async for each in reader] == []
    assert_all_same(seen, expected)


@pytest.mark.parametrize("options", [{"dtype": "f4"}, {"device": "cpu:0"}], ids=str)
@pytest.mark.parametrize("read_ahead", [1 << 19, 1 << 24, 1 << 64])
async def test_they_are_cast_and_uploaded(options, read_ahead):
    arrays = [*FEED, noise(400_000), noise(400_001), *FEED]
    with fed(npy(*arrays)) as sock:
        async with at.open_reader(sock, read_ahead=read_ahead, **options) as reader:
            got = [array async for _, array in reader]
    assert_all_same(got, [array.astype(options.get("dtype", "u1")) for array in arrays])


async def test_a_message_and_a_refused_record_come_in_their_turn():
    message, large = safetensors({"x": noise(5)}), noise(100_001)
    with fed(npy(*FEED) + message + npy(*FEED, large, *FEED)) as sock:
        async with at.open_reader(sock, limits=at.Limits(max_tensor_bytes=100_000)) as reader:
            assert_all_same([(await reader.read())[1] for _ in FEED], FEED)
            assert list(await reader.receive()) == ["x"]
            assert_all_same([(await reader.read())[1] for _ in FEED], FEED)
            with pytest.raises(at.LimitError):
                await reader.read()
            await reader.skip()
            assert_all_same([array async for _, array in reader], FEED)


@pytest.mark.parametrize("lost", [1, 69_000, 70_100])
async def test_a_stream_that_is_cut_short_gives_its_whole_records_first(lost):
    with fed(npy(*FEED)[:-lost]) as sock:
        async with at.open_reader(sock) as reader:
            assert_all_same([(await reader.read())[1] for _ in FEED[:-1]], FEED[:-1])
            with pytest.raises(at.TruncatedError):
                await reader.read()


async def test_a_reset_that_the_core_meets_is_no_clean_end():
    got, errors, calls = [], [], itertools.count()

    async def handler(reader, _):
        try:
            async for _, array in reader:
                got.append(array)
        except ConnectionError as error:
            errors.append(error)

    def reset_once(real, *arguments):
        return -errno.ECONNRESET if next(calls) == 2 else real(*arguments)

    async with ingest.serve(handler) as server:
        with replaced("readv", reset_once), sent_to(server, npy(*FEED * 3)):
            await until(lambda: errors and not server.stats().active)
    assert errors[0].errno == errno.ECONNRESET
    assert LOOPBACK in str(errors[0])
    assert_all_same(got, (FEED * 3)[: len(got)])


async def test_a_server_lends_the_room_and_gets_it_back():
    held, done = [], anyio.Event()

    async def handler(reader, _):
        for array in FEED * 2:
            assert (await reader.read())[1].shape == array.shape
            held.append(server.stats().buffered_bytes)
        done.set()

    async with ingest.serve(handler) as server:
        with sent_to(server, npy(*FEED * 4)):
            await done.wait()
            await until(lambda: not server.stats().active)
        assert server.stats().buffered_bytes == 0
    assert max(held) <= 36 << 20


@every_way
async def test_a_cancelled_read_loses_nothing(canceller):
    got = []

    async def read():
        got.append((await reader.read())[1])

    with replaced("readv", canceller.system_call), fed(npy(*FEED * 2)) as sock:
        async with at.open_reader(sock, read_ahead=1 << 19) as reader:
            for turn in itertools.count():
                if len(got) == 2 * len(FEED):
                    break
                await (canceller.cancels(turn % 3, read) if turn % 2 else read())
    assert_all_same(got, FEED * 2)


def test_a_blocking_reader_takes_them_too():
    with fed(npy(*FEED * 2)) as sock, at.sync.open_reader(sock) as reader:
        assert_all_same([array for _, array in reader], FEED * 2)


@pytest.mark.parametrize("options", [{}, {"dtype": "i2"}], ids=str)
async def test_reading_goes_on_while_the_consumer_is_away(options):
    ours, theirs = socket.socketpair()
    with ours, sending(theirs, npy(*FEED)):
        async with at.open_reader(ours, **options) as reader:
            await reader.read()
            await until(lambda: reader._ahead.ended)
            assert len([each async for each in reader]) == len(FEED) - 1


@pytest.mark.parametrize("options", [{}, {"dtype": "i2"}], ids=str)
async def test_a_reader_closes_after_its_pool(options):
    for _ in range(8):
        with fed(npy(*FEED * 4)) as sock:
            async with (
                at.ProactorPool() as pool,
                at.open_reader(sock, pool=pool, **options) as reader,
            ):
                for _ in range(110):
                    await reader.read()
                await pool.aclose()
        assert "closed" in repr(reader)


async def test_a_header_alone_keeps_no_loan():
    taken, arrays = [], [noise(1 << 20)] * 40

    async def handler(reader, _):
        async for _, array in reader:
            taken.append(array.nbytes)

    async with ingest.serve(handler) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await until(lambda: server.stats().active)
            share = server.stats().buffered_bytes
            await stream.send(npy(*arrays)[: -(1 << 20)])
            await until(lambda: len(taken) == 39 and server.stats().buffered_bytes == share)
            await stream.send(arrays[0].tobytes())
    assert len(taken) == 40
