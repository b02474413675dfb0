"""The core's moves give what NumPy and zlib give, whatever the layouts and the system do."""

import errno
import itertools
import mmap
import os
import threading
import zlib

import anyio
import ml_dtypes
import numpy as np
import pytest

from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors._core import Span
from asyncio_tensors._native import (
    CutShortError,
    Extent,
    MoveJob,
    Pieces,
    copy_on_host,
    crc_join,
    kernel,
)
from asyncio_tensors._runtime import block

from ..support.system import grudging, replaced

pytestmark = pytest.mark.anyio


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


@pytest.fixture
def stored(tmp_path):
    """A file's descriptor, and its bytes."""
    (data := noise(9 << 20)).tofile(tmp_path / "data")
    with open(tmp_path / "data", "r+b") as file:
        yield file.fileno(), data


@pytest.fixture
def proactor(pool):
    return inner_pool(pool).choose()


def scrambled(rng, shape, dtype):
    """An array of this shape with random strides and values, and all the memory under it."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1, -3], len(shape))
    full = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = noise(int(np.prod(full)) * dtype.itemsize, rng.integers(99))
    array = memory.view(dtype).reshape(full)[tuple(slice(None, None, step) for step in steps)]
    return array.transpose(np.argsort(order)), memory


def test_any_range_of_any_layout_goes_to_any_other():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        shape = tuple(rng.choice([1, 2, 3, 5, 37], rng.integers(1, 5), p=[0.2] * 3 + [0.3, 0.1]))
        dtype = np.dtype(f"V{rng.choice([1, 2, 3, 4, 8, 16, 40])}")
        (source, _), (target, memory) = scrambled(rng, shape, dtype), scrambled(rng, shape, dtype)
        spans = [Span.of(each) for each in (source, target)]
        spans = [each.swapped(dtype.itemsize) if rng.random() < 0.3 else each for each in spans]
        start, stop = sorted(rng.choice(source.nbytes + 1, 2, replace=False).tolist())
        before = memory.copy()
        expected = spans[1].array().flatten()
        expected[start:stop] = spans[0].array().flatten()[start:stop]
        spans[1].array()[...] = expected.reshape(spans[1].shape)
        after, memory[:] = memory.copy(), before

        pieces = Pieces()
        pieces.add(Extent(spans[0].merged(), start, stop - start), spans[1].merged(), start)
        MoveJob(pieces).run()
        np.testing.assert_array_equal(memory, after)


def test_a_large_transpose():
    source = noise(1031 * 1283 * 4).view("u4").reshape(1031, 1283)
    for target in np.empty((1283, 1031), "u4").T, np.empty((1031, 1283), "u4")[::-1, ::-1]:
        copy_on_host(Span.of(target), Span.of(source))
        np.testing.assert_array_equal(target, source)


@pytest.mark.parametrize("width", [1, 4])
def test_lanes_share_ranges_with_their_sums(width, stored, proactor):
    (fd, data), pieces, rng = stored, Pieces(), np.random.default_rng(width)
    cuts = [0, *sorted(rng.choice(np.arange(1, 1 << 20), 3000, replace=False).tolist()), len(data)]
    result, ranges = np.zeros_like(data), list(itertools.pairwise(cuts))
    summed = {len(ranges) - 1, *rng.choice(len(ranges), 20).tolist()}
    for number, (start, stop) in enumerate(ranges):
        place = Span.of(data).merged() if number % 500 == 7 else fd
        pieces.add(Extent(place, start, stop - start), result.data, start, None, number in summed)
    sums = dict.fromkeys(summed, 0)
    for part in block(proactor.submit(MoveJob(pieces, width))):
        sums[part.piece] = crc_join(sums[part.piece], part.crc, part.nbytes)
    np.testing.assert_array_equal(result, data)
    assert sums == {number: zlib.crc32(data[slice(*ranges[number])]) for number in summed}


@pytest.mark.parametrize(
    ("out_of", "into"), [("f4", ml_dtypes.bfloat16), ("f2", "f8"), ("i1", "f4"), ("f8", "f4")]
)
@pytest.mark.parametrize("strided", [False, True])
def test_casts(out_of, into, strided, tmp_path, proactor):
    values = np.random.default_rng(0).normal(0, 20, (1201, 2003)).astype(out_of)
    values.tofile(tmp_path / "values")
    result = np.zeros(values.shape, into, "F" if strided else "C")
    with open(tmp_path / "values") as file:
        pieces, cast = Pieces(), kernel(result.dtype, values.dtype)
        pieces.add(Extent(file.fileno(), 0, values.nbytes), Span.of(result).merged(), 0, cast)
        assert block(proactor.submit(MoveJob(pieces, 2))) == []
    np.testing.assert_array_equal(result, values.astype(into))


def test_only_the_part_that_overflows_is_suspect():
    values, result, pieces = np.ones(4 << 20, "f4"), np.empty(4 << 20, "f2"), Pieces()
    values[3_000_000] = 1e6
    source = Extent(Span.of(values).merged(), 0, values.nbytes)
    pieces.add(source, Span.of(result).merged(), 0, kernel(result.dtype, values.dtype))
    [part] = MoveJob(pieces).run()
    assert part.suspect
    assert part.start <= 4 * 3_000_000 < part.start + part.nbytes < part.start + values.nbytes // 2


def whole_file(fd, result, count=7, summed=False):
    pieces, size = Pieces(), -(-len(result) // count)
    for start in range(0, len(result), size):
        nbytes = min(size, len(result) - start)
        pieces.add(Extent(fd, start, nbytes), result.data, start, None, summed)
    return MoveJob(pieces, 2)


@pytest.mark.parametrize("summed", [False, True])
def test_short_and_interrupted_reads_go_on(summed, stored):
    (fd, data), calls = stored, itertools.count()

    with replaced("preadv", grudging(calls, 50_001)):
        whole_file(fd, result := np.zeros_like(data), summed=summed).run()
    np.testing.assert_array_equal(result, data)
    assert next(calls) > len(data) // 50_001


def test_an_error_of_the_system_stays_what_it_is(stored):
    with replaced("preadv", lambda *_: -errno.EACCES), pytest.raises(PermissionError):
        whole_file(stored[0], np.zeros_like(stored[1])).run()


@pytest.mark.parametrize("summed", [False, True])
def test_a_file_that_is_cut_short_names_the_piece(summed, stored):
    fd, _ = stored
    os.truncate(fd, 5_000_000)
    with pytest.raises(CutShortError) as caught:
        whole_file(fd, np.zeros(9_000_000, np.uint8), 900, summed).run()
    assert caught.value.part.piece == 500


def test_a_mapped_source_that_is_cut_short_is_an_error(stored):
    fd, data = stored
    source = np.frombuffer(mmap.mmap(fd, len(data)), np.uint8)
    os.truncate(fd, 4096)
    with pytest.raises(OSError, match="mapped file that was cut short"):
        copy_on_host(Span.of(data), Span.of(source))


async def test_a_loop_takes_its_completions_with_no_thread(stored, proactor):
    (fd, data), before = stored, len(os.listdir("/dev/fd"))
    results = np.zeros((5, len(data)), np.uint8)
    for _ in range(2):
        async with anyio.create_task_group() as tasks:
            for result in results:
                tasks.start_soon(proactor.perform, whole_file(fd, result))
        assert (results == data).all()
        assert len(os.listdir("/dev/fd")) == before
        results[:] = 0
    assert not [each for each in threading.enumerate() if each in proactor.waiters._threads]


async def test_a_cancelled_job_is_waited_for(stored, proactor):
    (fd, data), began, go, reads = stored, threading.Event(), threading.Event(), []

    def held(real, *arguments):
        began.set()
        go.wait()
        reads.append(real(*arguments))
        return reads[-1]

    async def cancel():
        await anyio.to_thread.run_sync(began.wait)
        tasks.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            while not job.error:
                await anyio.lowlevel.checkpoint()
        go.set()

    job = whole_file(fd, np.zeros_like(data))
    with replaced("preadv", held):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel)
            try:
                await proactor.perform(job)
            finally:
                assert go.is_set()
    assert 0 < sum(reads) < len(data)
