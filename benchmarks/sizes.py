"""Files, across tensor sizes: readers and writers of npy records, and safetensors both ways.

Each point is 256 MiB of tensors, but at most 30,000 and at least one. Results are either all kept,
or dropped one by one. The latter lets both sides reuse warm memory, so the heap is not trimmed.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

import asyncio_tensors as at

from .harness import GIB, MIB, OURS, Bench, size_text

KIB = 1 << 10
SIZES = sorted([*(4**power for power in range(4, 16)), 128 * KIB])
"""Every power of four from 256 bytes to 1 GiB, and the size at which several targets begin."""
VARYING = {5 * KIB: 10, 150 * KIB: 2, 900 * KIB: 1.2}
"""The mean sizes of records whose lengths vary, and their targets."""
_MOST_TENSORS = 30_000
_TOTAL_BYTES = 256 * MIB


def count_of(bench: Bench, size: int) -> int:
    return bench.scaled(min(_MOST_TENSORS, _TOTAL_BYTES // size))


def points(bench: Bench) -> Iterator[tuple[int, int]]:
    """Each size, with the number of tensors."""
    for size in SIZES:
        if size <= GIB * bench.scale:
            yield size, count_of(bench, size)


def lengths_of(size: int, count: int, vary: bool) -> list[int]:
    """The numbers of float32 values. Those that vary lie evenly within half of `size`."""
    if not vary:
        return [size // 4] * count
    return np.random.default_rng(0).integers(size // 8, 3 * size // 8, count).tolist()


def arrays_of(size: int, count: int, vary: bool = False) -> list[np.ndarray]:
    """Each begins with its own number."""
    arrays = [np.ones(length, np.float32) for length in lengths_of(size, count, vary)]
    for number, array in enumerate(arrays):
        array[0] = number
    return arrays


def are_right(got: list, size: int, count: int, vary: bool = False) -> bool:
    """For the arrays, or for what `summary` gave of each."""
    summaries = [summary(each) if isinstance(each, np.ndarray) else each for each in got]
    lengths = lengths_of(size, count, vary)
    return summaries == [(number, 1, 4 * length) for number, length in enumerate(lengths)]


def summary(array: np.ndarray) -> tuple:
    return array[0], array[-1], array.nbytes


def _keep(array: np.ndarray) -> np.ndarray:
    return array


FATES = {"kept": _keep, "dropped": summary}


async def _read(path: Path, use) -> list:
    async with at.open_reader(path) as reader:
        return [use(array) async for _, array in reader]


def _np_read(path: Path, count: int, use) -> list:
    with open(path, "rb") as file:
        return [use(np.load(file)) for _ in range(count)]


async def _write(path: Path, arrays: list[np.ndarray]) -> Path:
    async with at.open_writer(path) as writer:
        for array in arrays:
            await writer.write(array)
    return path


def _np_write(path: Path, arrays: list[np.ndarray]) -> Path:
    with open(path, "wb") as file:
        for array in arrays:
            np.save(file, array)
    return path


async def _measure(bench: Bench, size: int, count: int) -> None:
    arrays, path = arrays_of(size, count), bench.folder / "data"
    named = {f"layer.{number}.weight": array for number, array in enumerate(arrays)}
    images = 128 * KIB <= size <= 4 * MIB

    async def compare(series: str, peer: str, ours, theirs, values, **options) -> None:
        await bench.compare(
            f"{series}, {count:,} x {size_text(size)}",
            {OURS: ours, peer: theirs},
            check=lambda got: are_right(values(got), size, count),
            nbytes=size * count,
            rounds=5,
            ticker=False,
            point=(series, size),
            **options,
        )

    remove = partial(path.unlink, missing_ok=True)
    await compare(
        "Writer",
        "np.save loop",
        partial(_write, path, arrays),
        partial(_np_write, path, arrays),
        lambda _: _np_read(path, count, summary),
        before=remove,
        target=0.9 if images else None,
    )
    for fate, use in FATES.items():
        await compare(
            f"Reader, {fate}",
            "np.load loop",
            partial(_read, path, use),
            partial(_np_read, path, count, use),
            list,
            target=1.2,
            trim=fate == "kept",
        )

    def in_order(got: dict) -> list:
        return [got[name] for name in named]

    ordinary = 1.0 if 16 * KIB <= size <= 128 * KIB else None
    await compare(
        "save",
        "safetensors.numpy",
        partial(at.save, path, named),
        partial(safetensors.numpy.save_file, named, path),
        lambda _: in_order(safetensors.numpy.load_file(path)),
        before=remove,
        target=0.6 if size == SIZES[0] else ordinary,
    )
    safetensors.numpy.save_file(named, path)
    for fate in FATES:  # what was dropped in the round before is still on the heap
        await compare(
            f"load_dict, {fate}",
            "safetensors.numpy",
            partial(at.load_dict, path),
            partial(safetensors.numpy.load_file, path),
            in_order,
            target=0.5 if size == SIZES[0] else ordinary,
            trim=fate == "kept",
        )


async def _measure_varying(bench: Bench, size: int, count: int) -> None:
    path = _np_write(bench.folder / "data", arrays_of(size, count, vary=True))
    await bench.compare(
        f"Reader, dropped, {count:,} of varying length, about {size_text(size)}",
        {
            OURS: partial(_read, path, summary),
            "np.load loop": partial(_np_read, path, count, summary),
        },
        check=partial(are_right, size=size, count=count, vary=True),
        nbytes=4 * sum(lengths_of(size, count, vary=True)),
        target=VARYING[size],
        rounds=5,
        ticker=False,
        trim=False,
    )


async def run(bench: Bench) -> None:
    for size, count in points(bench):
        await _measure(bench, size, count)
    for size in VARYING:
        await _measure_varying(bench, size, count_of(bench, size))
