"""Several writers share one log, and none that dies holds the others up."""

import asyncio
import errno
import fcntl
import os
import signal
import socket
from contextlib import AsyncExitStack

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log.head import File
from asyncio_tensors._log.lock import FileLock
from asyncio_tensors._log.writer import LogWriter
from asyncio_tensors._native import Chain

from .tools import LOOPBACK, batch_of, child, followed, ids_in, on_asyncio

pytestmark = [pytest.mark.anyio, on_asyncio]


@pytest.mark.parametrize("retain", [None, 6000])
async def test_offsets_and_duplicates_are_shared(tmp_path, retain):
    options = {"max_shard_bytes": 600, "retain_bytes": retain}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        sinks = [await enter(ingest.ShardWriter(tmp_path, **options)) for _ in range(3)]

        async def send_all(sink):
            return [await sink.append(batch_of(n), producer="p", sequence=n) for n in range(60)]

        idle = await enter(ingest.ShardWriter(tmp_path, **options))
        offsets = await asyncio.gather(*map(send_all, sinks))
        assert [[o for o in own if o is not None] for own in zip(*offsets, strict=True)] == [
            [n] for n in range(60)
        ]
        assert await idle.append(batch_of(59), producer="p", sequence=59) is None
        assert await idle.append(batch_of(60)) == 60
    found = await ids_in(tmp_path)
    assert (found == list(range(61))[-len(found) :], len(found) == 61) == (True, retain is None)


async def test_the_first_batch_of_any_writer_fixes_the_columns(tmp_path):
    async with ingest.ShardWriter(tmp_path) as one, ingest.ShardWriter(tmp_path) as other:
        await one(batch_of(0))
        with pytest.raises(ValueError, match="the log has the columns 'id'"):
            await other({"x": np.ones(2)})
        await other(batch_of(1))
    assert await ids_in(tmp_path) == [0, 1]


KILLED = """
import os, signal
from tests.support.system import replaced

async def append(folder, step, n):
    def counting(real, *arguments):
        nonlocal step
        if (step := step - 1) < 0:
            if not os.fork():  # a child that outlives it
                os.read(until, 1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    sink = await ingest.ShardWriter(folder).__aenter__()
    with replaced("pwritev", counting), replaced("fdatasync", counting):
        batch = {"id": np.array([n]), "tokens": [np.full(n % 4, n, "i4")]}
        await sink.append(batch, producer="p", sequence=n)
        await sink.aclose()

until, alive = os.pipe()
for line in sys.stdin:
    if not (pid := os.fork()):
        os.close(alive)
        asyncio.run(append(sys.argv[1], *map(int, line.split())))
        os._exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
"""


@pytest.mark.parametrize("new_shards", [False, True])
async def test_a_writer_that_is_killed_at_any_step_of_a_commit(tmp_path, new_shards):
    n = 0
    with child(KILLED, tmp_path) as process:
        async with ingest.ShardWriter(tmp_path) as sink:
            for step in range(100):
                await sink.append(batch_of(n), producer="p", sequence=n)
                if new_shards:
                    await sink._ask(lambda writer: writer.finish_shard())
                print(step, n + 1, file=process.stdin, flush=True)
                status = int(await asyncio.to_thread(process.stdout.readline))
                assert await sink.append(batch_of(n + 1), producer="p", sequence=n + 1) in (
                    None,
                    n + 1,
                )
                n += 2
                if not status:
                    break
                assert os.WTERMSIG(status) == signal.SIGKILL
    assert 8 < step < 99
    assert await ids_in(tmp_path) == await followed(tmp_path, n) == list(range(n))
    for path in tmp_path.glob("values/*"):
        assert path.read_bytes().endswith(np.load(path).tobytes())


async def test_no_row_is_acknowledged_into_a_folder_that_was_replaced(tmp_path):
    async with ingest.ShardWriter(folder := tmp_path / "log") as sink:
        await sink(batch_of(0))
        folder.rename(tmp_path / "moved")
        with pytest.raises(FileNotFoundError):
            await sink(batch_of(1))
        async with ingest.ShardWriter(folder):
            with pytest.raises(FileNotFoundError, match="another log"):
                await sink(batch_of(1))
    assert await ids_in(tmp_path / "moved") == [0]


async def test_a_shard_that_is_moved_away_is_followed_by_a_new_one(tmp_path):
    async with ingest.ShardWriter(folder := tmp_path / "log") as sink:
        await sink(batch_of(0))
        (folder / "00000000.rows.npy").rename(tmp_path / "moved")
        assert await sink.append(batch_of(1)) == 1
    assert await ids_in(folder, skip_unreadable=True) == [1]


async def test_a_server_that_closes_leaves_a_shared_socket_non_blocking(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as shared:
        async with (
            ingest.ShardWriter(tmp_path) as sink,
            ingest.serve(ingest.store(sink), sock=shared),
        ):
            pass
        assert not os.get_blocking(shared.fileno())  # or the next worker's accept would hang


async def test_a_wait_for_a_writer_that_is_suspended_can_be_cancelled(tmp_path, monkeypatch):
    loop, waits, real = asyncio.get_running_loop(), asyncio.Queue(), FileLock._wait

    def wait(self, file):
        loop.call_soon_threadsafe(waits.put_nowait, None)
        real(self, file)

    monkeypatch.setattr(FileLock, "_wait", wait)
    sink = await ingest.ShardWriter(tmp_path).__aenter__()
    await sink(batch_of(0))
    with (tmp_path / ".commit.lock").open() as suspended:
        fcntl.flock(suspended, fcntl.LOCK_EX)
        for step in ingest.ShardWriter(tmp_path).__aenter__, sink.aclose:
            task = asyncio.create_task(step())
            await waits.get()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
    async with ingest.ShardWriter(tmp_path) as sink:
        assert await sink.append(batch_of(1)) == 1


async def test_columns_and_defaults_whichever_writer_brings_them(tmp_path):
    x, w = {"x": np.arange(1)}, {"w": np.full(1, 2.0)}
    async with (
        ingest.ShardWriter(tmp_path / "a", defaults={"w": 1.5}) as alone,
        ingest.ShardWriter(tmp_path / "b") as old,
        ingest.ShardWriter(tmp_path / "b", defaults={"w": 1.5}) as new,
    ):
        for sink, batch in (alone, x), (alone, x), (old, x), (new, x), (old, x | w):
            await sink(batch)
    assert (await at.load(tmp_path / "a", "w")).tolist() == [1.5, 1.5]
    assert (await at.load(tmp_path / "b", "w")).tolist() == [1.5, 1.5, 2]


async def test_a_seal_whose_sync_fails_is_a_seal_to_its_writer_too(tmp_path, monkeypatch):
    def sync(self):
        if self.read().endswith(b"true}\n"):
            monkeypatch.undo()
            raise OSError(errno.ENOSPC, "full")

    async with ingest.ShardWriter(tmp_path) as a, ingest.ShardWriter(tmp_path) as b:
        await a(batch_of(0))
        monkeypatch.setattr(File, "sync", sync)
        monkeypatch.setattr(LogWriter, "_is_old", lambda *_: True)
        await a._ask(LogWriter.tidy)
        assert [await b.append(batch_of(1)), await a.append(batch_of(2))] == [1, 2]
    assert await ids_in(tmp_path) == [0, 1, 2]


async def test_reconnections_alone_do_not_grow_a_journal(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncio_tensors._log.writer._MOST_COMMITS", 3)
    async with ingest.ShardWriter(tmp_path) as sink, ingest.serve(ingest.store(sink)) as server:
        for _ in range(10):
            async with ingest.Producer(port=server.port, name="p"):
                pass
    [journal] = tmp_path.glob(".*.jsonl")
    assert len(journal.read_bytes().splitlines()) <= 5


async def test_a_commit_is_two_chains_and_holds_the_lock_throughout(
    tmp_path, monkeypatch, replace_call
):
    chains, locked, run = [], [], Chain.run

    def is_locked():
        with (tmp_path / ".commit.lock").open() as other:
            try:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def watched(real, *arguments):
        locked.append(is_locked())
        return real(*arguments)

    async with ingest.ShardWriter(tmp_path) as sink:
        await sink.append(batch_of(1), producer="p", sequence=0)
        monkeypatch.setattr(Chain, "run", lambda chain: chains.append(chain) or run(chain))
        for name in "pwritev", "fdatasync", "stat":
            replace_call(name, watched)
        await sink.append(batch_of(2), producer="p", sequence=1)
        assert (len(chains), set(locked), is_locked()) == (2, {True}, False)
        (tmp_path / ".commit.lock").unlink()
        with (tmp_path / ".commit.lock").open("a"):  # others now lock this one
            locked.clear()
            await sink.append(batch_of(3), producer="p", sequence=2)
        assert locked[0] is False  # the check that finds it out
        assert set(locked[1:]) == {True}
