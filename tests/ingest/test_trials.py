"""Servers in processes of their own: under a crowd, killed, and out of disk."""

import asyncio
import io
import itertools
import json
import os
import random
import signal
import socket
import struct
import sys
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from asyncio_tensors import ingest
from asyncio_tensors._runtime.free_threading import FREE_THREADED

from .tools import LOOPBACK, child, header_of, npy, stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use /proc, fork and rlimits")
MIB = 1 << 20
LATE = 32 * MIB if FREE_THREADED else 0  # there, memory is freed late

MEASURING = """
    import json
    def memory(field):
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))
"""

CROWDED = """
    async def main():
        seen, peak = [], 0

        async def handler(reader, writer):
            nonlocal peak
            async for _, array in reader:
                peak = max(peak, server.stats().buffered_bytes)
                number = int(array[0]) if array.min() == array.max() else -1
                seen.append(number)
                await asyncio.sleep(0.02)
                del array
                await writer.write(np.array(number))

        budget = int(sys.argv[1])
        async with ingest.serve(handler, max_buffered_bytes=budget, idle_timeout=600) as server:
            before = memory("VmRSS")
            print(server.port, flush=True)
            while server.stats().active < 1000:
                await asyncio.sleep(0.01)
            print(flush=True)
            await asyncio.to_thread(input)
        stats, growth = server.stats(), memory("VmHWM") - before
        counters = [stats.refusals, stats.failures, stats.buffered_bytes]
        print(json.dumps([seen, peak, growth, *counters]))
    asyncio.run(main())
"""


@pytest.fixture
def many_descriptors():
    import resource

    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2048:
        pytest.skip("too few descriptors are allowed")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_a_thousand_connections_with_a_tenth_bad(many_descriptors):
    budget, large = 192 * MIB, MIB // 4  # the good clients send five times the budget at once

    async def good(sock, number):
        loop, replies = asyncio.get_running_loop(), b""
        for part, size in enumerate([100, large, 5000]):
            await loop.sock_sendall(sock, npy(np.full(size, 3 * number + part, "i4")))
        sock.shutdown(socket.SHUT_WR)
        while piece := await loop.sock_recv(sock, 4096):
            replies += piece
        assert replies == npy(*(np.array(3 * number + part) for part in range(3)))

    async def bad(sock, number):
        kind = number // 10 % 3
        start = header_of((large,), "<i4") + bytes(30_000)
        sock.send(random.Random(number).randbytes(999) if kind == 0 else start)
        if kind == 1:  # cut off by a reset; the third kind stalls
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.close()

    async def crowd(sockets):
        await asyncio.gather(*((good if n % 10 else bad)(s, n) for n, s in enumerate(sockets)))

    with child(MEASURING + CROWDED, budget) as process:
        port, sockets = int(process.stdout.readline()), []
        try:
            for _ in range(1000):
                sockets.append(sock := socket.socket())
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
                sock.connect((LOOPBACK, port))
                sock.setblocking(False)
            process.stdout.readline()
            asyncio.run(crowd(sockets))
        finally:
            for sock in sockets:
                sock.close()
        report = json.loads(process.communicate("\n")[0])
    seen, peak, growth, refusals, failures, left = report
    assert sorted(seen) == [3 * n + part for n in range(1000) if n % 10 for part in range(3)]
    assert (refusals, failures, left) == (100, 0, 0)
    assert peak <= budget
    assert growth <= budget + LATE
    print(f"counted {peak / MIB:.0f} MiB, grew by {growth / MIB:.0f} MiB")


STORING = """
    import logging, resource
    logging.disable()

    async def main():
        specs = [at.TensorSpec("x", "i8", (300,)), at.TensorSpec("id", "i8", ())]

        async def handler(reader, writer):
            async for _, x in reader:
                await batcher.submit({"x": x, "id": x[:, 0]})
                await writer.write(x[0, 0])

        async with (
            ingest.ShardWriter(sys.argv[1], max_shard_bytes=1 << 20) as sink,
            ingest.Batcher(sink, specs, max_rows=32, max_delay=0) as batcher,
            ingest.serve(handler) as server,
        ):
            print(os.getpid(), server.port, flush=True)
            await asyncio.sleep(100)
"""

RESTARTING = """
    for _ in sys.stdin:  # forking spares each server the time that imports take
        if not os.fork():
            try:
                asyncio.run(main())
            finally:
                os._exit(1)
        os.wait()
        print(flush=True)
"""


@pytest.mark.slow
def test_fifty_kills_lose_no_acknowledged_row_and_show_no_partial_one(tmp_path):
    acknowledged, numbers, chance = [], itertools.count(1), random.Random(0)

    def client(port, goal, reached):
        with suppress(OSError, ValueError), socket.create_connection((LOOPBACK, port)) as sock:
            while True:
                sock.sendall(npy(np.full((3, 300), number := next(numbers))))
                reply = np.lib.format.read_array(io.BytesIO(sock.recv(136, socket.MSG_WAITALL)))
                acknowledged.append((number, int(reply)))
                if len(acknowledged) >= goal:
                    reached.set()

    with child(STORING + RESTARTING, tmp_path) as process:
        for _ in range(50):
            print(file=process.stdin, flush=True)
            pid, port = map(int, process.stdout.readline().split())
            arguments = (port, len(acknowledged) + chance.randint(1, 60), threading.Event())
            clients = [threading.Thread(target=client, args=arguments) for _ in range(8)]
            try:
                for thread in clients:
                    thread.start()
                assert arguments[2].wait(30)
                threading.Event().wait(chance.random() * 0.005)  # to any point of a commit
            finally:
                os.kill(pid, signal.SIGKILL)
            for thread in clients:
                thread.join()
            process.stdout.readline()
            rows = stored(tmp_path)  # before any recovery
            counts = Counter(rows["id"].tolist())
            assert (rows["x"] == rows["id"][:, None]).all()
            assert set(counts.values()) == {3}
            assert all(sent == reply and sent in counts for sent, reply in acknowledged)


def test_a_full_disk_is_reported_and_never_acknowledged(tmp_path):
    """A limit on file size makes the kernel take part of a write and refuse the rest."""
    limited = "    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
    acknowledged = []

    async def send(port, count):
        async with ingest.connect(port=port) as (reader, writer):
            for number in range(len(acknowledged), 100):
                await writer.write(np.full((count, 300), number))
                acknowledged.extend([int((await reader.read())[1])] * count)

    with child(STORING + limited + "    asyncio.run(main())", tmp_path) as process:
        port = int(process.stdout.readline().split()[1])
        for count, total in [(7, 35), (1, 41)]:  # what still fits is still taken
            with pytest.raises(ConnectionAbortedError, match="File too large"):
                asyncio.run(send(port, count))
            assert len(acknowledged) == total
    assert stored(tmp_path)["id"].tolist() == acknowledged


MEASURED = """
    import socket, uvicorn

    async def handler(tensors):
        return np.array([sum(int(a.sum()) for a in tensors.values()), memory("VmHWM")])

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(ingest.asgi_app(handler), log_level="error")).run([listener])
"""


@pytest.mark.parametrize("format", ["npy", "npz"])
@pytest.mark.slow
def test_a_64_mib_body_takes_little_more_than_its_size(format):
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("uvicorn")

    def peak(size):
        file = io.BytesIO()
        (np.save if format == "npy" else np.savez)(file, np.ones(size, "u1"))
        response = httpx.post(url, content=file.getvalue(), trust_env=False, timeout=60)
        reply = np.load(io.BytesIO(response.content))
        total, memory = reply if format == "npy" else reply["output"]
        assert total == size
        return memory

    with child(MEASURING + MEASURED) as process:
        url = f"http://{LOOPBACK}:{int(process.stdout.readline())}"
        before = [peak(1), peak(1)][1]
        assert 60 * MIB < peak(64 * MIB) - before < 1.2 * 64 * MIB + LATE
