import io
import os

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import NUMBERS, assert_same, assert_same_bytes, noise, npy
from ..support.endpoints import cut
from ..support.peers import on_host_and_device, on_one_loop, open_under
from ..support.system import replaced

pytestmark = pytest.mark.anyio

DATA = bytes(range(100))
PAST_IOV_MAX = 3000


@pytest.fixture(params=["MemoryStream", "VectoredStream", "FileStream"])
async def stream_of(request, tmp_path):
    opened = []

    async def make(data):
        if request.param == "MemoryStream":
            return at.MemoryStream(bytearray(data))
        if request.param == "VectoredStream":
            return at.VectoredStream(cut(bytearray(data), 7), block_size=5)
        (tmp_path / "stream").write_bytes(data)
        opened.append(await at.FileStream.open(tmp_path / "stream", "r+"))
        return opened[-1]

    yield make
    for stream in opened:
        await stream.aclose()
    assert not open_under(tmp_path)


async def test_an_empty_stream_is_at_its_end_before_and_after_a_load(stream_of):
    stream = await stream_of(b"")
    assert stream.at_end
    with pytest.raises(at.EndOfTensors):
        await at.load(stream)
    assert stream.at_end


@pytest.mark.parametrize("count", [1, 3])
async def test_each_load_consumes_its_own_record(count, stream_of):
    arrays = [np.arange(size) for size in range(1, count + 1)]
    stream = await stream_of(npy(*arrays))
    for index, array in enumerate(arrays):
        assert not stream.at_end
        assert_same(await at.load(stream), array)
        assert stream.tell() == len(npy(*arrays[: index + 1]))
    assert stream.at_end


@on_host_and_device
async def test_records_go_to_a_device_and_back_into_small_blocks_unchanged(device, pool):
    shapes = [(), (0,), (1,), (2, 1), (8, 1), (2, 2), (2, 2, 1)]
    data = npy(*(noise(shape, dtype) for shape, dtype in zip(shapes * 2, NUMBERS, strict=True)))
    source, target = at.MemoryStream(data), at.VectoredStream(block_size=64)
    while not source.at_end:
        array = await at.load(source, device=device, pool=pool)
        await at.save(target, await at.to_device(array, None, pool=pool), pool=pool)
    assert target.getvalue() == data
    assert {len(block) for block in target.blocks[:-1]} == {64}


async def test_any_calls_do_what_they_do_to_a_bytesio(stream_of):
    stream, model = await stream_of(DATA), io.BytesIO(DATA)
    assert all(isinstance(stream, each) for each in (at.Readable, at.Writable, at.RangeReadable))
    rng = np.random.default_rng(0)
    for _ in range(100):
        size, place = rng.integers(100 - model.tell() + 1), int(rng.integers(101))
        match rng.integers(5):
            case 0:
                ours, theirs = bytearray(place), bytearray(place)
                assert (await stream.readinto(ours), ours) == (model.readinto(theirs), theirs)
            case 1:
                assert await stream.read_exactly(size) == model.read(size)
            case 2:
                await stream.write(*cut(data := rng.bytes(size), 9), b"")
                model.write(data)
            case 3:
                await stream.read_ranges(
                    [(place, tail := bytearray(100 - place)), (0, head := bytearray(place))]
                )
                assert head + tail == model.getvalue()
            case 4:
                whence = int(rng.integers(3))
                offset = place - (0, model.tell(), 100)[whence]
                assert await stream.seek(offset, whence) == model.seek(offset, whence)
        assert (stream.tell(), stream.at_end, stream.size) == (
            model.tell(),
            model.tell() == 100,
            100,
        )


async def test_a_refused_call_leaves_the_position(stream_of):
    stream = await stream_of(DATA)
    await stream.seek(90)
    with pytest.raises(at.TruncatedError, match=r"11 bytes.*found 10"):
        await stream.read_exactly(11)
    with pytest.raises(at.TruncatedError):
        await stream.read_ranges([(99, bytearray(2))])
    with pytest.raises(ValueError, match="before the start"):
        await stream.seek(-91, 1)
    with pytest.raises(ValueError, match="whence"):
        await stream.seek(0, 3)
    with pytest.raises(at.FormatError):
        await at.load(stream)
    assert stream.tell() == 90


async def test_a_closed_stream_says_so(stream_of):
    stream = await stream_of(DATA)
    await stream.aclose()
    await stream.aclose()
    for call in lambda: stream.read_exactly(1), lambda: stream.write(b"a"), lambda: at.load(stream):
        with pytest.raises(ValueError, match="closed"):
            await call()


async def test_writes_from_several_tasks_do_not_overlap(stream_of):
    stream = await stream_of(DATA)
    async with anyio.create_task_group() as group:
        for index in range(10):
            group.start_soon(stream.write, bytes([index]) * 10)
    await stream.seek(0)
    assert sorted(cut(await stream.read_exactly(100), 10)) == [bytes([i]) * 10 for i in range(10)]


async def test_a_memory_stream_refuses_to_go_past_its_end():
    stream = at.MemoryStream(buffer := bytearray(DATA))
    await stream.seek(98)
    for call in (
        lambda: stream.write(b"a", b"bc"),
        lambda: stream.seek(101),
        lambda: at.save(stream, np.arange(3)),
    ):
        with pytest.raises(ValueError, match="past the end"):
            await call()
        assert (buffer, stream.tell()) == (DATA, 98)


async def test_a_vectored_stream_grows_with_zeros_in_a_gap():
    stream = at.VectoredStream([first := bytearray(b"ab")], block_size=4)
    await stream.write(b"x")
    await stream.seek(9)
    await stream.write(b"yz")
    assert (stream.getvalue(), first) == (b"xb" + bytes(7) + b"yz", b"xb")


async def test_a_stream_that_is_not_writable_refuses_writes(tmp_path):
    (tmp_path / "a").write_bytes(data := bytes(1000))
    async with await at.FileStream.open(tmp_path / "a") as file:
        for stream in file, at.MemoryStream(data), at.VectoredStream([data]):
            with pytest.raises(io.UnsupportedOperation):
                await stream.write(b"a")
            with pytest.raises(io.UnsupportedOperation):
                await at.save(stream, np.arange(3))
            assert await stream.read_exactly(1000) == bytes(1000)


@on_one_loop
async def test_the_modes_of_a_file_stream(tmp_path):
    path = tmp_path / "a"
    for mode, expected in ("x", b"x"), ("ab", b"xab"), ("r+", b"r+b"), ("w", b"w"):
        async with await at.FileStream.open(path, mode) as stream:
            await stream.write(mode.encode())
        assert path.read_bytes() == expected
    async with await at.FileStream.open(path, "w") as stream:
        with pytest.raises(io.UnsupportedOperation):
            await stream.read_exactly(0)
    os.mkfifo(tmp_path / "fifo")
    for name, mode, error in [
        ("a", "x", FileExistsError),
        ("a", "rt", ValueError),
        ("absent", "r", FileNotFoundError),
        ("fifo", "r", io.UnsupportedOperation),
    ]:
        with pytest.raises(error):
            await at.FileStream.open(tmp_path / name, mode)


@on_one_loop
@pytest.mark.parametrize("most", [1 << 30, 1000], ids=["whole", "short"])
@pytest.mark.usefixtures("patchable_writes")
async def test_scatter_and_gather_past_iov_max(most, tmp_path, monkeypatch):
    widths = {"preadv": [], "pwritev": []}

    def spy(name, real):
        def call(fd, views, offset):
            widths[name].append(len(views))
            if sum(map(len, views)) > most:
                views = [*views[: most // 5], views[most // 5][:2]]
            return real(fd, views, offset)

        return call

    def read(preadv, fd, vector, count, offset):
        widths["preadv"].append(count)
        return preadv(fd, vector, min(count, most // 5), offset)

    monkeypatch.setattr(os, "pwritev", spy("pwritev", os.pwritev))
    data = noise(5 * PAST_IOV_MAX).tobytes()
    ranges = [(5 * index, bytearray(5)) for index in range(PAST_IOV_MAX)]
    async with await at.FileStream.open(tmp_path / "a", "w+") as stream:
        await stream.write(*cut(data, 5))
        with replaced("preadv", read):
            await stream.read_ranges(ranges)
    assert (tmp_path / "a").read_bytes() == b"".join(buffer for _, buffer in ranges) == data
    assert max(widths["preadv"]) == max(widths["pwritev"]) == 1024


@on_one_loop
async def test_a_tensor_crosses_more_blocks_than_iov_max():
    array = noise(64 * PAST_IOV_MAX)
    await at.save(stream := at.VectoredStream(block_size=64), array)
    assert_same_bytes(stream.getvalue(), npy(array))
    assert_same(await at.load(at.VectoredStream(stream.blocks)), array)


@on_one_loop
async def test_files_work_without_the_calls_that_only_some_systems_have(tmp_path, monkeypatch):
    for name in "RWF_NOWAIT", "O_TMPFILE", "posix_fallocate", "posix_fadvise":
        monkeypatch.delattr(os, name, raising=False)
    for array in noise(100_000), noise(9 << 20):
        await at.save(tmp_path / "a", array)
        for loaded in await at.load_many([tmp_path / "a"] * 2):
            assert_same(loaded, array)
    assert os.listdir(tmp_path) == ["a"]
