import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import asyncio_tensors as at
from asyncio_tensors._core import view_of
from asyncio_tensors._runtime.free_threading import FREE_THREADED


@pytest.mark.skipif(not FREE_THREADED, reason="the GIL keeps the count right")
@pytest.mark.parametrize("wrap", [bytes, memoryview])
def test_a_view_stays_valid_while_two_threads_slice_it(wrap):
    def slice_often(view):
        return {view[1:][0] for _ in range(10_000)}

    with ThreadPoolExecutor(2) as threads:
        for _ in range(50):
            assert list(threads.map(slice_often, [view_of(wrap(b"\0\7"))] * 2)) == [{7}, {7}]


def test_a_buffer_is_held_until_its_last_view_is_freed():
    data = bytearray(b"ab")
    with memoryview(data) as callers:
        rest = view_of(callers)[1:]
    rest[0] = ord("c")
    with pytest.raises(BufferError):
        data.clear()
    del rest
    data += b"d"
    assert data == b"acd"


def test_the_package_makes_its_memoryviews_in_one_place():
    files = Path(at.__file__).parent.rglob("*.py")
    making = [file.name for file in files if re.search(rb"\bmemoryview\(", file.read_bytes())]
    assert making == ["views.py"]
