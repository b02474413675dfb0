"""Servers on loopback: records over TCP, memory over HTTP, and durable acknowledgements."""

import asyncio
import io
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio
import anyio.abc
import numpy as np
from anyio.streams.buffered import BufferedByteReceiveStream

import asyncio_tensors as at
from asyncio_tensors import ingest

from .harness import LIMIT, MIB, OURS, Bench
from .ingest_processes import CLIENTS, HOST, npy


async def _process(*arguments: object) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"{__package__}.ingest_processes", *map(str, arguments)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    )


async def _ask(process: asyncio.subprocess.Process, question: object) -> object:
    process.stdin.write(f"{question}\n".encode())
    return json.loads(await process.stdout.readline())


async def _end(process: asyncio.subprocess.Process) -> None:
    process.stdin.close()
    await process.wait()


async def _receiving(bench: Bench, title: str, nbytes: int, count: int, target: float) -> None:
    """Another process sends ready-made bytes. The peers are told how long each record is."""
    size = len(npy(np.ones(nbytes // 4, np.float32)))
    sender = await _process("send", nbytes, count)

    async def ours() -> list:
        arrays, done = [], asyncio.Event()

        async def handler(reader: at.Reader, writer: at.Writer) -> None:
            arrays.extend([array async for _, array in reader])
            done.set()

        async with ingest.serve(handler) as server:
            await asyncio.gather(_ask(sender, server.port), done.wait())
        return arrays

    async def peer(receive: Callable[[socket.socket], Awaitable[list]]) -> list:
        with socket.create_server((HOST, 0)) as listener:
            listener.setblocking(False)
            sent = asyncio.create_task(_ask(sender, listener.getsockname()[1]))
            arrays = await receive((await asyncio.get_running_loop().sock_accept(listener))[0])
            await sent
        return arrays

    async def stream_reader(sock: socket.socket) -> list:
        reader, writer = await asyncio.open_connection(sock=sock, limit=MIB)
        arrays = [np.load(io.BytesIO(await reader.readexactly(size))) for _ in range(count)]
        writer.close()
        return arrays

    async def anyio_stream(sock: socket.socket) -> list:
        async with await anyio.abc.SocketStream.from_socket(sock) as stream:
            reader = BufferedByteReceiveStream(stream)
            return [np.load(io.BytesIO(await reader.receive_exactly(size))) for _ in range(count)]

    async def bare(sock: socket.socket) -> list:
        with sock:
            sock.setblocking(True)
            sock.recv_into(np.empty(size * count, np.uint8), 0, socket.MSG_WAITALL)
        return []

    try:
        await bench.compare(
            title,
            {
                OURS: ours,
                "StreamReader, np.load": partial(peer, stream_reader),
                "anyio, np.load": partial(peer, anyio_stream),
                LIMIT + "one blocking recv_into": partial(peer, bare),
            },
            check=lambda got: len(got) == count and all((a == 1).all() for a in got),
            nbytes=nbytes * count,
            target=target,
            rounds=5,
        )
    finally:
        await _end(sender)


async def _http_memory(bench: Bench) -> None:
    nbytes = bench.scaled(64 * MIB)
    print(f"\nOne HTTP body of {nbytes / MIB:.0f} MiB")
    for name, label in (("ours", ""), ("starlette", ", with `request.body()` and `np.load`")):
        server = await _process("http", name)
        try:
            growth = await _ask(server, nbytes)
        finally:
            await _end(server)
        title = f"Peak memory for a {nbytes / MIB:.0f} MiB HTTP body{label}"
        bench.note(title, growth / nbytes, " times its size", most=None if label else 1.2)


async def _durable(bench: Bench, *, tcp: bool) -> None:
    """Each client sends a row of 4 KiB, and the next once that is acknowledged.

    The clients are sockets of another process, or tasks of this one.
    """
    each, row = bench.scaled(40), np.ones(1024, np.float32)
    size, ack, numbers = len(npy(row)), np.array(1), itertools.count()
    clients = await _process("request", row.nbytes, each)
    latencies: dict[str, list] = {}

    def new_folder() -> Path:
        (folder := bench.folder / f"{tcp}-{next(numbers)}").mkdir()
        return folder

    async def from_tasks(store: Callable[[np.ndarray], Awaitable[object]]) -> list:
        times = []

        async def client() -> None:
            for _ in range(each):
                began = time.perf_counter()
                await store(row)
                times.append(time.perf_counter() - began)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return np.percentile(times, [50, 99]).tolist()

    async def ours() -> Path:
        async def handler(reader: at.Reader, writer: at.Writer) -> None:
            async for _, array in reader:
                await batcher.submit({"x": array})
                await writer.write(ack)

        specs = [at.TensorSpec("x", row.dtype, row.shape)]
        async with (
            ingest.ShardWriter(folder := new_folder()) as sink,
            ingest.Batcher(sink, specs, max_rows=CLIENTS, max_delay=0.001) as batcher,
            ingest.serve(handler) as server,
        ):
            load = (
                _ask(clients, server.port)
                if tcp
                else from_tasks(lambda x: batcher.submit({"x": x}))
            )
            latencies.setdefault(OURS, []).append(await load)
        return folder

    async def file_each(name: str, threads: bool | None) -> Path:
        folder, reply = new_folder(), npy(ack)
        entries = os.open(folder, os.O_RDONLY)

        def store(array: np.ndarray) -> None:
            with (folder / f"{next(numbers)}.npy").open("wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())
            os.fsync(entries)

        async def acknowledged(array: np.ndarray) -> None:
            if threads:
                await anyio.to_thread.run_sync(store, array)
            elif threads is not None:
                await asyncio.sleep(0)
                store(array)

        async def handler(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            for _ in range(each):
                array = np.load(io.BytesIO(await reader.readexactly(size)))
                await acknowledged(array)
                writer.write(reply)
            writer.close()

        async with await asyncio.start_server(handler, HOST, 0) as server:
            port = server.sockets[0].getsockname()[1]
            load = _ask(clients, port) if tcp else from_tasks(acknowledged)
            latencies.setdefault(name, []).append(await load)
        os.close(entries)
        return folder

    peers: dict = {"a synced file each, on threads": True, "a synced file each, on the loop": False}
    if tcp:
        peers[LIMIT + "streams, storing nothing"] = None
    source = f"{CLIENTS} {'sockets' if tcp else 'tasks'}"
    try:
        result = await bench.compare(
            f"{CLIENTS * each:,} durable rows from {source}",
            {OURS: ours, **{name: partial(file_each, name, how) for name, how in peers.items()}},
            check=lambda folder: (
                sum(np.load(path).nbytes for path in folder.glob("*.npy"))
                == CLIENTS * each * row.nbytes
            ),
            target=5,
            before=os.sync,
            rounds=3,
        )
    finally:
        await _end(clients)
    best = min((name for name in latencies if name.startswith("a synced")), key=result.median)
    for name, label in ((OURS, ""), (best, f", with {best}")):
        for share, seconds in zip((50, 99), np.median(latencies[name][1:], axis=0), strict=True):
            title = f"Latency of a durable row from {source}, p{share}{label}"
            bench.note(title, float(seconds) * 1e3, " ms")


async def run(bench: Bench) -> None:
    await _receiving(bench, "50,000 records of 1 KiB over TCP", 1024, bench.scaled(50_000), 10)
    await _receiving(bench, "32 records of 16 MiB over TCP", 16 * MIB, bench.scaled(32), 1.5)
    await _http_memory(bench)
    await _durable(bench, tcp=False)
    await _durable(bench, tcp=True)
