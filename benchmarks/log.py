"""Durable rows from one producer beside a Valkey stream; a follower's delay; a log at scale.

Both servers are other processes, on Unix sockets, and sync before they acknowledge. A batch is one
message for us, and for Valkey one entry for each row, as its consumers read them. Valkey is also
raced with a whole batch packed into one entry.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import numpy as np

from asyncio_tensors import ingest

from .harness import OURS, Bench, helper

VALKEY = "Valkey, pipelined"
ROW = 256
PIPELINE_ROWS = 1000


async def _serve(folder: str, path: str) -> None:
    async with ingest.ShardWriter(folder) as sink, ingest.serve(ingest.store(sink), path=path):
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(sink.offset), flush=True)


async def _valkey(bench: Bench, stack: AsyncExitStack):
    if (program := shutil.which("valkey-server")) is None:
        print("valkey-server is not installed")
        return None
    import redis

    path = bench.folder / "valkey.sock"
    options = {"port": 0, "unixsocket": path, "appendonly": "yes", "appendfsync": "always"}
    options |= {"save": "", "auto-aof-rewrite-percentage": 0}
    command = [program, *(str(word) for k, v in options.items() for word in (f"--{k}", v))]
    server = subprocess.Popen(command, cwd=bench.folder, stdout=subprocess.DEVNULL)
    stack.enter_context(server)
    stack.callback(server.terminate)
    async with asyncio.timeout(30):
        while not path.exists():
            await asyncio.sleep(0.01)
    return stack.enter_context(redis.Redis(unix_socket_path=str(path)))


def _note_latency(bench: Bench, title: str, seconds: list[float], most: float | None = None):
    for rank, value in zip(("p50", "p99"), np.percentile(seconds, [50, 99]), strict=True):
        bench.note(f"{title}, {rank}", value * 1e3, " ms", most)


async def _throughput(bench: Bench, producer, client, stored) -> None:
    async def ours(batches: np.ndarray) -> int:
        before = await stored()
        for batch in batches:
            await producer.send({"x": batch})
        await producer.flush()
        return await stored() - before

    def theirs(entries: np.ndarray) -> int:
        before, step = client.xlen("rows"), PIPELINE_ROWS * ROW // entries[0].size
        for start in range(0, len(entries), step):
            pipeline = client.pipeline(transaction=False)
            for entry in entries[start : start + step]:
                pipeline.xadd("rows", {"x": entry.tobytes()})
            pipeline.execute()
        return (client.xlen("rows") - before) * entries[0].size // ROW

    rows = np.ones((100 * bench.scaled(200), ROW), np.float32)
    cases = [("1 to a batch", 1, rows, 1.5), ("100 to a batch", 100, rows, 5)]
    cases.append(("100 to a batch and to an entry", 100, rows.reshape(-1, 100, ROW), None))
    for title, size, entries, target in cases if client else cases[:2]:
        contenders = {OURS: partial(ours, rows.reshape(-1, size, ROW))}
        if client:
            contenders[VALKEY] = partial(theirs, entries)
        result = await bench.compare(
            f"{len(rows):,} durable rows of 1 KiB, {title}",
            contenders,
            check=lambda count: count == len(rows),
            nbytes=rows.nbytes,
            target=target,
            ticker=False,
        )
        if not client:
            bench.results.remove(result)


async def _latency(bench: Bench, producer, client, start: int) -> None:
    row, count = np.ones((1, ROW), np.float32), bench.scaled(500)
    ours, theirs, lags = [], [], []
    for _ in range(count):
        began = time.perf_counter()
        await producer.send({"x": row})
        await producer.flush()
        ours.append(time.perf_counter() - began)
        if client:
            began = time.perf_counter()
            client.xadd("rows", {"x": row.tobytes()})
            theirs.append(time.perf_counter() - began)
    _note_latency(bench, "One row, until it is acknowledged", ours)
    if client:
        _note_latency(bench, "The same for Valkey", theirs)
    async with ingest.follow(bench.folder / "log", start=start + count) as follower:
        for _ in range(count):
            seen = asyncio.ensure_future(anext(follower))
            await producer.send({"x": row})
            await producer.flush()
            began = time.perf_counter()
            await seen
            lags.append(time.perf_counter() - began)
    _note_latency(bench, "From an acknowledgement until a follower has the row", lags, 20)


async def _opening(bench: Bench) -> None:
    folder, count = bench.folder / "long", bench.scaled(10_000)
    async with ingest.ShardWriter(folder, max_shard_bytes=1) as sink:
        await asyncio.gather(*(sink({"id": np.array([each])}) for each in range(count)))
    began = time.perf_counter()
    async with ingest.ShardWriter(folder, retain_seconds=3600) as sink:
        assert sink.offset == count
    bench.note("Opening a log of 10,000 shards", time.perf_counter() - began, " s", 1)
    began = time.perf_counter()
    async with ingest.follow(folder, start=count * 3 // 4) as follower:
        await anext(follower)
    bench.note("A follower's first batch in it", (time.perf_counter() - began) * 1e3, " ms")


async def _names(bench: Bench) -> None:
    """Shards are small, so that the commits pay for many journals and their snapshots."""
    batch, commits, seconds = {"x": np.ones((1, ROW), np.float32)}, bench.scaled(5000), []
    for count in bench.scaled(10_000), bench.scaled(100_000):
        folder = bench.folder / f"names{len(seconds)}"
        async with ingest.ShardWriter(folder, max_shard_bytes=256 << 10) as sink:
            for start in range(0, count, 1000):
                names = map(str, range(start, start + 1000))
                await asyncio.gather(*(sink.append(batch, producer=n, sequence=0) for n in names))
            began = time.perf_counter()
            for number in range(1, commits + 1):
                await sink.append(batch, producer="0", sequence=number)
            seconds.append((time.perf_counter() - began) / commits)
    bench.note("A commit among 10,000 producers' names", seconds[0] * 1e3, " ms")
    bench.note("A commit among 100,000", seconds[1] * 1e3, " ms")


async def _workers(bench: Bench) -> None:
    async def send(path, name: str) -> None:
        async with ingest.Producer(path=path, name=name) as producer:
            for _ in range(each):
                await producer.send(batch)
                await producer.flush()

    batch, each = {"x": np.ones((1, ROW), np.float32)}, bench.scaled(200)
    for count in 1, 4:
        async with AsyncExitStack() as stack:
            paths = [bench.folder / f"{count}-{number}.sock" for number in range(count)]
            for path in paths:
                log = bench.folder / f"workers{count}"
                stored = await stack.enter_async_context(helper("log", log, path))
                await stored()
            began = time.perf_counter()
            await asyncio.gather(*(send(paths[n % count], str(n)) for n in range(16)))
            rate = 16 * each / (time.perf_counter() - began)
        title = f"16 producers that await each row, {count} worker{'s' * (count > 1)}"
        bench.note(title, rate, " rows/s")


async def run(bench: Bench) -> None:
    async with AsyncExitStack() as stack:
        path = bench.folder / "log.sock"
        stored = await stack.enter_async_context(helper("log", bench.folder / "log", path))
        await stored()
        client = await _valkey(bench, stack)
        producer = await stack.enter_async_context(ingest.Producer(path=path, name="bench"))
        await _throughput(bench, producer, client, stored)
        await _latency(bench, producer, client, await stored())
    await _opening(bench)
    await _names(bench)
    await _workers(bench)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
