"""The job that reads small files, and the loads that it serves."""

import errno
import os
import threading
from contextlib import ExitStack

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._native import ReadFiles

from ..support.arrays import assert_same
from ..support.peers import PATIENCE
from ..support.system import replaced

pytestmark = pytest.mark.anyio


def written(folder, sizes):
    paths = [folder / str(number) for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        path.write_bytes(np.random.default_rng(number).bytes(size))
    return list(map(str, paths))


def contents(paths, capacity=1 << 20):
    job = ReadFiles(paths, memoryview(np.empty(capacity, "u1"))).run()
    return [bytes(job.buffer[at : at + length]) for at, length, _ in job.files()]


def bytes_of(path, most=None):
    with open(path, "rb") as file:
        return file.read(most)


def test_a_file_is_read_whole_or_its_head_or_not_at_all(tmp_path):
    paths = written(tmp_path, [1, 32 << 10, (32 << 10) + 1, 4 << 20, (4 << 20) + 1, 100])
    lengths = [1, 32 << 10, 1024, 1024, 0, 100]
    assert contents(paths) == list(map(bytes_of, paths, lengths))


def test_each_file_keeps_room_for_its_head(tmp_path):
    paths = written(tmp_path, [3000] * 40)
    found = contents(paths, 50 << 10)
    assert [len(each) for each in found] == [3000] * 5 + [1024] * 35
    assert found == list(map(bytes_of, paths, map(len, found)))


def test_what_is_no_regular_file_is_never_opened(tmp_path):
    [path], opened = written(tmp_path, [10]), []
    os.mkfifo(fifo := tmp_path / "fifo")
    others = [str(fifo), str(tmp_path), f"{path}.absent", f"{path}\0", "\ud800", None]
    with replaced("open", lambda real, name, flags: opened.append(name) or real(name, flags)):
        for other in others:
            assert contents([other, path]) == [b"", bytes_of(path)]
        assert contents([os.fsencode(path)]) == [bytes_of(path)]
    assert set(opened) == {os.fsencode(path)}


@pytest.mark.parametrize("call", ["stat", "open", "preadv", "fstat"])
def test_a_failure_skips_one_file_and_leaves_none_open(tmp_path, call):
    paths, calls, descriptors = written(tmp_path, [10] * 3), [], []

    def second_fails(real, *arguments):
        calls.append(None)
        return -errno.EIO if len(calls) == 2 else real(*arguments)

    with ExitStack() as stack:
        stack.enter_context(replaced("open", lambda f, *a: descriptors.append(fd := f(*a)) or fd))
        stack.enter_context(replaced("close", lambda f, fd: descriptors.remove(fd) or f(fd)))
        stack.enter_context(replaced(call, second_fails))
        assert contents(paths) == [bytes_of(paths[0]), b"", bytes_of(paths[2])]
    assert not descriptors


def test_files_are_opened_before_the_first_is_waited_for(tmp_path):
    paths, calls = written(tmp_path, [10] * 20), []
    with (
        replaced("open", lambda real, *arguments: calls.append("open") or real(*arguments)),
        replaced("preadv", lambda real, *arguments: calls.append("read") or real(*arguments)),
    ):
        contents(paths)
    assert calls == ["open"] * 16 + ["read"] * 16 + ["open"] * 4 + ["read"] * 4


def test_a_rest_is_filled_only_from_a_file_of_its_size(tmp_path):
    paths, rests = written(tmp_path, [5000, 5001]), np.zeros((2, 4900), "u1")
    wanted = [(100, memoryview(rest)) for rest in rests]
    job = ReadFiles(paths, memoryview(bytearray(2048)), wanted).run()
    assert [length for _, length, _ in job.files()] == [100, 0]
    assert bytes(job.buffer[:100]) + rests[0].tobytes() == bytes_of(paths[0])
    assert not rests[1].any()


@pytest.mark.parametrize(("size", "reads"), [(100, 1), (100_000, 1), (100_000, 2)])
async def test_a_file_that_changes_during_a_read_gives_its_new_values(tmp_path, size, reads):
    np.save(path := tmp_path / "a.npy", np.zeros(size, "i4"))
    os.utime(path, (0, 0))
    calls = []

    def change(real, *arguments):
        result = real(*arguments)
        calls.append(None)
        if len(calls) == reads:
            np.save(path, np.ones(size, "i4"))
        return result

    with replaced("preadv", change):
        assert_same(await at.load(path), np.ones(size, "i4"))


async def test_a_header_that_changes_between_the_two_jobs_is_noticed(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros(100_000, "i4"))
    new, calls = np.ones((2, 50_000), "f4"), []

    def change(real, *arguments):
        calls.append(None)
        if len(calls) == 2:
            np.save(path, new)
        return real(*arguments)

    with replaced("stat", change):
        assert_same(await at.load(path), new)


@pytest.mark.parametrize("given", [False, True])
async def test_many_files_of_every_size_need_no_engine(tmp_path, monkeypatch, given):
    rng = np.random.default_rng(0)
    arrays = [rng.random((3, rng.choice([1, 100, 1300, 1400, 9000]))) for _ in range(150)]
    arrays[::3] = map(np.asfortranarray, arrays[::3])
    paths = [tmp_path / f"{number}.npy" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    monkeypatch.setattr("asyncio_tensors._api.loading.load_one", None)
    outs = list(map(np.zeros_like, arrays)) if given else None
    found = await at.load_many(paths, out=outs)
    for result, array in zip(found, arrays, strict=True):
        assert_same(result, array)
        assert (result.flags.writeable, result.flags.aligned) == (True, True)
        assert result.strides == array.strides or 1 in array.shape
    assert outs is None or all(result is out for result, out in zip(found, outs, strict=True))


async def test_values_after_an_unpadded_header_are_aligned(tmp_path):
    header = b"{'descr': '<f8', 'fortran_order': False, 'shape': (3,), }\n"
    array = np.arange(3, dtype="<f8")
    data = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + array.tobytes()
    (path := tmp_path / "a.npy").write_bytes(data)
    assert len(data) % 8
    assert_same(found := await at.load(path), array)
    assert found.flags.aligned


@pytest.mark.parametrize("many", [False, True])
async def test_a_cancelled_load_waits_for_the_read_into_its_out(tmp_path, many):
    np.save(path := tmp_path / "a.npy", np.ones(100_000, "i4"))
    out, began, go, events = np.zeros(100_000, "i4"), threading.Event(), threading.Event(), []

    def held(real, fd, parts, count, offset):
        if count == 2:
            began.set()
            go.wait(PATIENCE)
            events.append("read")
        return real(fd, parts, count, offset)

    async def load():
        with scope:
            await (at.load_many([path], out=[out]) if many else at.load(path, out=out))
        events.append("returned")

    with replaced("preadv", held):
        async with anyio.create_task_group() as tasks:
            scope = anyio.CancelScope()
            tasks.start_soon(load)
            await anyio.to_thread.run_sync(began.wait, PATIENCE)
            scope.cancel()
            await anyio.wait_all_tasks_blocked()
            go.set()
    assert scope.cancelled_caught
    assert events == ["read", "returned"]
