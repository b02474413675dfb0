import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import FaultyStream, assert_close

from ..support.arrays import npy
from ..support.peers import cancel_when, on_trio

pytestmark = pytest.mark.anyio

ARRAY = np.arange(100)
RECORD = npy(ARRAY)


async def counts(stream, size=1000):
    found = []
    while count := await stream.readinto(bytearray(size)):
        found.append(count)
    return found


async def test_short_reads_and_a_cut():
    assert await counts(FaultyStream(bytes(10), max_read=4)) == [4, 4, 2]
    assert await counts(FaultyStream(bytes(10), max_read=4, cut_at=5)) == [4, 1]
    with pytest.raises(at.TruncatedError):
        await at.load(FaultyStream(RECORD, cut_at=len(RECORD) - 1))


@pytest.mark.parametrize("error", [None, KeyError("mine")])
async def test_all_before_an_error_arrives_and_the_error_stays(error):
    stream = FaultyStream(RECORD * 2, error_at=len(RECORD) + 5, error=error)
    assert_close(await at.load(stream), ARRAY)
    for _ in range(2):
        with pytest.raises(ConnectionResetError if error is None else KeyError):
            await at.load(stream)
        assert stream.tell() == len(RECORD) + 5


async def test_a_stall_lasts_until_cancelled():
    stream = FaultyStream(RECORD, stall_at=200)
    await cancel_when(lambda: stream.tell() == 200, at.load, stream)
    assert stream.tell() == 200


async def test_a_cancelled_read_consumes_nothing():
    stream, buffer = FaultyStream(b"abc", delay=60), bytearray(3)
    with anyio.move_on_after(0.001):
        await stream.readinto(buffer)
    assert (stream.tell(), buffer) == (0, bytes(3))


@on_trio
@pytest.mark.parametrize(
    ("options", "seconds"),
    [({"delay": 2, "max_read": 250}, 10), ({"bytes_per_second": 200}, 5), ({}, 0)],
)
def test_delays_and_rates_on_a_virtual_clock(options, seconds, anyio_backend):
    import trio.testing

    async def main():
        stream = FaultyStream(bytes(1000), **options)
        await anyio.sleep(100)  # idle time earns no credit
        assert sum(await counts(stream)) == 1000
        return anyio.current_time() - 100

    clock = trio.testing.MockClock(autojump_threshold=0)
    assert trio.run(main, clock=clock) == pytest.approx(seconds)


@pytest.mark.parametrize(
    "options",
    [
        {"max_read": 0},
        {"delay": -1},
        {"bytes_per_second": 0},
        {"cut_at": -1},
        {"error_at": 4},
        {"stall_at": 4},
        {"error": OSError()},
    ],
)
def test_a_fault_that_could_not_happen_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FaultyStream(b"abc", **options)
