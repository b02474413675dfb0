"""The clients of the busy service: connections that keep it at work, and a feed of records."""

import asyncio
import json
import socket
import sys
import time

import numpy as np

from asyncio_tensors import ingest

from .ingest_processes import npy

HOST = "127.0.0.1"
CONNECTIONS = 32
_REQUEST = b"GET /work HTTP/1.1\r\nHost: bench\r\n\r\n"
END = b"\r\n\r\ndone"


async def _feed(port: int, size: int, count: int) -> None:
    array = np.ones(size // 4, np.float32)
    async with ingest.connect(HOST, port) as (_, writer):
        for _ in range(count):
            await writer.write(array)


async def _flood(port: int, size: int, count: int, connections: int) -> None:
    """Ready-made bytes, so that the receiver is what is measured."""
    records = npy(np.ones(size // 4, np.float32)) * count

    async def send() -> None:
        with socket.create_connection((HOST, port)) as sock:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(sock, records)

    await asyncio.gather(*(send() for _ in range(connections)))


async def main(port: int) -> None:
    replies = 0

    async def client() -> None:
        nonlocal replies
        reader, writer = await asyncio.open_connection(HOST, port)
        while True:
            writer.write(_REQUEST)
            await reader.readuntil(END)
            replies += 1

    clients = [asyncio.create_task(client()) for _ in range(CONNECTIONS if port else 0)]
    while line := await asyncio.to_thread(sys.stdin.readline):
        if feed := json.loads(line):
            await (_feed if len(feed) == 3 else _flood)(*feed)
        for stopped in filter(asyncio.Task.done, clients):
            stopped.result()
        print(json.dumps([replies, time.perf_counter()]), flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
