"""The caller's own objects as sources and targets."""

import io
import os
import socket
import threading

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import FaultyStream

from ..support.arrays import assert_all_same, assert_same, assert_same_bytes, noise, npy
from ..support.endpoints import (
    SEEKABLE,
    SEQUENTIAL,
    SOURCES,
    ForeignReader,
    ShortWriter,
    cut,
    iterate,
    source_of,
)
from ..support.peers import (
    PATIENCE,
    Feed,
    cancel_when,
    on_host_and_device,
    on_one_loop,
    on_trio,
    read_all,
)

pytestmark = pytest.mark.anyio

A = np.arange(6, dtype="f4").reshape(2, 3)
THREE = [A, np.array(7), np.array(["ab", "c"])]


@on_host_and_device
@pytest.mark.parametrize("kind", [*SEEKABLE, *SEQUENTIAL])
async def test_each_load_takes_one_record_and_leaves_the_stream_open(kind, device, tmp_path, pool):
    arrays = [A, noise(300_000), np.zeros(0), A.T, A.T]
    async with source_of(kind, [npy(*arrays)], tmp_path) as source:
        for array in arrays:
            assert_same(await at.load(source, device=device, pool=pool), array)
        with pytest.raises(at.EndOfTensors):
            await at.load(source, device=device, pool=pool)


@on_one_loop
@pytest.mark.parametrize("kind", ["BytesIO", "file", "raw file", "gzip", "pipe", "makefile"])
async def test_the_callers_own_reads_go_before_and_after_a_load(kind, tmp_path):
    async with source_of(kind, [b"before" + npy(A) + b"after"], tmp_path) as file:
        assert file.read(6) == b"before"
        assert_same(await at.load(file), A)
        assert file.read() == b"after"


async def test_the_callers_own_writes_go_before_and_after_a_save(tmp_path):
    with open(tmp_path / "a", "wb") as file:
        file.write(b"before")
        await at.save(file, A)
        file.write(b"after")
    assert (tmp_path / "a").read_bytes() == b"before" + npy(A) + b"after"


@on_one_loop
@pytest.mark.parametrize("kind", SOURCES)
async def test_a_source_of_no_bytes_is_no_empty_checkpoint(kind, tmp_path):
    for load in at.load, at.load_dict:
        async with source_of(kind, [], tmp_path) as source:
            with pytest.raises(at.EndOfTensors):
                await load(source)
    async with source_of(kind, [], tmp_path) as source, at.open_reader(source) as reader:
        assert await read_all(reader) == []


@on_host_and_device
async def test_records_through_a_pipe_a_byte_at_a_time(device, tmp_path, pool):
    async with source_of("raw pipe", cut(npy(*THREE), 1), tmp_path) as pipe:
        async with at.open_reader(pipe, device=device, pool=pool) as reader:
            assert_all_same(await read_all(reader), THREE)
    for missing in 1, 30, len(npy(THREE[2])) - 1:
        async with source_of("raw pipe", cut(npy(*THREE)[:-missing], 1), tmp_path) as pipe:
            async with at.open_reader(pipe, device=device, pool=pool) as reader:
                assert_all_same([(await reader.read())[1] for _ in range(2)], THREE[:2])
                with pytest.raises(at.TruncatedError):
                    await reader.read()


@on_host_and_device
async def test_sources_and_targets_that_move_seven_bytes_a_call(device, pool):
    array = noise(1001)
    for source in ForeignReader(cut(npy(array), 7)), FaultyStream(npy(array), max_read=7):
        assert_same(loaded := await at.load(source, device=device, pool=pool), array)
    await at.save(target := ShortWriter(7), loaded, pool=pool)
    assert target.data == npy(array)


async def test_an_async_target_that_takes_seven_bytes_a_call():
    target = ShortWriter(7)

    class Short:
        async def write(self, data):
            return target.write(data)

    await at.save(Short(), A)
    assert target.data == npy(A)


@on_trio
async def test_trios_own_streams_and_sockets():
    import trio

    array = noise(3 << 20)

    async def send(target, sock):
        with sock:
            await at.save(target, array)

    for wrap in trio.SocketStream, lambda sock: sock:
        ours, theirs = trio.socket.socketpair()
        async with trio.SocketStream(ours) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(send, wrap(theirs), theirs)
            received = b"".join([piece async for piece in stream])
        assert_same_bytes(received, npy(array))


async def test_anyio_streams_over_tcp():
    arrays = [A, noise(3 << 20), A]

    async def serve():
        async with await listener.listeners[0].accept() as stream, at.open_writer(stream) as writer:
            for array in arrays:
                await writer.write(array)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(anyio.abc.SocketAttribute.local_port)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(serve)
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            assert_same(await at.load(stream), A)
            async with at.open_reader(stream) as reader:
                assert_all_same(await read_all(reader), arrays[1:])


@pytest.mark.parametrize("timeout", [None, 0.0, 30.0])
async def test_a_socket_keeps_its_mode(timeout):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(timeout)
        theirs.sendall(npy(A))
        await at.save(ours, await at.load(ours))
        assert theirs.recv(1000) == npy(A)
        assert (ours.gettimeout(), os.get_blocking(ours.fileno())) == (timeout, timeout is None)


async def test_a_peer_that_has_gone_is_an_error_of_the_system():
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours, pytest.raises(ConnectionError):
        await at.save(ours, A)


async def test_a_producer_may_reuse_and_resize_one_buffer():
    arrays = [noise(size, seed=size) for size in (10, 3 << 20, 100_000, 10)]

    async def pieces():
        buffer = bytearray()
        for piece in cut(npy(*arrays), 1_500_000):
            buffer += piece
            yield buffer
            buffer.clear()

    async with at.open_reader(pieces()) as reader:
        assert_all_same(await read_all(reader), arrays)


@on_host_and_device
@pytest.mark.parametrize("size", [10, 100_000, 9 << 20])
async def test_a_bytearray_can_be_resized_as_soon_as_a_call_returns(size, device, pool):
    array = noise(size)
    buffer = bytearray(npy(array))
    results = []
    for call in at.load, at.load_dict, lambda source, **options: at.load_many([source], **options):
        results.append(await call(buffer, device=device, pool=pool))
        buffer.append(buffer.pop())
    await at.save(buffer, results[0], pool=pool)
    buffer.clear()
    assert_all_same([results[0], results[1]["arr_0"], results[2][0]], [array] * 3)


async def test_a_bytearray_can_be_resized_once_its_reader_or_writer_is_closed():
    buffer = bytearray(npy(A))
    async with at.open_reader(buffer) as reader:
        await reader.read()
    buffer += bytes(len(buffer))
    async with at.open_writer(buffer) as writer:
        await writer.write(A)
        await writer.write(A)
    buffer += b"more"
    assert buffer == npy(A, A) + b"more"


@pytest.mark.parametrize("size", [10, 1 << 20])
async def test_a_bytearray_can_grow_after_a_load_found_it_too_short(size):
    data = npy(array := noise(size))
    buffer = bytearray(data[:-1])
    with pytest.raises(at.TruncatedError):
        await at.load(buffer)
    buffer += data[-1:]
    assert_same(await at.load(buffer), array)


async def test_the_users_async_code_runs_on_the_callers_thread(pool):
    threads = set()

    class Spy(Feed):
        async def readinto(self, buffer):
            threads.add(threading.current_thread())
            return await super().readinto(buffer)

        async def write(self, *buffers):
            threads.add(threading.current_thread())

    spy = Spy(npy(noise(1 << 20), noise(1 << 20)), ended=True)
    await at.save(spy, await at.load(spy, device="cpu:0", pool=pool), pool=pool)
    async with at.open_reader(spy, pool=pool) as reader:
        await reader.read()
    assert threads == {threading.current_thread()}


async def test_a_foreign_read_that_blocks_is_abandoned_and_never_touches_out():
    entered, release, left = threading.Event(), threading.Event(), threading.Event()
    header = io.BytesIO(npy(out := np.zeros(200_000, "u1"))[:128])

    class Stuck:
        def readinto(self, buffer):
            if count := header.readinto(buffer):
                return count
            entered.set()
            release.wait(PATIENCE)
            buffer[:] = b"\xff" * len(buffer)
            left.set()
            return len(buffer)

    await cancel_when(entered.is_set, lambda: at.load(Stuck(), out=out))
    assert not left.is_set()
    release.set()
    assert left.wait(PATIENCE)
    assert not out.any()


async def test_a_foreign_write_that_blocks_is_abandoned_with_a_copy():
    entered, release, kept = threading.Event(), threading.Event(), []

    class Stuck:
        def write(self, data):
            kept.append(data)
            entered.set()
            release.wait(PATIENCE)

    array = np.zeros(1000, "u1")
    expected = npy(array)
    await cancel_when(entered.is_set, at.save, Stuck(), array)
    array[:] = 1
    release.set()
    assert b"".join(kept) == expected


@on_one_loop
@pytest.mark.parametrize("count", [-1, 10**9, None])
async def test_a_readable_that_miscounts_is_named(count):
    class Liar:
        async def readinto(self, buffer):
            return count

    with pytest.raises(ValueError, match="Liar"):
        await at.load(Liar())


@on_one_loop
async def test_what_is_no_source_or_target_is_refused(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        for given, says in [
            (3, "int"),
            (None, "None"),
            (io.StringIO(), "text"),
            (datagrams, "stream"),
        ]:
            with pytest.raises(TypeError, match=says):
                await at.load(given)
            with pytest.raises(TypeError, match=says):
                await at.save(given, A)
    with pytest.raises(TypeError, match="gave str"):
        await at.load(iterate(["text"]))
    with open(tmp_path / "a", "wb") as file, pytest.raises(io.UnsupportedOperation):
        await at.load(file)
    with open(tmp_path / "a", "rb") as file, pytest.raises(io.UnsupportedOperation):
        await at.save(file, A)
    with pytest.raises(io.UnsupportedOperation):
        await at.save(bytes(1000), A)
