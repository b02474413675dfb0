"""Async files and WebSockets as sources and targets."""

import asyncio
import io
import threading

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.endpoints import cut, iterate
from ..support.peers import on_one_loop, on_trio

pytestmark = pytest.mark.anyio

ARRAYS = {"a": noise(300_000, seed=1), "b": noise(300_000, seed=2)}


def npz():
    np.savez(file := io.BytesIO(), **ARRAYS)
    return file.getvalue()


class ThreadedFile:
    """As aiofiles makes them: a cancelled call goes on in its thread."""

    def __init__(self, file):
        self.file = file

    async def read(self, size):
        return await asyncio.to_thread(self.file.read, size)

    async def seek(self, *where):
        return await asyncio.to_thread(self.file.seek, *where)

    async def tell(self):
        return await asyncio.to_thread(self.file.tell)


async def through_one_file(file):
    await at.save(file, ARRAYS, durable=True)
    await file.seek(0)
    assert_all_same(await at.load_dict(file, format="npz"), ARRAYS)


async def test_anyios_files_can_seek_and_be_synced(tmp_path):
    async with await anyio.open_file(tmp_path / "a.npz", "w+b") as file:
        await through_one_file(file)


@on_trio
async def test_trios_files_can_seek_and_be_synced(tmp_path):
    import trio

    async with await trio.open_file(tmp_path / "a.npz", "w+b") as file:
        await through_one_file(file)


async def test_an_async_file_in_text_mode_is_refused(tmp_path):
    async with await anyio.open_file(tmp_path / "a", "w") as file:
        with pytest.raises(TypeError, match="text mode"):
            await at.save(file, ARRAYS)


@on_one_loop
async def test_any_async_file_that_can_seek_is_read_from_its_position():
    file = io.BytesIO(b"before" + npz())
    file.seek(6)
    assert_all_same(await at.load_dict(ThreadedFile(file)), ARRAYS)


@on_one_loop
async def test_an_async_file_that_cannot_seek_says_so():
    class Unseekable(io.BytesIO):
        def seek(self, *where):
            raise io.UnsupportedOperation

    with pytest.raises(io.UnsupportedOperation, match="cannot seek, which npz needs"):
        await at.load_dict(ThreadedFile(Unseekable(npz())))


@on_one_loop
async def test_a_cancelled_read_keeps_the_file_until_its_thread_is_done():
    entered, go, loop = asyncio.Event(), threading.Event(), asyncio.get_running_loop()
    reading, seeks_meanwhile = [], []

    class Slow(io.BytesIO):
        def seek(self, *where):
            seeks_meanwhile.extend(reading)
            return super().seek(*where)

        def read(self, size):
            if size == ARRAYS["a"].nbytes and not entered.is_set():
                reading.append(size)
                loop.call_soon_threadsafe(entered.set)
                go.wait()
                reading.clear()
            return super().read(size)

    async with at.open_archive(ThreadedFile(Slow(npz()))) as archive:
        first = asyncio.create_task(archive.read("a"))
        await entered.wait()
        first.cancel()
        await asyncio.wait([first])
        second = asyncio.create_task(archive.read("b"))
        await asyncio.wait([second], timeout=0.05)  # time for a seek that must not come
        go.set()
        assert_same(await second, ARRAYS["b"])
    assert not seeks_meanwhile


@on_one_loop
@pytest.mark.parametrize("wrap", [ThreadedFile, lambda file: file], ids=["async", "blocking"])
async def test_cancelled_reads_begin_no_call_on_the_file(wrap):
    armed, entered, go, calls = False, threading.Event(), threading.Event(), []

    class Held(io.BytesIO):
        def seek(self, *where):
            if armed:
                calls.append("seek")
                entered.set()
                go.wait()
            return super().seek(*where)

        def read(self, size):
            calls.extend(["read"] * armed)
            return super().read(size)

        read1 = read

    async with at.open_archive(wrap(Held(npz()))) as archive:
        armed = True
        reads = [asyncio.create_task(archive.read(name)) for name in "abab"]
        await asyncio.to_thread(entered.wait)
        await asyncio.wait(reads, timeout=0.05)  # time for the others to line up
        for read in reads:
            read.cancel()
        await asyncio.wait(reads)
        go.set()
        await asyncio.sleep(0.05)  # time for calls that must not come
    assert calls == ["seek"]


async def test_a_websocket_is_iterated_since_its_recv_takes_no_size():
    class WebSocket(iterate):
        async def recv(self, decode=None):
            message = await anext(self)
            return message.decode() if decode else message

    assert_same(await at.load(WebSocket(cut(npy(ARRAYS["a"]), 50_000))), ARRAYS["a"])
