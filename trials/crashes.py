"""Kills a log's server again and again under many producers, and checks every row.

Producers reach the server through a proxy that cuts connections, and are themselves abandoned and
restarted. A follower reads all the while.
"""

import asyncio
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

HOST = "127.0.0.1"


def add_options(options):
    options.add_argument("--kills", type=int, default=200)
    options.add_argument("--producers", type=int, default=16)
    options.add_argument("--seed", type=int, default=0)


async def _serve(folder, fd):
    async with (
        ingest.ShardWriter(folder, max_shard_bytes=64 << 10) as sink,
        ingest.serve(ingest.store(sink), sock=socket.socket(fileno=int(fd))),
    ):
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)


def batch(who, number):
    """It has two rows."""
    steps = np.array([2 * number, 2 * number + 1])
    return {"who": np.full(2, who), "step": steps, "tokens": [np.full(s % 5, s) for s in steps]}


class Trial:
    def __init__(self, folder, listener, producers, seed):
        self.folder, self.listener, self.choice = folder, listener, random.Random(seed)
        self.sent, self.followed = [0] * producers, []
        self.cuts = self.restarts = 0
        self.stopping = False

    async def start_server(self):
        fd = self.listener.fileno()
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__, self.folder, str(fd)),
            pass_fds=[fd],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        if not await server.stdout.readline():
            raise RuntimeError("the server could not open the log")
        return server

    async def relay(self, reader, writer):
        async def pump(source, target):
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    if cut := self.choice.random() < 0.01:
                        data = data[: self.choice.randrange(len(data))]
                    target.write(data)
                    await target.drain()
                    if cut:
                        self.cuts += 1
                        break
            target.close()

        back, onward = await asyncio.open_connection(*self.listener.getsockname())
        await asyncio.gather(pump(reader, onward), pump(back, writer))

    async def produce(self, who, port):
        while True:
            with suppress(InterruptedError):
                async with ingest.Producer(HOST, port, name=f"p{who}", window_bytes=8000) as out:
                    while not self.stopping:
                        await out.send(batch(who, out.sequence))
                        await asyncio.sleep(self.choice.random() * 0.01)
                        if self.choice.random() < 0.01:
                            self.restarts += 1
                            raise InterruptedError
                self.sent[who] = 2 * out.sequence
                return

    async def follow(self):
        async with ingest.follow(self.folder) as batches:
            async for _, rows in batches:
                self.followed += zip(rows["who"].tolist(), rows["step"].tolist(), strict=True)

    async def run(self, kills):
        async with await asyncio.start_server(self.relay, HOST, 0) as proxy:
            port, following = proxy.sockets[0].getsockname()[1], asyncio.create_task(self.follow())
            producing = asyncio.gather(*(self.produce(who, port) for who in range(len(self.sent))))
            for left in range(kills, -1, -1):
                server = await self.start_server()
                try:
                    self.stopping = not left
                    await (asyncio.sleep(self.choice.random() * 0.5) if left else producing)
                finally:
                    server.kill()
                    await server.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(30):
                    while len(self.followed) < sum(self.sent) and not following.done():
                        await asyncio.sleep(0.01)
            following.cancel()
            with suppress(asyncio.CancelledError):
                await following


def run(kills, producers, seed):
    with tempfile.TemporaryDirectory() as folder, socket.create_server((HOST, 0)) as listener:
        trial = Trial(folder, listener, producers, seed)
        asyncio.run(trial.run(kills))
        rows = at.sync.load_dict(folder)
        verified = subprocess.run([sys.executable, "-m", "asyncio_tensors", "verify", folder])
    who, step = rows["who"], rows["step"]
    print(f"{len(who):,} rows; {kills} kills, {trial.cuts} cuts, {trial.restarts} restarts")
    checks = {
        "a producer's rows are missing, repeated or out of order": all(
            np.array_equal(step[who == each], np.arange(n)) for each, n in enumerate(trial.sent)
        ),
        "tokens are wrong": np.array_equal(rows["tokens"].values, np.repeat(step, step % 5)),
        "the follower saw other rows": trial.followed == [*zip(who, step, strict=True)],
        "verify failed": not verified.returncode,
    }
    return [miss for miss, passed in checks.items() if not passed]


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
