import asyncio
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import (
    FaultyStream,
    check_range_readable,
    check_readable,
    check_writable,
)

from ..support.endpoints import cut
from ..support.peers import on_one_loop

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("check", [check_readable, check_range_readable])
async def test_our_streams_can_be_read(check, tmp_path):
    async def file(data):
        (tmp_path / "data").write_bytes(data)
        return await at.FileStream.open(tmp_path / "data")

    for make in (at.MemoryStream, lambda data: at.VectoredStream(cut(data, 997)), file):
        await check(make)


async def test_our_streams_can_be_written(tmp_path):
    async def content(stream):
        await stream.seek(0)
        return await stream.read_exactly(stream.size)

    await check_writable(lambda size: at.MemoryStream(bytearray(size)), content)
    await check_writable(lambda size: at.VectoredStream(block_size=4096), content)
    await check_writable(lambda size: at.FileStream.open(tmp_path / "data", "w+"), content)


async def test_a_faulty_stream_conforms_while_it_is_only_slow():
    await check_readable(partial(FaultyStream, max_read=50_000, bytes_per_second=1e9))


class Sound:
    def __init__(self, data):
        self.data, self.size, self.position = data, len(data), 0
        self.pieces = []

    async def readinto(self, buffer):
        piece = self.data[self.position : self.position + len(buffer)]
        buffer[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    async def read_ranges(self, ranges):
        for offset, buffer in ranges:
            buffer[:] = self.data[offset : offset + len(buffer)]

    async def write(self, *buffers):
        self.pieces += map(bytes, buffers)


class ReturnsNothing(Sound):
    async def readinto(self, buffer):
        await super().readinto(buffer)


class DropsTheRestOfAPiece(Sound):
    async def readinto(self, buffer):
        count = await super().readinto(buffer[:10])
        self.position += 10 - count
        return count


class EndsEarly(Sound):
    async def readinto(self, buffer):
        return 0 if self.position > 100 else await super().readinto(buffer)


class StartsOver(Sound):
    async def readinto(self, buffer):
        count = await super().readinto(buffer)
        if len(buffer) and not count:
            self.position = 0
        return count


class RaisesAtTheEnd(Sound):
    async def readinto(self, buffer):
        if self.position == self.size:
            raise EOFError
        return await super().readinto(buffer)


class ReusesTheLastBuffer(Sound):
    last = b""

    async def readinto(self, buffer):
        if self.last:
            self.last[0] = 0
        self.last = buffer
        return await super().readinto(buffer)


class WrongSize(Sound):
    def __init__(self, data):
        super().__init__(data)
        self.size += 1


class AssumesOrder(Sound):
    async def read_ranges(self, ranges):
        await super().read_ranges(
            zip(sorted(o for o, _ in ranges), [b for _, b in ranges], strict=True)
        )


class SharesAPosition(Sound):
    async def read_ranges(self, ranges):
        for self.position, buffer in ranges:
            await anyio.sleep(0)
            await self.readinto(buffer)


class SilentPastTheEnd(Sound):
    async def read_ranges(self, ranges):
        for self.position, buffer in ranges:
            await self.readinto(buffer)


class KeepsBuffers(Sound):
    async def write(self, *buffers):
        self.pieces += buffers


class WritesTheFirstOnly(Sound):
    async def write(self, *buffers):
        await super().write(*buffers[:1])


class WritesShort(Sound):
    async def write(self, *buffers):
        await super().write(*(buffer[:65536] for buffer in buffers))


async def check_sink(kind):
    await check_writable(lambda size: kind(b""), lambda stream: b"".join(stream.pieces))


@pytest.mark.parametrize(
    ("check", "kind", "message"),
    [
        (check_readable, ReturnsNothing, "an empty stream: readinto returned None"),
        (check_readable, DropsTheRestOfAPiece, "the read at offset 1: byte 0 is wrong"),
        (check_readable, EndsEarly, "it returned 0 at offset 144 of 300"),
        (check_readable, StartsOver, "it gave bytes after the end"),
        (check_readable, RaisesAtTheEnd, "it raised EOFError"),
        (check_readable, ReusesTheLastBuffer, "it wrote to a buffer after the call ended"),
        (check_range_readable, WrongSize, "size: it is 1 for 0 bytes"),
        (check_range_readable, AssumesOrder, "ranges out of order"),
        (check_range_readable, SharesAPosition, "several calls at once"),
        (check_range_readable, SilentPastTheEnd, "past the end: it raised nothing"),
        (check_sink, KeepsBuffers, "is reused after its call.: byte 0 is wrong"),
        (check_sink, WritesTheFirstOnly, "several buffers a call: .* 8 bytes, not 314"),
        (check_sink, WritesShort, "large buffers"),
    ],
)
async def test_each_breach_is_found(check, kind, message):
    await check(Sound)
    with pytest.raises(AssertionError, match=message):
        await check(kind)


@on_one_loop
async def test_a_read_that_goes_on_after_it_was_cancelled_is_found():
    class Shielded(Sound):
        async def slowly(self, buffer):
            for _ in range(20):
                await asyncio.sleep(0)
            return await super().readinto(buffer)

        async def readinto(self, buffer):
            return await asyncio.shield(self.slowly(buffer))

    with pytest.raises(AssertionError, match="a cancelled read: it wrote to a buffer after"):
        await check_readable(Shielded)


async def test_streams_are_closed_and_a_task_group_does_not_wrap_the_failure():
    events = []

    @asynccontextmanager
    async def make(data):
        async with anyio.create_task_group():
            events.append("open")
            yield EndsEarly(data)
            events.append("close")

    with pytest.raises(AssertionError, match="it returned 0"):
        await check_readable(make)
    assert events == ["open", "close"] * 2
