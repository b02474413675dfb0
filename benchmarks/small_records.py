"""One file of 200,000 npy records of 1 KiB."""

import numpy as np

import asyncio_tensors as at

from .harness import LIMIT, OURS, Bench, evict
from .limits import parallel_read


async def run(bench: Bench) -> None:
    rows = np.random.default_rng(0).random((bench.scaled(200_000), 256), np.float32)
    path = bench.folder / "records.npy"
    with path.open("wb") as file:
        for row in rows:
            np.save(file, row)
    evict([path])

    def numpy_loop() -> list:
        with path.open("rb") as file:
            return [np.load(file) for _ in range(len(rows))]

    async def each() -> list:
        async with at.open_reader(path) as reader:
            return [array async for _, array in reader]

    async def stacked() -> np.ndarray:
        async with at.open_reader(path) as reader:
            return await reader.read_stack(len(rows))

    for title, target, ours in (("one by one", 15, each), ("stacked", 80, stacked)):
        await bench.compare(
            f"200,000 records of 1 KiB, {title}",
            {
                OURS: ours,
                "np.load loop": numpy_loop,
                LIMIT + "parallel read": lambda: parallel_read(path),
            },
            check=lambda got: np.array_equal(got, rows),
            nbytes=rows.nbytes,
            target=target,
            rounds=3,
        )
