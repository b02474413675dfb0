"""Gathers, against NumPy's indexing."""

import errno
import mmap
import os
from collections import Counter
from contextlib import ExitStack, closing

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from asyncio_tensors._core import Span, offsets_of
from asyncio_tensors._native import (
    Gather,
    Lanes,
    Port,
    RowColumn,
    RowFile,
    RowFiles,
    RowOrder,
    RowSegment,
    RowTarget,
)

from ..support.system import replaced

either_way = pytest.mark.parametrize("mapped", [True, False])
DATA = np.random.default_rng(0).integers(256, size=1 << 18, dtype=np.uint8)
TABLE = DATA.reshape(-1, 64)
COLUMN = RowColumn(64, [RowSegment(0, len(TABLE), 0, 0, 64)])


class ChangedError(Exception):
    pass


def named(path, data=DATA):
    path.write_bytes(data)
    return RowFile(str(path), len(data), path.stat().st_mtime_ns)


def opened(*files):
    return closing(RowFiles(files, ChangedError))


def job(files, column, rows, mapped, out=None, **options):
    rows = np.array(rows, np.int64)
    out = np.zeros((len(rows), column.width), np.uint8) if out is None else out
    blocks = [out[start : start + 700] for start in range(0, len(out), 700)]
    order, targets = RowOrder(len(rows), len(rows), [0], None, rows), [RowTarget(column, blocks)]
    return Gather(files, order, targets, lambda: out, mmap=mapped, **options)


def on_lanes(job):
    lanes, port = Lanes(3), Port()
    lanes.submit(job, port, job.result)
    port.wait()
    [result] = port.take()
    lanes.close()
    return result()


@either_way
@pytest.mark.parametrize("seed", range(12))
def test_rows_of_paths_descriptors_and_memory(tmp_path, mapped, seed):
    random = np.random.default_rng(seed)
    width = int(random.choice([1, 8, 100, 2048, 2049, 5000]))
    segments, tables = [], []
    for _ in range(random.integers(1, 9)):
        stride, offset = int(random.choice([1, width, width + 3000])), int(random.integers(9999))
        table = sliding_window_view(DATA[offset:], width)[::stride][: random.integers(1, 600)]
        start, file = sum(map(len, tables)), int(random.integers(4))
        if file < 3:
            segments.append(RowSegment(start, start + len(table), file, offset, stride))
        tables.append(table if file < 3 else np.zeros_like(table))  # left to the caller
    whole, column = np.concatenate(tables), RowColumn(width, segments)
    by_path = named(tmp_path / "a")
    with open(tmp_path / "a", "rb") as file:
        others = RowFile(file.fileno(), len(DATA)), RowFile(Span.of(DATA), len(DATA))
        with opened(by_path, *others) as files:
            for count in 1, 20, min(70_000, (4 << 20) // width):
                rows = random.integers(len(whole), size=count)
                for order in rows, np.sort(rows), np.arange(len(whole)):
                    found = on_lanes(job(files, column, order, mapped, width=3))
                    assert np.array_equal(found, whole[order])


def test_row_numbers_of_any_size():
    starts = [0, 5000, 1 << 33, (1 << 62) + 5]
    segments = [RowSegment(at, at + 1000, 0, 64_000 * n, 64) for n, at in enumerate(starts)]
    picks = np.random.default_rng(0).permutation(4000)
    with opened(RowFile(Span.of(DATA), len(DATA))) as files:
        rows = np.array(starts)[picks // 1000] + picks % 1000
        assert_array_equal(job(files, RowColumn(64, segments), rows, True).run(), TABLE[picks])


@either_way
def test_runs_of_rows(tmp_path, mapped):
    firsts, counts = np.array([9, 0, 4096, 9, 4000]), np.array([3, 70, 0, 1, 96])
    runs = [TABLE[first : first + count] for first, count in zip(firsts, counts, strict=True)]
    expected = [np.concatenate(runs[start : start + 2]) for start in (0, 2, 4)]
    blocks = list(map(np.zeros_like, expected))
    order = RowOrder(5, 2, [0, 2, 4], None, firsts)
    with opened(named(tmp_path / "a")) as files:
        targets = [RowTarget(COLUMN, blocks, offsets_of(counts))]
        Gather(files, order, targets, lambda: None, mmap=mapped).run()
    assert all(map(np.array_equal, blocks, expected))


def test_a_file_that_cannot_be_mapped_is_read_even_a_byte_at_a_time(tmp_path):
    tries, reads = [], []

    def preadv(real, fd, parts, count, offset):
        reads.append(offset)
        return -errno.EINTR if len(reads) % 2 else min(1, real(fd, parts, count, offset))

    with (
        opened(named(tmp_path / "a")) as files,
        replaced("map", lambda *_: tries.append(1) or -errno.ENODEV),
        replaced("preadv", preadv),
    ):
        for _ in range(2):
            assert_array_equal(job(files, COLUMN, [900, 3, 5], True).run(), TABLE[[900, 3, 5]])
    assert len(tries) == 1


@pytest.mark.parametrize("call", ["open", "fstat", "preadv"])
def test_an_error_of_the_system_stays_what_it_is(tmp_path, call):
    before = len(os.listdir("/proc/self/fd"))
    with opened(file := named(tmp_path / "a")) as files:
        with (
            replaced(call, lambda *_: -errno.EIO),
            pytest.raises(OSError, match="Input/out") as got,
        ):
            job(files, COLUMN, [1], False).run()
        assert got.value.filename == file.place
        assert_array_equal(job(files, COLUMN, [1], False).run(), TABLE[[1]])
    assert len(os.listdir("/proc/self/fd")) == before


def cut_inside_the_last_page(path):
    os.truncate(path, len(DATA) - 10)  # a mapping gives zeros for these, and no fault


def rewrite(path):
    mtime = path.stat().st_mtime_ns
    path.write_bytes(~DATA)
    os.utime(path, ns=(0, mtime + 1))


@either_way
@pytest.mark.parametrize("change", [lambda p: os.truncate(p, 0), cut_inside_the_last_page, rewrite])
def test_a_change_before_any_system_call_gives_an_error_or_the_old_rows(tmp_path, mapped, change):
    path, rows, outcomes = tmp_path / "a", [4095, 7, 2000], Counter()

    def call(real, *arguments):
        nonlocal calls
        if (calls := calls + 1) == moment:
            change(path)
        return real(*arguments)

    for moment in range(1, 100):
        calls = 0
        with opened(named(path)) as files, ExitStack() as patches:
            for name in "open", "fstat", "stat", "map", "preadv", "close":
                patches.enter_context(replaced(name, call))
            try:
                assert_array_equal(job(files, COLUMN, rows, mapped).run(), TABLE[rows])
                outcomes["rows"] += 1
            except ChangedError:
                outcomes["error"] += 1
        if calls < moment:
            break
    assert outcomes["error"] >= 5
    assert 1 <= outcomes["rows"] <= 2  # after its last check, and never


@either_way
def test_the_callers_memory_may_be_a_file_that_was_cut(tmp_path, mapped):
    named(tmp_path / "theirs")
    with open(tmp_path / "theirs", "r+b") as file:
        theirs = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        file.truncate(0)
    errors = []
    for file, rows, out in [
        (RowFile(Span.of(theirs), len(DATA)), [5], None),
        (named(tmp_path / "a"), [5], theirs[:64].reshape(1, 64)),
        (named(tmp_path / "b"), [5, 7], theirs[:128].reshape(2, 64)),
    ]:
        with opened(file) as files:
            try:
                job(files, COLUMN, rows, mapped, out).run()
            except OSError as error:  # a failure's traceback would print the arrays
                errors.append(error.errno)
    assert errors == [errno.EFAULT] * 3


def test_closing_during_a_step_unmaps_after_it(tmp_path):
    def mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    def close(real, fd):
        files.close()
        seen.append(mapped())
        return real(fd)

    with opened(named(tmp_path / "a")) as files, replaced("close", close):
        seen = []
        assert_array_equal(job(files, COLUMN, [9, 2], True).run(), TABLE[[9, 2]])
        assert (seen, mapped()) == ([True], False)
        with pytest.raises(OSError, match="Bad file descriptor"):
            job(files, COLUMN, [9], True).run()


def test_a_cancelled_gather_stops_between_two_reads(tmp_path):
    reads = []

    def preadv(real, *arguments):
        reads.append(gather.cancel())
        return real(*arguments)

    with opened(named(tmp_path / "a")) as files, replaced("preadv", preadv):
        gather = job(files, COLUMN, range(0, 4096, 100), False)
        with pytest.raises(OSError, match="canceled"):
            gather.run()
    assert len(reads) == 1
