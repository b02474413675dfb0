"""Copies a Valkey or Redis stream into a log exactly once, though its consumer is stopped.

An entry's id is the sequence number, so the log itself says where to resume. It needs redis-py, and
starts the `valkey-server` that is on the path.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff

import asyncio_tensors as at
from asyncio_tensors import ingest

STREAM = "embeddings"
COUNTER_BITS = 20
"""An id is MILLISECONDS-COUNTER, and no server adds a million entries in a millisecond."""


def sequence_of(entry_id: bytes) -> int:
    milliseconds, counter = map(int, entry_id.split(b"-"))
    return milliseconds << COUNTER_BITS | counter


async def consume(broker: Redis, folder: Path, most_batches: int) -> None:
    async with ingest.ShardWriter(folder) as sink:
        last = await sink.last_sequence(STREAM) or 0
        for _ in range(most_batches):
            position = "{}-{}".format(*divmod(last, 1 << COUNTER_BITS))
            if not (entries := await broker.xrange(STREAM, f"({position}", count=100)):
                return
            rows = np.stack([np.frombuffer(fields[b"x"], np.float32) for _, fields in entries])
            last = sequence_of(entries[-1][0])
            await sink.append({"x": rows}, producer=STREAM, sequence=last)


async def main(socket: str, folder: Path) -> None:
    patient = {"retry": Retry(ConstantBackoff(0.05), 200), "retry_on_error": [OSError]}
    async with Redis(unix_socket_path=socket, **patient) as broker:  # the server is still starting
        for number in range(1000):
            await broker.xadd(STREAM, {"x": np.full(128, number, np.float32).tobytes()})
        await consume(broker, folder, most_batches=3)  # it stops, and remembers nothing
        await consume(broker, folder, most_batches=100)
    numbers = (await at.load_dict(folder))["x"][:, 0]
    print(f"{len(numbers):,} rows; each once, in order: {numbers.tolist() == [*range(1000)]}")


if __name__ == "__main__":
    program = shutil.which("valkey-server") or sys.exit("valkey-server is not installed")
    with tempfile.TemporaryDirectory() as root:
        socket = f"{root}/valkey.sock"
        command = [program, "--port", "0", "--unixsocket", socket, "--save", ""]
        with subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL) as server:
            try:
                asyncio.run(main(socket, Path(root, "log")))
            finally:
                server.terminate()
