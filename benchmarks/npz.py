"""A deflated npz file of 16 members, 256 MiB in all."""

import numpy as np

import asyncio_tensors as at

from .harness import MIB, OURS, Bench


async def run(bench: Bench) -> None:
    rng, size = np.random.default_rng(0), bench.scaled(16 * MIB)
    path = bench.folder / "members.npz"

    def numpy_load() -> dict:
        with np.load(path) as file:
            return dict(file)

    for title, target, make in (
        ("uint8 from 0 to 15", 3, lambda: rng.integers(0, 16, size, np.uint8)),
        ("random floats", 1.8, lambda: rng.random(size // 4, np.float32)),
    ):
        arrays = {f"m{index}": make() for index in range(16)}
        np.savez_compressed(path, **arrays)
        await bench.compare(
            f"Deflated npz, {title}",
            {OURS: lambda: at.load_dict(path), "np.load": numpy_load},
            check=lambda got, want=arrays: all(np.array_equal(got[k], want[k]) for k in want),
            nbytes=16 * size,
            target=target,
            rounds=5,
        )
