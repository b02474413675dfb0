"""Saves 1 GiB to a new file. Ours is atomic; `np.save` writes in place."""

import os

import numpy as np

import asyncio_tensors as at

from .harness import GIB, LIMIT, OURS, Bench
from .limits import direct_write


async def run(bench: Bench) -> None:
    path = bench.folder / "saved.npy"
    array = np.random.default_rng(0).random(bench.scaled(GIB) // 4, np.float32)

    def numpy_synced() -> None:
        with path.open("wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())

    def clear() -> None:
        path.unlink(missing_ok=True)
        os.sync()

    plain = {OURS: lambda: at.save(path, array), "np.save": lambda: np.save(path, array)}
    synced = {OURS: lambda: at.save(path, array, durable=True), "np.save + fsync": numpy_synced}
    synced[LIMIT + "direct write"] = lambda: direct_write(path, array)
    for title, target, contenders in (("plain", 1.0, plain), ("durable", 1.4, synced)):
        await bench.compare(
            f"Save 1 GiB, {title}",
            contenders,
            check=lambda _: np.array_equal(np.load(path, mmap_mode="r"), array),
            nbytes=array.nbytes,
            target=target,
            before=clear,
        )
