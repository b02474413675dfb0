"""One npy file of 1 GiB."""

import numpy as np

import asyncio_tensors as at

from .harness import GIB, LIMIT, OURS, Bench, evict
from .limits import parallel_read


async def run(bench: Bench) -> None:
    path = bench.folder / "large.npy"
    array = np.random.default_rng(0).random(bench.scaled(GIB) // 4, np.float32)
    np.save(path, array)
    evict([path])
    contenders = {
        OURS: lambda: at.load(path),
        "np.load": lambda: np.load(path),
        LIMIT + "parallel read": lambda: parallel_read(path),
    }
    for state, target, before in (("warm", 1.25, None), ("cold", 0.95, lambda: evict([path]))):
        await bench.compare(
            f"One npy file of 1 GiB, {state}",
            contenders,
            check=lambda got: np.array_equal(got, array),
            nbytes=array.nbytes,
            target=target,
            before=before,
        )
