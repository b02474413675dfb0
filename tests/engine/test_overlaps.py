"""Outs that share memory are all found, in linear time, and regular views are told apart."""

from itertools import combinations, product

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import operand
from asyncio_tensors._engine import Overlaps, overlaps

from ..support.arrays import npy
from ..support.peers import on_one_loop

pytestmark = [pytest.mark.anyio, on_one_loop]


async def private(views):
    found = Overlaps({key: operand(view, "out") for key, view in enumerate(views)}, str)
    await found.find()
    return set(found.private)


@pytest.fixture
def comparisons(monkeypatch):
    made, compare = [], overlaps._share_memory
    monkeypatch.setattr(overlaps, "_share_memory", lambda *two: made.append(1) or compare(*two))
    return made


CUBE, TABLE = np.empty((6, 20, 30), "f4"), np.empty((12, 600), "f8")
RECORDS = np.empty(5, [(f"f{n}", ["u1", "f8", "3i2"][n % 3]) for n in range(300)])
APART = {
    "columns": list(TABLE.T),
    "columns backwards": list(TABLE[::-1].T),
    "columns of unlike steps": [TABLE[:: 2 + n % 2, n] for n in range(600)],
    "columns that begin in unlike rows": [TABLE[int(n < 300) :, n] for n in range(600)],
    "tiles": [TABLE[r : r + 3, c : c + 4].T for r in range(0, 12, 3) for c in range(0, 600, 4)],
    "rods": [CUBE[:, row, column] for row, column in product(range(20), range(30))],
    "planes": [CUBE[1:, 1:, column] for column in range(30)],
    "fields": [RECORDS[name] for name in RECORDS.dtype.names],
}


@pytest.mark.parametrize("views", APART.values(), ids=APART)
async def test_interleaved_views_are_told_apart_without_comparing_pairs(views, comparisons):
    assert (await private(views), comparisons) == (set(), [])
    assert await private([*views, views[7]]) == {7, len(views)}


async def test_every_overlap_of_random_views_is_found():
    rng, memory = np.random.default_rng(0), np.empty(1200, "u2")

    def view():
        shape = [(1200,), (30, 40), (40, 30), (6, 10, 20), (29, 41)][rng.integers(kinds)]
        whole = memory[-np.prod(shape) :].reshape(shape)
        steps = rng.choice([1, 1, 2, 3, -1], len(shape))
        cuts = [slice(low := rng.integers(size), low + rng.integers(1, 6)) for size in shape]
        return whole[*cuts][*(slice(None, None, step) for step in steps)]

    for _ in range(150):
        kinds, count = rng.integers(1, 6), rng.integers(2, 30)
        views = [view() for _ in range(count)]
        pairs = combinations(range(count), 2)
        sharing = {n for pair in pairs if np.shares_memory(*(views[n] for n in pair)) for n in pair}
        found = await private(views)
        assert found == sharing if count <= 16 else found >= sharing


async def test_many_tied_outs_are_not_compared_in_pairs(comparisons):
    out, sources = np.zeros(4), [npy(np.ones(4))] * 200
    await at.load_many(sources, out=[out] * 200)
    assert (out.tolist(), comparisons) == ([1] * 4, [])
    with pytest.raises(ValueError, match=r"out\[0\] shares memory with out\[1\], .*out\[8\], but"):
        await at.load_many([*sources, npy(np.zeros(4))], out=[out] * 201)
