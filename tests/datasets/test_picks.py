"""Picks, against slicing."""

import asyncio

import numpy as np
import pytest

from asyncio_tensors import TensorSpec
from asyncio_tensors._core import offsets_of
from asyncio_tensors._dataset.picks import fetch, picks
from asyncio_tensors._dataset.table import Column, File, Segment

FILE = File("never opened", None)
DATA = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)


class InPlace:
    async def offload(self, function, *arguments):
        return function(*arguments)


async def fill(ranges):
    assert [offset for offset, _ in ranges] == sorted(offset for offset, _ in ranges)
    for offset, view in ranges:
        view[:] = DATA[offset : offset + len(view)]


@pytest.mark.parametrize("how", ["fetched", "in blocks"])
@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_ranges_that_repeat_overlap_or_are_empty(seed, values, how):
    random = np.random.default_rng(seed)
    width = int(random.choice([1, 8, 3000]))
    stride = width if values else int(random.choice([1, width, width + 3000]))
    column = Column(TensorSpec("x", "u1", (width,)), [Segment(FILE, 77, stride, 100, first=5)])
    rows = random.integers(90, size=50) if seed % 3 else np.arange(50)
    counts = random.integers(10, size=50) if values else np.ones(50, int)
    parts = [DATA[77 + (5 + r) * stride :][: n * width] for r, n in zip(rows, counts, strict=True)]
    expected = [np.concatenate(parts[at : at + 7]) for at in range(0, 50, 7)]
    blocks = list(map(np.zeros_like, expected))
    [pick] = picks(column, rows, blocks, offsets_of(counts) if values else None)
    if how == "fetched":
        asyncio.run(fetch(InPlace(), [pick], fill))
    else:
        step = 5 * width // 2 + 1
        for start in range(0, pick.stop, step):
            pick.take(DATA[start : start + step].data, start)
    assert all(map(np.array_equal, blocks, expected))
