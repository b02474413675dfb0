"""The core's uploads deliver every byte, and keep to the rules of slots, streams and events."""

import errno
import mmap
import os
import threading
import zlib
from array import array
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint64, c_void_p, memmove

import numpy as np
import pytest

from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors._core import Span
from asyncio_tensors._native import (
    HOST_DRIVER,
    CutShortError,
    Driver,
    DriverError,
    Extent,
    Slots,
    UploadJob,
    Uploads,
    crc_join,
)
from asyncio_tensors._runtime import block

from ..support.system import replaced

SLOT_BYTES = 16 << 10
DATA = np.frombuffer(np.random.default_rng(0).bytes(300_001), np.uint8)


class Deferring:
    """A device that copies only when somebody waits, and fails at its call number `fails_at`."""

    def __init__(self, fails_at=None):
        self.sizes, self._queued, self._recorded = [], {}, {}
        self._calls, self._fails_at, self._lock = 0, fails_at, threading.Lock()
        self.driver = Driver(
            self._entry(self._copy, c_uint64, c_void_p, c_size_t, c_void_p),
            self._entry(self._record, c_void_p, c_void_p),
            self._entry(self._wait, c_void_p),
            in_python=True,
        )

    def _entry(self, function, *parameters):
        def call(*arguments):
            with self._lock:
                self._calls += 1
                return 77 if self._calls == self._fails_at else function(*arguments) or 0

        return CFUNCTYPE(c_int, *parameters)(call)

    def _copy(self, target, source, nbytes, stream):
        self._queued.setdefault(stream, []).append((target, source, nbytes))
        self.sizes.append(nbytes)

    def _record(self, event, stream):
        self._recorded[event] = self._queued.pop(stream)

    def _wait(self, event):
        for copy in self._recorded.pop(event):
            memmove(*copy)


@pytest.fixture
def fd(tmp_path):
    DATA.tofile(tmp_path / "data")
    with open(tmp_path / "data", "r+b") as file:
        yield file.fileno()


@pytest.fixture
def upload(pool):
    """Runs one job, and gives its result."""
    ring = Span.of_bytes(mmap.mmap(-1, 6 * SLOT_BYTES))

    def run(driver, table, skip=0, steps=10**6, slots=2, seats=1, wanted=0):
        rows = [(ring.address + n * SLOT_BYTES, 1 + n % seats, 1 + n) for n in range(slots)]
        held = Slots(rows, SLOT_BYTES, seats, array("i", [wanted]))
        return block(inner_pool(pool).choose().submit(UploadJob(driver, table, skip, steps, held)))

    return run


def whole(place, granule=1, uncached=-1, nbytes=DATA.nbytes):
    table, target = Uploads(), np.zeros(nbytes, np.uint8)
    table.add(Extent(place, 0, nbytes), target.ctypes.data, granule, False, uncached)
    return table, target


@pytest.mark.parametrize(("slots", "seats"), [(1, 1), (2, 1), (3, 2), (6, 3), (4, 4)])
@pytest.mark.parametrize("deferred", [False, True])
def test_any_ranges_arrive_with_their_sums_over_many_jobs(upload, fd, slots, seats, deferred):
    rng, strided = np.random.default_rng(slots), np.repeat(DATA, 2)[::2]
    kinds = [(fd, -1), (fd, fd), (Span.of(DATA).merged(), -1), (Span.of(strided).merged(), -1)]
    table, expected, targets, start = Uploads(), [], [], 0
    for _ in range(120):
        place, uncached = kinds[rng.choice([0, 0, 0, 1, 1, 1, 2, 3])]
        nbytes = int(rng.integers(1, rng.choice([9, 5000, 50_000])))
        if rng.random() < 0.3 or start + nbytes > len(DATA):
            start = int(rng.integers(len(DATA) - nbytes))
        targets.append(np.zeros(nbytes, np.uint8))
        table.add(Extent(place, start, nbytes), targets[-1].ctypes.data, 1, True, uncached)
        expected.append(DATA[start : (start := start + nbytes)].tobytes())
    driver, done, crcs = Deferring().driver if deferred else HOST_DRIVER, 0, [0] * table.count
    while done < sum(map(len, expected)):
        result = upload(driver, table, done, int(rng.integers(1, 30)), slots, seats)
        assert result.nbytes > 0
        done += result.nbytes
        for part in result.parts:
            crcs[part.piece] = crc_join(crcs[part.piece], part.crc, part.nbytes)
    assert [target.tobytes() for target in targets] == expected
    assert crcs == list(map(zlib.crc32, expected))


def test_no_copy_ends_inside_a_granule(upload, fd):
    device, (table, target) = Deferring(), whole(fd, granule=24, nbytes=240_000)
    upload(device.driver, table)
    assert {size % 24 for size in device.sizes} == {0}
    assert np.array_equal(target, DATA[:240_000])


def test_it_fills_each_slot_once_if_somebody_is_waiting(upload, fd):
    table, target = whole(fd)
    assert upload(Deferring().driver, table, wanted=1).nbytes == 2 * SLOT_BYTES
    assert np.array_equal(target[: 2 * SLOT_BYTES], DATA[: 2 * SLOT_BYTES])
    assert not target[2 * SLOT_BYTES :].any()


def test_a_failure_of_any_call_of_the_device_is_the_jobs(upload, fd):
    table, _target = whole(fd, nbytes=3 * SLOT_BYTES)
    for call in range(1, 10):
        with pytest.raises(DriverError) as caught:
            upload(Deferring(fails_at=call).driver, table)
        assert caught.value.code == 77


def test_an_uncached_read_is_of_whole_sectors_and_may_be_refused(upload, fd):
    table, target, asked = Uploads(), np.zeros(100_000, np.uint8), set()
    table.add(Extent(fd, 1001, len(target)), target.ctypes.data, 1, False, uncached=9999)

    def refuse(preadv, used, vector, count, offset):
        if used == fd:
            return preadv(used, vector, count, offset)
        asked.update(number % 4096 for number in (*(c_size_t * 2).from_address(vector), offset))
        return -errno.EINVAL

    with replaced("preadv", refuse):
        upload(HOST_DRIVER, table)
    assert asked == {0}
    assert np.array_equal(target, DATA[1001:101_001])


def test_a_file_that_fails_or_ends_early(upload, fd):
    table, _target = whole(fd, uncached=fd)
    with replaced("preadv", lambda *_: -errno.EIO), pytest.raises(OSError, match="Input/output"):
        upload(HOST_DRIVER, table)
    os.ftruncate(fd, 20_000)
    with pytest.raises(CutShortError) as caught:
        upload(HOST_DRIVER, table)
    assert caught.value.part[:3] == (0, SLOT_BYTES, SLOT_BYTES)


def test_a_mapped_source_that_is_cut_short(upload, fd):
    table, _target = whole(Span.of_bytes(mmap.mmap(fd, 0)))
    os.ftruncate(fd, 0)
    with pytest.raises(OSError, match="cut short"):
        upload(HOST_DRIVER, table)
