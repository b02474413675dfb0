"""A log as a replay buffer: an actor appends transitions, while a learner samples them.

Retention keeps the newest megabyte. The two would usually be separate processes.
"""

import asyncio
import tempfile

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

TRUE_WEIGHTS = np.linspace(-1, 1, 32, dtype=np.float32)
STEPS, STEPS_PER_SCAN = 400, 10


async def act(sink: ingest.ShardWriter, rng: np.random.Generator) -> None:
    states = rng.standard_normal((500, 32), np.float32)
    await sink({"state": states, "reward": states @ TRUE_WEIGHTS})


async def keep_acting(sink: ingest.ShardWriter, rng: np.random.Generator) -> None:
    while True:
        await act(sink, rng)
        await asyncio.sleep(0.005)  # the environment takes its time


async def learn(folder: str) -> None:
    weights, step = np.zeros(32, np.float32), 0
    while step < STEPS:
        data = await at.Dataset.scan(folder)  # the rows that are there now
        try:
            # An epoch that has begun keeps its rows, though retention removes their files.
            async with data.batches(128, shuffle=True, seed=step, read_ahead=1 << 18) as batches:
                async for batch in batches:
                    errors = batch["state"] @ weights - batch["reward"]
                    weights -= 0.1 * batch["state"].T @ errors / len(errors)
                    if (step := step + 1) % STEPS_PER_SCAN == 0:
                        break
        except at.SourceChangedError:  # retention came between the scan and the epoch
            continue
    print(f"the last scan had {len(data):,} rows, from offset {data.first_offset:,}")
    print("the weights are learnt:", np.allclose(weights, TRUE_WEIGHTS, atol=1e-3))


async def main(folder: str) -> None:
    rng = np.random.default_rng(0)
    async with ingest.ShardWriter(folder, retain_bytes=1 << 20) as sink:
        for _ in range(20):  # fill the buffer first
            await act(sink, rng)
        async with asyncio.TaskGroup() as group:
            actor = group.create_task(keep_acting(sink, rng))
            await learn(folder)
            actor.cancel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
