"""Like records are read many at a time, on a guess. A wrong guess must never show."""

import io
import os

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._files import runs

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.cancelling import every_way
from ..support.endpoints import cut, source_of
from ..support.peers import on_host_and_device, on_one_loop, read_all

pytestmark = pytest.mark.anyio

SIZE = 140_000
KINDS = ["path", "bytes", "file", "socket", "pipe", "RangeReadable"]


def alike(count, size=SIZE, seed=0):
    return [noise(size, seed=seed + n) for n in range(count)]


BREAKS = {  # what follows a run
    "the same bytes in another dtype": lambda: [noise(SIZE, "i1")],
    "the same bytes in another shape": lambda: [noise((2, SIZE // 2))],
    "a shorter one": lambda: [noise(SIZE - 1)],
    "a longer one": lambda: [noise(3 * SIZE)],
    "empty and small ones": lambda: [noise(0), *alike(50, 10)],
    "a run in Fortran order": lambda: [noise((SIZE // 100, 100), seed=n).T for n in range(9)],
    # The header that was guessed is then found where it is expected, but inside these values.
    "one that holds such records": lambda: [
        np.frombuffer(bytes(SIZE) + npy(*alike(3, seed=99)), "u1")
    ],
}


@pytest.fixture
def guesses(monkeypatch):
    """For each guess, how many records it expected and how many it found."""
    made, read = [], runs._Guess.read

    async def spy(guess, cursor):
        found = await read(guess, cursor)
        made.append((guess.count, sum(run.count for run in found)))
        return found

    monkeypatch.setattr(runs._Guess, "read", spy)
    return made


@on_one_loop
@on_host_and_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", BREAKS)
async def test_a_run_that_is_broken_anywhere(change, kind, device, guesses, tmp_path, pool):
    arrays = [array for n in (1, 2, 6, 21) for array in alike(n, seed=n) + BREAKS[change]()]
    arrays += alike(30)
    async with source_of(kind, [npy(*arrays)], tmp_path) as source:
        async with at.open_reader(source, device=device, pool=pool) as reader:
            found = {name: array async for name, array in reader}
    assert_all_same(found, {f"arr_{n}": array for n, array in enumerate(arrays)})
    assert all(array.flags.aligned and array.flags.writeable for array in found.values())
    if kind == "path":
        assert any(found < expected for expected, found in guesses)


@on_one_loop
async def test_a_file_of_like_records_takes_few_system_calls(tmp_path, monkeypatch):
    (path := tmp_path / "a.npy").write_bytes(npy(*(arrays := alike(200))))
    calls, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: (calls.append(None), preadv(*args))[1])
    async with at.open_reader(path, read_ahead=64 << 20) as reader:
        assert_all_same(await read_all(reader), arrays)
    assert 0 < len(calls) < 50


@on_one_loop
@pytest.mark.parametrize("kind", ["path", "socket"])
@pytest.mark.parametrize("missing", [1, SIZE, SIZE + 100])
async def test_a_run_that_is_cut_short_gives_all_its_whole_records(kind, missing, tmp_path):
    arrays = alike(30)
    async with source_of(kind, cut(npy(*arrays)[:-missing], 1 << 20), tmp_path) as source:
        async with at.open_reader(source) as reader:
            for array in arrays[:-1]:
                assert_same((await reader.read())[1], array)
            with pytest.raises(at.TruncatedError):
                await reader.read()


@on_one_loop
@pytest.mark.parametrize("taken", [1, 4, 11, 29])
async def test_a_file_is_left_at_the_first_record_that_was_not_handed_out(taken, tmp_path):
    (path := tmp_path / "a.npy").write_bytes(npy(*(arrays := alike(30))))
    with path.open("rb") as file:
        async with at.open_reader(file) as reader:
            for _ in range(taken):
                await reader.read()
        assert_same(np.load(file), arrays[taken])


@on_one_loop
@on_host_and_device
@pytest.mark.parametrize("seed", range(4))
async def test_every_way_of_taking_records_in_any_order(seed, device, tmp_path, pool):
    rng = np.random.default_rng(seed)
    arrays = alike(40) + alike(25, SIZE + 64, seed=40) + alike(40, seed=80)
    (path := tmp_path / "a.npy").write_bytes(npy(*arrays))
    async with at.open_reader(path, device=device, read_ahead=4 << 20, pool=pool) as reader:
        while arrays:
            match rng.integers(8):
                case 0:
                    await reader.skip()
                    del arrays[0]
                case 1:
                    assert (await reader.peek()).shape == arrays[0].shape
                case 2:
                    out = (await at.open_device(device or "cpu")).empty(arrays[0].shape, "u1")
                    assert_same((await reader.read(out))[1], arrays.pop(0))
                case 3:
                    for row in await reader.read_stack(3):
                        assert_same(row, arrays.pop(0))
                case _:
                    assert_same((await reader.read())[1], arrays.pop(0))
        assert await read_all(reader) == []


@every_way
@on_host_and_device
async def test_a_reader_of_several_lanes_cancelled_at_any_step(device, canceller, tmp_path, pool):
    arrays = alike(12, 600_000)
    (path := tmp_path / "a.npy").write_bytes(npy(*arrays))
    for step in canceller.steps():
        found = []

        async def take(reader, found=found):
            async for _, array in reader:
                found.append(array)

        async with at.open_reader(path, device=device, pool=pool) as reader:
            await canceller.cancels(step, lambda reader=reader: take(reader))
            if step % 2:  # else it is closed with its lanes at work
                await take(reader)
                assert len(found) == len(arrays)
        assert_all_same(found, arrays[: len(found)])
        assert (pool.stats().slots_in_use, pool.stats().in_flight) == (0, 0)


@on_one_loop
@pytest.mark.parametrize("size", [100, 20_000, SIZE, 3 << 20])
async def test_a_writer_is_done_with_an_array_when_write_returns(size, tmp_path):
    reused, expected = np.empty(size, "u1"), io.BytesIO()
    async with at.open_writer(tmp_path / "a.npy") as writer:
        for value in range(12):
            reused[:] = value
            np.save(expected, reused)
            await writer.write(reused)
    identical = (tmp_path / "a.npy").read_bytes() == expected.getvalue()
    assert identical
