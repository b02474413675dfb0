"""What the soak does. Each job checks its results, and may be cancelled at any point."""

import itertools
import os
import signal
import socket
import threading
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import anyio
import h5py
import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest, testing
from asyncio_tensors.testing._http import Behaviour

from .asgi import request

SUFFIXES = ("safetensors", "npz", "h5")
ROWS = (3, 500, 20_000, 150_000)
JOBS = []


def job(function):
    JOBS.append(function)
    return function


def same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), (list(found), list(expected))
        for name, array in expected.items():
            same(found[name], array)
    else:
        assert found.dtype == expected.dtype, (found.dtype, expected.dtype)
        assert np.array_equal(found, expected), "the values differ"


@contextmanager
def raises(*kinds):
    try:
        yield
    except kinds:
        return
    raise AssertionError(f"expected {kinds}, found no error")


class Stock:
    """What all jobs share: tensors, files of them, and a server of those files."""

    def __init__(self, folder, server, pool):
        generator, replies = np.random.default_rng(0), itertools.count()
        self.folder, self.server = folder, server
        self.devices = [
            None,
            None,
            at.get_device("pinned"),  # a cancelled job would leave CuPy importing for many rounds
            "cpu:0",
            "cpu:1",
            testing.SimulatedDevice(bytes_per_second=2e9),
        ]
        self.tables = {
            rows: {"x": generator.random((rows, 8), "f4"), "id": np.arange(rows)} for rows in ROWS
        }
        for rows, table in self.tables.items():
            at.sync.save(folder / f"{rows}.npy", table["x"], pool=pool)
            for suffix in SUFFIXES:
                at.sync.save(folder / f"{rows}.{suffix}", table, pool=pool)
            with h5py.File(folder / f"{rows}.hdf5", "w") as root:
                for name, array in table.items():
                    root.create_dataset(name, data=array, chunks=True, compression="lzf")
        for path in folder.iterdir():
            server.put(path.name, path)
            server.put(f"flaky/{path.name}", path)

        def script(request):
            flaky = request.name.startswith("flaky/") and not next(replies) % 3
            return Behaviour(cut_after=100) if flaky else None

        server.script = script


@dataclass
class Turn:
    """One run of a job, with an empty folder of its own."""

    stock: Stock
    pool: at.ProactorPool
    choice: Random
    folder: Path

    def __post_init__(self):
        self.rows = self.choice.choice(ROWS)
        self.table = self.stock.tables[self.rows]
        self.x = self.table["x"]
        self.array_file = self.stock.folder / f"{self.rows}.npy"
        self.table_file = self.array_file.with_suffix("." + self.choice.choice(SUFFIXES))
        self.device = self.choice.choice(self.stock.devices)
        self.to = {"device": self.device, "pool": self.pool}


@job
async def load_files(turn):
    same(await at.load_dict(turn.table_file, **turn.to), turn.table)
    for array in await at.load_many([turn.array_file] * 3, **turn.to):
        same(array, turn.x)


@job
async def load_into(turn):
    out = np.empty_like(turn.x)
    try:
        same(await at.load(turn.table_file, "x", out=out, **turn.to), turn.x)
    except anyio.get_cancelled_exc_class():
        out.fill(-1)
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.005)
        assert (out == -1).all(), "out was written after the call had returned"
        raise


@job
async def replace_file(turn):
    path, old = turn.folder / turn.table_file.name, {"old": np.arange(3)}
    options = {
        ".safetensors": turn.choice.choice([{"checksum": True}, {"max_shard_bytes": 1000}]),
        ".npz": {"compress": turn.rows < ROWS[-1]},
        ".h5": {},
    }[path.suffix]
    at.sync.save(path, old, pool=turn.pool, **options)
    new, saved = {name: await at.to_device(x, **turn.to) for name, x in turn.table.items()}, False
    try:
        await at.save(path, new, pool=turn.pool, **options)
        saved = True
    finally:
        found = at.sync.load_dict(path if path.exists() else turn.folder, pool=turn.pool)
        same(found, turn.table if saved or "x" in found else old)
        left = [each.name for each in turn.folder.glob(".*")]
        assert not left, f"temporary files are left: {left}"


@job
async def write_and_read_records(turn):
    path, rows = turn.folder / "records.npy", turn.x[:200]
    for append in False, True:
        async with at.open_writer(path, append=append, pool=turn.pool) as writer:
            for array in [turn.x] if append else rows:
                await writer.write(array)
    async with at.open_reader(path, **turn.to) as reader:
        same((await reader.read())[1], rows[0])
        same(await reader.read_stack(len(rows)), rows[1:])
        same({name: array async for name, array in reader}, {f"arr_{len(rows)}": turn.x})


@job
async def read_through_cancellations(turn):
    source = testing.FaultyStream(turn.array_file.read_bytes() * 2)
    async with at.open_reader(source, **turn.to) as reader:
        for _ in range(2):
            for patience in itertools.count():
                with anyio.move_on_after(0.001 * patience):
                    same((await reader.read())[1], turn.x)
                    break


@job
async def read_regions(turn):
    async def read(start):
        region = np.s_[start::7, 2:5]
        same(await archive.read("x", region=region, device=turn.device), turn.x[region])

    remote = turn.rows < ROWS[-1] and turn.choice.random() < 0.3
    source = turn.stock.server.url(turn.table_file.name) if remote else turn.table_file
    async with (
        at.open_archive(source, pool=turn.pool) as archive,
        anyio.create_task_group() as tasks,
    ):
        for start in range(3):
            tasks.start_soon(read, start)


@job
async def read_batches(turn):
    data = await at.Dataset.scan(turn.table_file, pool=turn.pool)
    seen = []
    async with data.batches(turn.rows // 3, shuffle=True, **turn.to) as batches:
        async for batch in batches:
            same(batch["x"], turn.x[batch["id"]])
            seen.append(batch["id"])
    same(np.sort(np.concatenate(seen)), turn.table["id"])


@job
async def copy_in_a_queue(turn):
    device = turn.stock.devices[-1]
    there, back = device.empty(turn.x.shape, turn.x.dtype), np.empty_like(turn.x)
    async with device.queue(pool=turn.pool) as queue:
        queue.copy(there, turn.x)
        await queue.copy(back, there)
    same(back, turn.x)


@job
async def download(turn):
    name = turn.choice.choice(["", "", "flaky/"]) + f"{turn.rows}.safetensors"
    same(await at.load_dict(turn.stock.server.url(name), **turn.to), turn.table)
    with raises(FileNotFoundError):
        await at.load(turn.stock.server.url("absent"), **turn.to)


@job
async def cross_a_socket(turn):
    async def send():
        await at.save(near, turn.table, pool=turn.pool)

    near, far = socket.socketpair()
    with near, far:
        async with anyio.create_task_group() as group:
            group.start_soon(send)
            same(await at.load_dict(far, **turn.to), turn.table)


@job
async def ingest_rows(turn):
    async def handler(reader, writer):
        async for _, rows in reader:
            await batcher.submit({"x": rows})
            await writer.write(rows)

    rows, specs = turn.x[:20_000], [at.TensorSpec("x", "f4", (8,))]
    async with (
        ingest.ShardWriter(turn.folder, pool=turn.pool) as sink,
        ingest.Batcher(sink, specs, max_rows=len(rows), max_delay=0.001, **turn.to) as batcher,
        ingest.serve(handler, pool=turn.pool) as server,
        ingest.connect("127.0.0.1", server.port, **turn.to) as (reader, writer),
    ):
        await writer.write(rows)
        same((await reader.read())[1], rows)
    same(np.load(turn.folder / "00000000.rows.npy")["x"], rows)


@job
async def post_to_an_app(turn):
    async def echo(tensors):
        return tensors

    app = ingest.asgi_app(echo, **turn.to)
    body = turn.array_file.with_suffix(turn.choice.choice([".npz", ".safetensors"])).read_bytes()
    _, reply = await request(app, "/", [body])
    same(await at.load_dict(reply, pool=turn.pool), turn.table)
    status, _ = await request(app, "/", [body[:-5]])
    assert (status, app.stats().buffered_bytes) == (400, 0)


@job
async def meet_faults(turn):
    data = turn.array_file.read_bytes()
    offset = turn.choice.randrange(10, len(data))
    with raises(at.TruncatedError):
        await at.load(testing.FaultyStream(data, cut_at=offset), **turn.to)
    with raises(ConnectionResetError):
        await at.load(testing.FaultyStream(data, error_at=offset), **turn.to)
    with raises(TimeoutError), anyio.fail_after(0.01):
        await at.load(testing.FaultyStream(data, stall_at=offset), **turn.to)
    with raises(OSError):
        await at.save("/dev/full", turn.x, pool=turn.pool)
    damaged = bytearray(turn.array_file.with_suffix(".npz").read_bytes())
    damaged[200] ^= 1
    (path := turn.folder / "damaged").write_bytes(damaged)
    with raises(at.ChecksumError):
        await at.load_dict(path, **turn.to)


@job
async def use_a_pool_of_its_own(turn):
    async with at.ProactorPool(staging_bytes=1 << 20) as pool:
        same(await at.load(turn.array_file, device=turn.device, pool=pool), turn.x)


def _under_a_signal(turn, handler, call):
    """Make a blocking call, on the running loop, with a real signal at some moment near it."""
    armed = [True]

    def handle(*_):
        if armed:
            armed.clear()
            handler()

    def send():
        go.acquire()
        time.sleep(10 ** turn.choice.uniform(-5, -2))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    old, go = signal.signal(signal.SIGUSR1, handle), threading.Lock()
    go.acquire()
    (sender := threading.Thread(target=send)).start()
    try:
        try:
            go.release()
            call()
        finally:
            armed.clear()
    except KeyboardInterrupt:
        pass
    sender.join()
    signal.signal(signal.SIGUSR1, old)


def _ctrl_c():
    raise KeyboardInterrupt


@job
async def press_ctrl_c(turn):
    out, path = np.empty_like(turn.x), turn.folder / turn.table_file.name
    _under_a_signal(turn, _ctrl_c, lambda: at.sync.load(turn.table_file, "x", out=out, **turn.to))
    out.fill(-1)
    _under_a_signal(turn, _ctrl_c, lambda: at.sync.save(path, turn.table, pool=turn.pool))
    assert (out == -1).all(), "out was written after the call had returned"
    with suppress(FileNotFoundError):
        same(await at.load_dict(path, **turn.to), turn.table)


@job
async def save_in_a_signal_handler(turn):
    path = turn.folder / turn.table_file.name
    _under_a_signal(
        turn,
        lambda: at.sync.save(path, turn.table, pool=turn.pool),
        lambda: same(at.sync.load_dict(turn.table_file, **turn.to), turn.table),
    )
    with suppress(FileNotFoundError):  # the signal came too late
        same(await at.load_dict(path, **turn.to), turn.table)


@job
async def block_the_running_loop(turn):
    with at.sync.open_reader(turn.stock.server.url(turn.table_file.name), **turn.to) as reader:
        same(dict(reader), turn.table)
    same(at.sync.load(turn.array_file, region=np.s_[::2], **turn.to), turn.x[::2])


class _SlowRanges:
    """It uses h5py itself, which would deadlock if the library held h5py's lock meanwhile."""

    def __init__(self, data):
        self.data, self.size = data, len(data)

    async def read_ranges(self, ranges):
        await anyio.sleep(0.0002)
        h5py.h5t.py_create(np.dtype("f4"))
        for offset, view in ranges:
            view[:] = self.data[offset : offset + len(view)]


@job
async def read_hdf5_from_a_slow_source(turn):
    source = _SlowRanges(turn.array_file.with_suffix(".hdf5").read_bytes())
    same(await at.load_dict(source, **turn.to), turn.table)


def _in_the_child(turn):
    signal.alarm(30)
    same(at.sync.load(turn.array_file, pool=turn.pool), turn.x)
    at.sync.save(turn.folder / "child.npz", turn.table, pool=turn.pool)


@job
async def fork(turn):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking a process that has threads
        child = os.fork()
    if not child:
        try:
            _in_the_child(turn)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    ended = 0
    try:
        while not ended:
            await anyio.sleep(0.005)
            ended, status = os.waitpid(child, os.WNOHANG)
    finally:
        if not ended:
            status = os.waitpid(child, 0)[1]
        assert not status, f"the child ended with {os.waitstatus_to_exitcode(status)}"
    same(await at.load_dict(turn.folder / "child.npz", **turn.to), turn.table)
