"""What is particular to shared memory. test_transports.py has what all transports do."""

import fcntl
import gc
import os
import socket
import threading
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import anyio
import numpy as np
import pytest

from asyncio_tensors import ingest
from asyncio_tensors._io import inbox, outbox, receive_descriptors, segments
from asyncio_tensors._native import SharedMemory
from asyncio_tensors.ingest._tcp import local

from ..support.arrays import assert_all_same, assert_same, noise
from ..support.cancelling import every_way
from ..support.children import run_child
from ..support.links import delivered, linked, mapped_segments, on_linux, passed, segment_of
from .tools import child, echo, header_of, npy, stored, until

pytestmark = [pytest.mark.anyio, on_linux]
MIB = 1 << 20
LARGE = noise(MIB)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(outbox, "_PROOF", 0)


@pytest.fixture(autouse=True)
def nothing_is_left():
    gc.collect()
    before = mapped_segments()
    yield
    gc.collect()
    anyio.run(until, lambda: mapped_segments() <= before)


async def test_large_values_use_a_few_segments_again_and_small_ones_none(path):
    numbers = set()
    async with linked(path) as link:
        assert segment_of(await passed(link, noise(64 << 10))) is None
        for size in np.random.default_rng(0).integers(600_000, MIB, 40):
            for way in link, link.back:
                assert_same(got := await passed(way, LARGE[:size]), LARGE[:size])
                numbers.add(segment_of(got).number)
    assert len(numbers) <= 3


async def test_a_short_conversation_makes_no_segment(path):
    async with ingest.serve(echo, path=path), ingest.connect(path=path) as (reader, writer):
        for shared in False, False, True:
            await writer.write(LARGE)
            assert bool(segment_of((await reader.read())[1])) == shared == bool(mapped_segments())


async def test_an_idle_connection_gives_its_segments_back(path, monkeypatch):
    monkeypatch.setattr(segments, "IDLE_SECONDS", 0.02)
    async with linked(path) as link:
        idle = link.server._memory.standing
        for _ in range(2):
            for way in link.back, link:
                while not segment_of(kept := await passed(way, LARGE)):
                    pass
            await until(lambda: len(mapped_segments()) == 1)
            assert_same(kept, LARGE)
            del kept
            await until(lambda: not mapped_segments() and link.server._memory.standing == idle)


async def test_a_server_that_speaks_first_shares_too(path):
    async def feed(_, writer):
        for _ in range(5):
            await writer.write(LARGE)

    async with ingest.serve(feed, path=path), ingest.connect(path=path) as (reader, _):
        got = [array async for _, array in reader]
    assert_all_same(got, [LARGE] * 5)
    assert segment_of(got[-1])


@pytest.mark.parametrize("end", ["serving", "connecting"])
async def test_either_end_may_decline(path, end):
    async with linked(path, **{end: {"shared_memory": False}}) as link:
        for way in link, link.back:
            assert segment_of(await passed(way, LARGE)) is None
        assert not mapped_segments()


@pytest.mark.parametrize("doubter", [0, 1], ids=["the server", "the client"])
async def test_another_user_gets_the_plain_socket(path, monkeypatch, doubter):
    users = [os.geteuid() + (end == doubter) for end in range(2)]
    monkeypatch.setattr(local, "peer_user", lambda _: users.pop(0))
    async with linked(path) as link:
        for way in link, link.back:
            assert_same(await passed(way, LARGE), LARGE)
        assert not mapped_segments()


def test_the_peers_user_is_the_kernels_word():
    one, other = socket.socketpair()
    with one, other:
        assert local.peer_user(one) == os.geteuid()


async def test_peers_of_numpy_and_a_socket_get_only_npy(path):
    def client():
        with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rwb") as file:
            sock.connect(str(path))
            for _ in range(3):
                np.save(file, LARGE)
                file.flush()
                assert file.read(len(npy(LARGE))) == npy(LARGE)

    def server(listener):
        with listener.accept()[0] as sock, sock.makefile("rwb") as file:
            for _ in range(3):
                file.write(file.read(len(npy(LARGE))))
                file.flush()

    async with ingest.serve(echo, path=path):
        await anyio.to_thread.run_sync(client)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        (thread := threading.Thread(target=server, args=[listener])).start()
        async with ingest.connect(path=path) as (reader, writer):
            for _ in range(3):
                await writer.write(LARGE)
                assert_same((await reader.read())[1], LARGE)
            assert [item async for item in reader] == []
        thread.join()


async def test_a_receiver_that_keeps_everything_holds_a_bounded_number_of_segments(
    path, monkeypatch
):
    monkeypatch.setattr(inbox, "_LENT_BYTES", 6 * MIB)
    async with linked(path) as link:
        kept = [await passed(link, np.full(MIB, number, "u1")) for number in range(70)]
        assert 6 <= len(mapped_segments()) <= 14
        assert link.server.stats().buffered_bytes < 16 * MIB
        # Those that are kept for good make way, so that later results need no copy.
        for _ in range(20):
            later = await passed(link, LARGE)
            if segment_of(later):
                break
        assert segment_of(later)
    assert_all_same(kept, [np.full(MIB, number, "u1") for number in range(70)])


async def test_a_result_keeps_little_else_alive(path):
    tensors = {"label": np.arange(3), **{f"t{n}": noise(3 * MIB, seed=n) for n in range(4)}}
    async with linked(path) as link:
        await passed(link, noise(9 * MIB))
        message = await delivered(link, tensors)
    assert segment_of(message["label"]) is None
    for name in "t0", "t1", "t2", "t3":
        assert segment_of(message[name]).nbytes <= 5 * MIB
    kept = message["t2"][5:]
    del message
    await until(lambda: len(mapped_segments()) == 1)
    assert_same(kept, tensors["t2"][5:])


async def test_sizes_that_never_repeat_do_not_pile_up_segments(path, monkeypatch):
    monkeypatch.setattr(outbox, "_POOL_BYTES", 0)
    monkeypatch.setattr(outbox, "_POOL_LARGEST", 2)
    async with linked(path) as link:
        for size in [*range(1, 24, 2), 14, 9, 1]:
            assert_same(await passed(link, array := np.full(size * MIB, size, "u1")), array)
        await until(lambda: len(mapped_segments()) <= 4)


async def test_segments_past_the_servers_budget_are_refused_and_nothing_is_lost(path):
    async with linked(path, serving={"max_buffered_bytes": 8 * MIB}) as link:
        kept = [await passed(link, np.full(MIB, number, "u1")) for number in range(20)]
        assert link.server.stats().buffered_bytes <= 6 * MIB
        assert 1 <= sum(map(bool, map(segment_of, kept))) <= 4
    assert link.server.stats().buffered_bytes == 0
    assert_all_same(kept, [np.full(MIB, number, "u1") for number in range(20)])


async def test_the_socket_serves_if_no_segment_can_be_made(path, monkeypatch):
    def refuse(*_):
        raise OSError(12, "Cannot allocate memory")

    async with linked(path) as link:
        with monkeypatch.context() as patch:
            patch.setattr(SharedMemory, "create", refuse)
            assert_same(await passed(link, LARGE), LARGE)
        assert any([segment_of(await passed(link, LARGE)) for _ in range(40)])


async def test_a_reserved_array_is_the_receivers_memory(path):
    async with linked(path) as link:
        for number in range(6):
            async with link.writer.reserve(MIB, "u1") as array:
                array[:] = number
            got = (await link.reader.read())[1]
            assert segment_of(got).number == segment_of(array).number
            assert_same(got, np.full(MIB, number, "u1"))
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 9
        del got
        for _ in range(4):  # its segment is not used again while the sender has it
            await passed(link, LARGE)
        assert_same(array, np.full(MIB, 5, "u1"))


@pytest.mark.parametrize("keep", [lambda a: a[:], memoryview, np.from_dlpack])
@pytest.mark.parametrize("rebound", [False, True])
async def test_what_outlives_a_reserve_cannot_change_the_result(path, keep, rebound):
    async with linked(path) as link:
        async with link.writer.reserve(MIB, "u1") as array:
            alias, number = keep(array), segment_of(array).number
            array[:] = 1
            if rebound:  # as in `array = torch.from_numpy(array)`
                del array
        got = (await link.reader.read())[1]
        alias[0] = 2
        assert_same(got, np.ones(MIB, "u1"))
        assert (alias[0], alias[1]) == (2, 1)
        assert rebound or segment_of(got).number != number


def test_a_fork_gives_each_process_its_own_results(path):
    code = """
        from tests.support.links import linked, mapped_segments, passed, segment_of

        async def main():
            async with linked(sys.argv[1]) as link:
                kept = await passed(link, np.full(1 << 20, 1, "u1"))
                await passed(link, kept)
                assert segment_of(kept) and len(mapped_segments()) == 2
                async with link.writer.reserve(1 << 20, "u1") as reserved:
                    reserved[:] = 5
                    (wait, go), (hear, tell) = os.pipe(), os.pipe()
                    if not (pid := os.fork()):
                        kept[0] = reserved[0] = 2
                        os.write(tell, b".")
                        os.read(wait, 1)
                        os._exit(int((kept[1:] != 1).any() or (reserved[1:] != 5).any()))
                    os.read(hear, 1)
                assert kept[0] == 1 and ((await link.reader.read())[1] == 5).all()
                kept[1] = 3
                del kept, reserved
                for _ in range(5):
                    assert segment_of(await passed(link, np.full(1 << 20, 4, "u1")))
                os.write(go, b".")
                print(os.waitpid(pid, 0)[1])
                if not (pid := os.fork()):
                    os._exit(len(mapped_segments()) > 1)
                print(os.waitpid(pid, 0)[1])

        asyncio.run(main())
    """
    assert run_child(code, path).split() == ["0", "0"]


@asynccontextmanager
async def liar(path):
    """A client that makes the handshake by itself. Gives its socket and that for segments."""
    with ExitStack() as stack:
        sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        local.announce(sock)
        sock.connect(str(path))
        _, fds = await anyio.to_thread.run_sync(receive_descriptors, sock, 8, 2)
        yield sock, *[stack.enter_context(socket.socket(fileno=fd)) for fd in fds][:1]


def memfd(nbytes, seals=None):
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, os.sysconf("SC_PAGE_SIZE") + nbytes)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK if seals is None else seals)
    return fd


def record(nbytes, *parts):
    listed = b"".join([segments.PART.pack(*part) for part in parts])
    return segments.REFERENCE.pack(segments.MAGIC, len(parts)) + listed + header_of((nbytes,))


GOOD = record(MIB, (1, MIB))
LIES = {
    "it could shrink": (lambda: memfd(MIB, 0), GOOD, "sealed against shrinking"),
    "read-only": (lambda: memfd(MIB, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE), GOOD, "writable"),
    "no memory": (lambda: os.open(os.devnull, os.O_RDWR), GOOD, "found another file"),
    "vast": (lambda: memfd(1 << 40), GOOD, "of up to 268,435,456 bytes"),
    "past its end": (lambda: memfd(MIB // 2), GOOD, "1,048,576 bytes in a segment"),
    "past its end, later": (None, GOOD + record(MIB + 1, (1, MIB + 1)), "bytes in a segment"),
    "unknown": (None, record(MIB, (2, MIB)), "never sent"),
    "too few": (None, record(MIB, (1, MIB - 1)), "but 1,048,575 are in shared memory"),
    "no parts": (None, record(MIB), "but 0 are in shared memory"),
    "too many parts": (None, record(MIB, *[(1, 1)] * 33), "expected npy"),
    "in use": (None, GOOD + GOOD, "still in use"),
    "twice at once": (None, record(2 * MIB, (1, MIB), (1, MIB)), "still in use"),
    "cut in the reference": (None, GOOD[:20], "before the header"),
    "cut in the header": (None, GOOD[:50], "inside the npy header"),
}


@pytest.mark.parametrize(("make", "data", "reason"), LIES.values(), ids=LIES)
async def test_a_peer_that_lies_is_told_why_and_harms_nobody(path, make, data, reason):
    async def keep(reader, writer):
        for array in [array async for _, array in reader]:
            await writer.write(array)

    async with ingest.serve(keep, path=path) as server:
        async with liar(path) as (sock, channel):
            socket.send_fds(
                channel, [segments.NOTICE.pack(1)], [fd := make() if make else memfd(MIB)]
            )
            os.close(fd)
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            told = await anyio.to_thread.run_sync(sock.recv, 4096)
        assert told.startswith(b"ERROR ")
        assert reason in told.decode()
        async with ingest.connect(path=path) as (reader, writer):
            await writer.write(LARGE)
            await writer.aclose()
            assert_same((await reader.read())[1], LARGE)
    assert server.stats().buffered_bytes == 0


async def test_a_client_learns_that_its_server_was_killed_and_keeps_its_results(path):
    code = """
        async def handler(reader, writer):
            await reader.read()
            for _ in range(4):
                await writer.write(np.ones(1 << 20, "u1"))
            await reader.read()
            os.kill(os.getpid(), 9)

        async def main():
            async with ingest.serve(handler, path=sys.argv[1]):
                print(flush=True)
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with child(code, path) as process:
        await anyio.to_thread.run_sync(process.stdout.readline)
        with pytest.raises(ConnectionError):  # noqa: PT012
            async with ingest.connect(path=path) as (reader, writer):
                await writer.write(np.ones(3))
                kept = [(await reader.read())[1] for _ in range(4)]
                await writer.write(np.ones(3))
    assert segment_of(kept[-1])
    assert_all_same(kept, [np.ones(MIB, "u1")] * 4)


async def test_a_forked_child_does_not_hide_that_its_parent_was_killed(path):
    code = """
        async def handler(reader, writer):
            await reader.read()
            if not os.fork():
                os._exit(len(sys.stdin.read()))
            os.kill(os.getpid(), 9)

        async def main():
            async with ingest.serve(handler, path=sys.argv[1]):
                print(flush=True)
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with child(code, path) as process:
        await anyio.to_thread.run_sync(process.stdout.readline)
        with pytest.raises(ConnectionError):
            async with ingest.connect(path=path) as (_, writer):
                await writer.write(np.ones(3))
        await anyio.to_thread.run_sync(process.wait)
        async with linked(path) as link:
            assert_same(await passed(link, LARGE), LARGE)


async def test_a_client_that_leaves_at_once_ends_cleanly(path):
    got = []

    async def handler(reader, _):
        got.extend([array async for _, array in reader])

    async with ingest.serve(handler, path=path) as server:
        async with ingest.connect(path=path, drain_timeout=0) as (_, writer):
            await until(lambda: server.stats().active)
            await writer.write(np.ones(3))
    assert_all_same(got, [np.ones(3)])
    assert server.stats() == ingest.Stats(tensors=1, bytes=24)


async def test_closing_takes_what_a_finished_client_left_in_segments(path, at_once):
    got, closing = [], anyio.Event()

    async def handler(reader, writer):
        await writer.write(np.ones(1))
        await closing.wait()
        got.extend([array[0] async for _, array in reader])

    async with ingest.serve(handler, path=path):
        async with ingest.connect(path=path, drain_timeout=0) as (reader, writer):
            await reader.read()
            for number, size in enumerate([MIB, MIB, 40 * MIB]):
                await writer.write(np.full(size, number, "u1"))
            await writer.write(np.array([3]))
        closing.set()
    assert got == [0, 1, 2, 3]


async def test_a_write_that_a_closing_server_will_not_read_fails(path, at_once):
    ended, leave = anyio.Event(), anyio.Event()

    async def handler(reader, writer):
        await writer.write(np.ones(1))
        assert [item async for item in reader] == []
        ended.set()
        await leave.wait()

    async with ingest.serve(handler, path=path) as server, anyio.create_task_group() as tasks:
        with pytest.raises(ConnectionError):  # noqa: PT012
            async with ingest.connect(path=path, drain_timeout=0) as (reader, writer):
                await reader.read()
                async with writer.reserve(MIB, "u1"):
                    tasks.start_soon(server.aclose)
                    await ended.wait()
        leave.set()


async def test_more_reserves_at_once_than_there_are_segments(path, monkeypatch):
    for module in inbox, outbox:
        monkeypatch.setattr(module, "MOST_SEGMENTS", 4)

    async def write():
        async with AsyncExitStack() as stack:
            for number in range(9):
                (await stack.enter_async_context(link.writer.reserve(MIB, "u1")))[:] = number

    async with linked(path) as link, anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        for number in reversed(range(9)):
            assert_same((await link.reader.read())[1], np.full(MIB, number, "u1"))


async def test_a_servers_replies_are_within_its_budget(path):
    async with linked(path, serving={"max_buffered_bytes": 8 * MIB}, to_client=True) as link:
        idle = link.server.stats().buffered_bytes
        assert segment_of(await passed(link, LARGE))
        assert link.server.stats().buffered_bytes == idle + MIB
        assert segment_of(await passed(link, noise(5 * MIB))) is None
    assert link.server.stats().buffered_bytes == 0


async def test_a_client_that_never_reads_is_dropped(path, monkeypatch):
    monkeypatch.setattr(outbox, "_PATIENCE_SECONDS", 0.01)
    ended = anyio.Event()

    async def flood(reader, writer):
        await reader.read()
        with pytest.raises(TimeoutError):  # noqa: PT012
            while True:
                await writer.write(LARGE)
        ended.set()

    async with ingest.serve(flood, path=path, idle_timeout=0.1) as server:
        async with ingest.connect(path=path, drain_timeout=0) as (_, writer):
            await until(lambda: server.stats().active)
            await writer.write(LARGE)
            await ended.wait()


async def test_closing_a_writer_ends_its_wait_for_a_segment(path):
    async def flood():
        with pytest.raises(ValueError, match="closed"):  # noqa: PT012
            while True:
                await link.writer.write(noise(9 * MIB))

    async with linked(path) as link, anyio.create_task_group() as tasks:
        tasks.start_soon(flood)
        await until(lambda: link.writer._task is not None and link.writer._count > 1)
        await link.writer.aclose()


async def test_a_producer_shares_its_batches(path, tmp_path):
    rows = noise((8, 100_000), "<i4")
    async with (
        ingest.ShardWriter(tmp_path / "rows") as sink,
        ingest.serve(ingest.store(sink), path=path) as server,
        ingest.Producer(path=path, name="p") as producer,
    ):
        for row in rows:
            await producer.send({"x": row[None]})
        await producer.flush()
        claimed = [flow.inbox.claimed for flow in server._connections.values()]
    assert claimed == [6]
    assert_same(stored(tmp_path / "rows")["x"], rows)


@every_way
@pytest.mark.parametrize("how", ["write", "send", "reserve"])
async def test_a_cancelled_write_sends_all_or_nothing(path, canceller, pool, how):
    array = noise(3 * MIB)

    async def call():
        if how == "reserve":
            async with link.writer.reserve(array.shape, array.dtype) as lent:
                lent[:] = array
        else:
            await (link.writer.write(array) if how == "write" else link.writer.send({"a": array}))

    for step in canceller.steps():
        async with linked(path, serving={"pool": pool}, connecting={"pool": pool}) as link:
            cancelled = await canceller.cancels(step, call)
            await link.writer.write(np.arange(2))
            if not cancelled:
                take = link.reader.receive if how == "send" else link.reader.read
                assert_same((await take())["a" if how == "send" else 1], array)
            assert_same((await link.reader.read())[1], np.arange(2))


@every_way
async def test_a_cancelled_read_loses_nothing(path, canceller):
    async def read():
        got.append((await link.reader.read())[1])

    async with linked(path) as link:
        for step in canceller.steps():
            got = []
            await link.writer.write(array := noise(MIB + step * MIB // 2, seed=step))
            if await canceller.cancels(step, read):
                await read()
            assert_all_same(got, [array])
