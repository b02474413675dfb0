"""Rows by number, token windows, and the bytes that a shuffled epoch fetches over HTTP."""

import warnings

import numpy as np

import asyncio_tensors as at
from asyncio_tensors.testing._http import HttpServer

from .datasets import distinct_rows, make, ours
from .harness import GIB, MIB, OURS, Bench

LOOKUPS, CONTEXT = 100, 1024


async def _lookups(bench: Bench) -> None:
    make(path := bench.folder / "table.npy", rows := bench.scaled(GIB) // 3072, 3072)
    lookups = np.random.default_rng(0).integers(rows, size=(LOOKUPS, 1024))
    table = np.asarray(np.load(path, mmap_mode="r"))
    async with at.open_archive(path) as archive:

        async def by_region() -> list:
            return [(await archive.read("arr_0", region=ids))[:, -1].copy() for ids in lookups]

        await bench.compare(
            f"{LOOKUPS} lookups of 1,024 rows of 3 KiB, in an open archive",
            {OURS: by_region, "memmap indexing": lambda: [table[i][:, -1].copy() for i in lookups]},
            check=lambda got: np.array_equal(got, lookups),
            target=0.7,
        )


async def _windows(bench: Bench, size: int) -> None:
    """Each gives inputs and targets as int64. nanoGPT maps the file anew for each batch."""
    path, steps = bench.folder / "train.bin", bench.scaled(64_000) // size + 1
    np.resize(np.arange(1 << 16, dtype=np.uint16), bench.scaled(GIB) // 2).tofile(path)

    def follows(inputs: np.ndarray, targets: np.ndarray) -> bool:
        return inputs.shape == (size, CONTEXT) and targets[0, -1] == (inputs[0, -1] + 1) % 65_536

    def nanogpt() -> list:
        seen, generator = [], np.random.default_rng(0)
        for _ in range(steps):
            tokens = np.memmap(path, np.uint16, "r")
            starts = generator.integers(len(tokens) - CONTEXT, size=size).tolist()
            inputs, targets = (
                np.stack([tokens[i + k : i + k + CONTEXT].astype(np.int64) for i in starts])
                for k in (0, 1)
            )
            seen.append(follows(inputs, targets))
        return seen

    async def windows() -> list:
        seen, data = [], await at.Dataset.raw({path: [at.TensorSpec("tokens", "uint16", ())]})
        data = data.windows(CONTEXT + 1, stride=1)
        async with data.batches(size, shuffle=True, dtype={"tokens": "int64"}) as batches:
            while len(seen) < steps:
                tokens = (await anext(batches))["tokens"]
                seen.append(follows(tokens[:, :-1], tokens[:, 1:]))
        return seen

    await bench.compare(
        f"64,000 windows of 1,024 tokens, {size} to a batch",
        {OURS: windows, "stacked memmap slices": nanogpt},
        check=lambda seen: seen == [True] * steps,
        target=1.3,
        rounds=3,
    )


async def _fetched(bench: Bench) -> None:
    make(path := bench.folder / "remote.npy", rows := bench.scaled(64 * MIB) // 3072, 3072)
    cached = {"storage_options": {"cache_dir": bench.folder / "cache"}}
    for title, options, most in (("a cache", cached, 1.1), ("no cache", {}, None)):
        with HttpServer() as server, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert distinct_rows(rows, await ours(server.put("a.npy", path), 256, rows, **options))
            share = server.bytes_sent / path.stat().st_size
        bench.note(f"Fetched by a shuffled epoch over HTTP, {title}", share, "x the data", most)


async def run(bench: Bench) -> None:
    await _lookups(bench)
    for size in (12, 256):
        await _windows(bench, size)
    await _fetched(bench)
