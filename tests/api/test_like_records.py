"""Records are read many at a time, which must never show."""

import errno
import io
import os

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._reading import records

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.cancelling import every_way
from ..support.endpoints import cut, source_of
from ..support.peers import on_host_and_device, on_one_loop, read_all
from ..support.system import replaced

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
    "structured ones": lambda: [np.ones(SIZE, [("a", "u1"), ("b", "i2")])] * 2,
    "dates": lambda: [np.arange(SIZE).astype("M8[s]")] * 2,
    "one of the highest rank": lambda: [noise((1,) * 63 + (SIZE,))] * 3,
    "one that holds such records": lambda: [
        np.frombuffer(bytes(SIZE) + npy(*alike(3, seed=99)), "u1")
    ],
}


@on_one_loop
@on_host_and_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", BREAKS)
async def test_a_run_that_is_broken_anywhere(change, kind, device, tmp_path, pool):
    arrays = [array for n in (1, 2, 6, 21) for array in alike(n, seed=n) + BREAKS[change]()]
    arrays += alike(30)
    async with source_of(kind, [npy(*arrays)], tmp_path) as source:
        async with at.open_reader(source, device=device, pool=pool) as reader:
            found = {name: array async for name, array in reader}
    assert_all_same(found, {f"arr_{n}": array for n, array in enumerate(arrays)})
    assert all(array.flags.aligned and array.flags.writeable for array in found.values())


def varying(count, size, seed=0):
    rng = np.random.default_rng(seed)
    kinds = [
        (int(n), rng.choice(["u1", "<f8", ">i2", "c16"])) for n in rng.integers(1, size, count)
    ]
    return [noise(n // np.dtype(kind).itemsize, kind, n) for n, kind in kinds]


@on_one_loop
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "size"), [(3000, 600), (300, 40_000), (12, 5 << 20)])
async def test_records_whose_lengths_vary(kind, count, size, tmp_path):
    arrays = varying(count, size)
    async with source_of(kind, [npy(*arrays)], tmp_path) as source:
        async with at.open_reader(source) as reader:
            found = await read_all(reader)
    assert_all_same(found, arrays)
    for array in found:
        assert array.flags.aligned
        assert array.base is None or memoryview(array.base).nbytes <= array.nbytes + (2 << 20)
    async with source_of(kind, [npy(*arrays)], tmp_path) as source:
        assert_all_same(list((await at.load_dict(source)).values()), arrays)


@on_one_loop
async def test_the_records_of_a_file_are_not_walked_one_by_one(tmp_path, monkeypatch):
    (path := tmp_path / "a.npy").write_bytes(npy(*(arrays := varying(200, 2 * SIZE))))
    calls, peek = [], records.RecordStream.peek
    monkeypatch.setattr(records.RecordStream, "peek", lambda self: calls.append(None) or peek(self))
    async with at.open_reader(path) as reader:
        assert_all_same(await read_all(reader), arrays)
    assert 0 < len(calls) < 10


@on_one_loop
async def test_remote_records_take_few_requests():
    class Remote:
        size, requests = len(data := npy(*(arrays := varying(40, 2 << 20)))), 0

        async def read_ranges(self, ranges):
            self.requests += 1
            for offset, view in ranges:
                view[:] = self.data[offset : offset + len(view)]

    async with at.open_reader(remote := Remote(), read_ahead=128 << 20) as reader:
        assert_all_same(await read_all(reader), remote.arrays)
    assert remote.requests < 12


@on_one_loop
async def test_a_record_past_a_limit_is_refused_in_its_turn(tmp_path):
    arrays = [*alike(20), noise(2 * SIZE), *alike(20, seed=20)]
    (path := tmp_path / "a.npy").write_bytes(npy(*arrays))
    async with at.open_reader(path, limits=at.Limits(max_tensor_bytes=SIZE)) as reader:
        assert_all_same([(await reader.read())[1] for _ in range(20)], arrays[:20])
        with pytest.raises(at.LimitError, match="arr_20"):
            await reader.read()
        await reader.skip()
        assert_all_same(await read_all(reader), arrays[21:])


def _overwrite(path):
    with path.open("r+b") as file:
        file.seek(-10, os.SEEK_END)
        file.write(b"other")
    os.utime(path, ns=(1, 1))


def _append(path):
    with path.open("ab") as file:
        file.write(npy(noise(5)))


@on_one_loop
@pytest.mark.parametrize("change", [_overwrite, lambda path: os.truncate(path, 9 * SIZE), _append])
async def test_a_file_that_changes_under_the_read_ahead(change, tmp_path):
    (path := tmp_path / "a.npy").write_bytes(npy(*(arrays := alike(60))))
    async with at.open_reader(path, read_ahead=1 << 20) as reader:
        found = [(await reader.read())[1]]
        await anyio.to_thread.run_sync(change, path)

        async def read_on():
            async for _, array in reader:
                found.append(array)

        if change is _append:
            await read_on()
        for _ in range(0 if change is _append else 2):
            with pytest.raises(at.SourceChangedError):
                await read_on()
    assert_all_same(found, arrays if change is _append else arrays[: len(found)])


@on_one_loop
async def test_a_disk_error_comes_after_the_records_before_it(tmp_path):
    def failing(real, fd, parts, count, offset):
        return -errno.EIO if count > 1 and offset > 30 * SIZE else real(fd, parts, count, offset)

    (path := tmp_path / "a.npy").write_bytes(npy(*(arrays := alike(60))))
    with replaced("preadv", failing):
        async with at.open_reader(path, read_ahead=1 << 20) as reader:
            assert_all_same([(await reader.read())[1] for _ in range(30)], arrays[:30])
            for _ in range(2):
                with pytest.raises(OSError, match=os.strerror(errno.EIO)):
                    await read_all(reader)


@on_one_loop
async def test_a_buffer_is_released_when_its_reader_closes():
    data = bytearray(npy(*alike(60)))
    async with at.open_reader(data, read_ahead=1 << 20) as reader:
        await reader.read()
    data.clear()  # which fails while anything has a view of it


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


async def test_read_ahead_may_be_as_good_as_unlimited(tmp_path):
    arrays = [noise(400 + n % 7, seed=n) for n in range(3000)]
    (path := tmp_path / "records").write_bytes(npy(*arrays))
    async with at.open_reader(path, read_ahead=1 << 64) as reader:
        assert_all_same([array async for _, array in reader], arrays)


@on_one_loop
@pytest.mark.parametrize("change", ["closed", "rewritten"])
async def test_a_file_stream_that_changes_under_a_reader_gives_no_other_values(change, tmp_path):
    path, other, arrays, found = tmp_path / "a", tmp_path / "b", alike(60), []
    for each, values in (path, arrays), (other, alike(60, seed=100)):
        each.write_bytes(npy(*values))
        os.utime(each, (0, 0))

    async def read_on():
        async for _, array in reader:
            found.append(array)

    async with await at.FileStream.open(path) as stream:
        async with at.open_reader(stream, read_ahead=1 << 20) as reader:
            found += [(await reader.read())[1] for _ in range(20)]
            if change == "closed":
                await stream.aclose()
            else:
                path.write_bytes(other.read_bytes())
            with other.open("rb"), pytest.raises((ValueError, at.SourceChangedError)):
                await read_on()
    assert_all_same(found, arrays[: len(found)])
