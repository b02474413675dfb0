"""The core's writes store what they are given, and sum it as zlib does."""

import errno
import itertools
import zlib

import numpy as np
import pytest

from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors._native import WriteJob
from asyncio_tensors._runtime import block

from ..support.system import grudging, replaced

MIB = 1 << 20


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "a", "w+b", buffering=0) as file:
        yield file


def buffers(sizes):
    rng = np.random.default_rng(0)
    return [memoryview(rng.bytes(size)) for size in sizes]


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(
    ("offset", "sizes"),
    [
        (0, [1]),
        (0, [2 * MIB, 6 * MIB, 2 * MIB]),
        (2 * MIB - 1, [1, 1, 9 * MIB, 3]),
        (77, [5] * 2500 + [2 * MIB] + [1000] * 3000),
    ],
    ids=["a byte", "on the steps' edges", "across them", "many"],
)
def test_buffers_go_end_to_end(offset, sizes, summed, file, pool):
    views = buffers(sizes)
    job = WriteJob(file.fileno(), offset, views, summed=summed, hasten=True, any_order=True)
    sums = block(inner_pool(pool).choose().submit(job))
    assert file.read() == bytes(offset) + b"".join(views)
    assert not summed or sums == list(map(zlib.crc32, views))


@pytest.mark.parametrize("summed", [False, True])
def test_short_and_interrupted_writes_go_on(summed, file):
    views, calls = buffers([3, 200_000, 70_000]), itertools.count()

    with replaced("pwritev", grudging(calls, 9001)):
        WriteJob(file.fileno(), 0, views, summed=summed).run()
    assert file.read() == b"".join(views)
    assert next(calls) > 50


@pytest.mark.parametrize(("result", "code"), [(-errno.ENOSPC, errno.ENOSPC), (0, errno.EIO)])
def test_nothing_is_written_after_a_failure(result, code, file):
    def failing(real, fd, vector, count, offset):
        return result if offset == 8 * MIB else real(fd, vector, count, offset)

    with replaced("pwritev", failing), pytest.raises(OSError, match=f"Errno {code}"):
        WriteJob(file.fileno(), 0, buffers([17 * MIB])).run()
    assert len(file.read()) == 8 * MIB
