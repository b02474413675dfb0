"""Many npy files of 4 KiB."""

import asyncio
import os

import numpy as np

import asyncio_tensors as at

from .harness import LIMIT, OURS, Bench, evict


def _bytes_only(paths: list[str]) -> list[bytes]:
    contents = []
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        contents.append(os.read(fd, 8192))
        os.close(fd)
    return contents


async def run(bench: Bench) -> None:
    rows = np.random.default_rng(0).random((bench.scaled(20_000), 1024), np.float32)
    paths = [str(bench.folder / f"{index}.npy") for index in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        np.save(path, row)
    os.sync()
    for state, before in (("cold", lambda: evict(paths)), ("warm", None)):
        await bench.compare(
            f"20,000 npy files of 4 KiB, {state}",
            {
                OURS: lambda: at.load_many(paths),
                "np.load loop": lambda: [np.load(path) for path in paths],
                LIMIT + "open, read, close loop": lambda: _bytes_only(paths),
            },
            check=lambda got: np.array_equal(got, rows),
            nbytes=rows.nbytes,
            target=4,
            before=before,
            rounds=None if before is None else 3,
        )

    shapes = [(side, 1024 // side + extra) for side in (1, 2, 4, 8, 16, 32) for extra in range(4)]
    mixed = [np.resize(row, shapes[n % len(shapes)]) for n, row in enumerate(rows[::2])]
    others = [str(bench.folder / f"mixed-{index}.npy") for index in range(len(mixed))]
    for path, array in zip(others, mixed, strict=True):
        np.save(path, array)
    await bench.compare(
        "10,000 npy files of 4 KiB in 24 shapes, warm",
        {OURS: lambda: at.load_many(others), "np.load loop": lambda: list(map(np.load, others))},
        check=lambda got: all(map(np.array_equal, got, mixed)) and len(got) == len(mixed),
        nbytes=sum(array.nbytes for array in mixed),
        target=10,
    )

    few = paths[:1000]

    async def one_by_one(load) -> list:
        return [await load(path) for path in few]

    async def gathered(load) -> list:
        return await asyncio.gather(*map(load, few))

    for title, target, way in (("one by one", 1.5, one_by_one), ("gathered", 5, gathered)):
        await bench.compare(
            f"1,000 loads of 4 KiB, awaited {title}",
            {
                OURS: lambda way=way: way(at.load),
                "to_thread(np.load)": lambda way=way: way(lambda p: asyncio.to_thread(np.load, p)),
            },
            check=lambda got: np.array_equal(got, rows[:1000]),
            target=target,
        )
