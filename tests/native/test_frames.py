"""Scans and fills of npy records, beside NumPy and the parser in Python."""

import ctypes
import errno
import mmap
import os
import random
from itertools import groupby

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._native import Fill, Lanes, Port, Scan
from trials.fuzz import frames

from ..support.arrays import assert_all_same, noise, npy
from ..support.system import replaced

DTYPES = ["u1", ">i2", "f8", "c16", "?", "U3", "S5", "V7", "M8[ns]"]


@pytest.fixture
def loop_is_never_blocked():
    """These block on purpose."""


def random_arrays(chance):
    arrays = []
    for _ in range(30):
        shape = chance.choice([(), (0, 9), (3, 2), (900,), (chance.randrange(40_000),)])
        like = np.zeros(shape, chance.choice(DTYPES))
        for _ in range(chance.choice([1, 1, 2, 900 if like.nbytes < 100 else 3])):
            arrays.append(np.ndarray(shape, like.dtype, bytearray(chance.randbytes(like.nbytes))))
    return arrays


def framed(arrays):
    each = [(npy(a)[: len(npy(a)) - a.nbytes], a.nbytes) for a in arrays]
    return [(len(list(group)), *key) for key, group in groupby(each)]


def fill(origin, start, runs, width=1):
    blocks = [np.empty(count * nbytes, "u1") for count, _, nbytes in runs]
    pieces, end = [], start
    for (count, header, nbytes), block in zip(runs, blocks, strict=True):
        pieces += count, len(header), nbytes, block.ctypes.data
        end += count * (len(header) + nbytes)
    return Fill(origin, start, end, pieces, blocks, width), blocks


@pytest.fixture(params=["memory", "file"])
def origin_of(request, tmp_path):
    with open(tmp_path / "records", "w+b", buffering=0) as file:
        yield (
            lambda data: (
                memoryview(data)
                if request.param == "memory"
                else file.write(data) and file.fileno()
            )
        )


@pytest.mark.parametrize("seed", range(3))
def test_what_numpy_writes_is_listed_and_read_by_several_lanes(seed, origin_of):
    arrays = [*random_arrays(random.Random(seed)), noise(5 << 20), noise(3)]
    origin = origin_of(data := b"abc" + npy(*arrays))
    runs = Scan(origin, 3, len(data), len(data), 100, cold=bool(seed)).run()
    assert runs == framed(arrays)
    (job, blocks), lanes, port = fill(origin, 3, runs, 3), Lanes(3), Port()
    assert not job.over
    lanes.submit(job, port, job.result)
    port.wait()
    assert [complete() for complete in port.take()] == [True]
    lanes.close()
    assert job.over
    identical = b"".join(blocks) == b"".join(array.tobytes() for array in arrays)
    assert identical


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_is_received_whatever_its_reads_give(seed):
    chance = random.Random(seed)
    arrays = [*random_arrays(chance), *(noise(n) for n in range(2100)), noise(900_000), noise(3)]

    def short(real, fd, parts, count):
        if chance.random() < 0.1:
            return -chance.choice([errno.EINTR, errno.EAGAIN])
        first = (ctypes.c_size_t * 2).from_address(parts)
        if chance.random() < 0.5:
            first[1], count = min(first[1], chance.choice([1, 11, 127, 5000, 70_000])), 1
        return real(fd, parts, count)

    data = npy(*arrays)[: -seed or None]
    with replaced("readv", short):
        runs, rest = frames.received(data, 1 << 20, 100 * seed)
    identical = frames.as_sent(runs) + rest == data
    assert identical
    each = [(run.header, run.nbytes) for run in runs for _ in range(run.number)]
    expected = [(header, nbytes) for count, header, nbytes in framed(arrays) for _ in range(count)]
    assert each == expected[: len(each)]
    assert len(each) > 0
    assert not any((run.block.ctypes.data + run.offset) % 16 for run in runs)


def test_receiving_stops_at_what_it_cannot_take_and_keeps_every_byte():
    first = npy(noise(9), noise(9), noise(70_000))
    for tail in b"", b"ERROR no", npy(noise(200_000)), npy(noise(80_000))[:-1], npy(noise(7))[:-1]:
        runs, rest = frames.received(first + tail, 160_000)
        assert [(run.number, run.nbytes) for run in runs[:2]] == [(2, 9), (1, 70_000)]
        assert not any(run.number for run in runs[2:])
        assert frames.as_sent(runs[2:]) + rest == tail
        assert runs[0].block.nbytes == mmap.PAGESIZE


def test_a_scan_keeps_to_its_bounds(origin_of):
    arrays = [noise(5)] * 3 + [noise(6), noise(7)]
    origin, size = origin_of(data := npy(*arrays)), len(data)
    assert Scan(origin, 0, 134, size, 9).run() == framed(arrays[:2])
    assert Scan(origin, 0, size, size, 2).run() == framed(arrays[:4])
    for cut in range(1, 136):
        assert Scan(origin, 0, size, size - cut, 9).run() == framed(arrays[:4])


@pytest.mark.parametrize("seed", range(3))
def test_mutants_are_framed_as_the_parser_reads_them_or_left_to_it(seed):
    chance, seeds = random.Random(seed), frames.seeds()

    def bytewise(part):
        start = chance.randrange(len(part) + 1)
        return part[:start] + chance.randbytes(chance.randrange(2)) + part[start + 1 :]

    mutants = [frames.mutate(chance.choice(seeds), bytewise, chance) for _ in range(60)]
    assert set(map(frames.check, mutants)) == {True, False}


@pytest.mark.parametrize("size", [6, 300_000])
def test_the_parser_wins_where_they_disagree(size):
    text = b"{'shape': (1,), 'descr': '|u1', 'fortran_order': False, 'shape': (%d,)}\n" % size
    header, array = b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text, noise(size)
    data = npy(array, array) + (header + array.tobytes()) * 2 + npy(array)
    assert Scan(memoryview(data), 0, len(data), len(data), 9).run()[1] == (1, header, 1)
    assert_all_same(list(at.sync.load_dict(data).values()), [array] * 5)


def test_short_and_interrupted_reads_are_resumed(tmp_path):
    def stingy(real, fd, parts, count, offset):
        calls.append(None)
        return -errno.EINTR if len(calls) % 2 else real(fd, parts, min(count, 3), offset)

    arrays, calls = [noise(n // 4, seed=n) for n in range(40)], []
    (tmp_path / "a").write_bytes(data := npy(*arrays))
    with open(tmp_path / "a", "rb") as file, replaced("preadv", stingy):
        job, blocks = fill(file.fileno(), 0, Scan(file.fileno(), 0, len(data), len(data), 99).run())
        assert job.run()
        status = os.fstat(file.fileno())
    assert b"".join(blocks) == b"".join(arrays)
    assert job.version == (status.st_size, status.st_mtime_ns)


def test_a_file_that_was_cut_short_is_an_error_even_through_a_mapping(tmp_path):
    (tmp_path / "a").write_bytes(data := npy(*(arrays := [noise(100_000)] * 4)))
    with open(tmp_path / "a", "r+b") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0))
        file.truncate(150_000)
        assert not fill(file.fileno(), 0, framed(arrays))[0].run()
    assert Scan(mapped, 0, len(data), len(data), 9).run() == framed(arrays[:2])
    with pytest.raises(OSError, match="cut short"):
        fill(mapped, 0, framed(arrays))[0].run()
