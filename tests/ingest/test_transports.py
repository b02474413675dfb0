"""The conformance suite: a reader and a writer behave alike over every transport, in both ways."""

import sys
from functools import partial

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close

from ..support.arrays import RECORDS, assert_all_same, assert_same, noise, random_array
from ..support.links import delivered, linked, passed, segment_of

pytestmark = pytest.mark.anyio
LARGE = noise((300, 500), "<f4")


@pytest.fixture
def anyio_backend(request):
    return getattr(request, "param", "asyncio")


@pytest.fixture(params=[False, True], ids=["to the server", "to the client"])
def to_client(request):
    return request.param


@pytest.fixture(params=["tcp", "tls", "unix", "shared memory"])
def link_with(request, tmp_path, pool, to_client):
    """Its keywords are for the end that reads."""
    kind = request.param
    if kind == "shared memory" and sys.platform != "linux":
        pytest.skip("needs memfd")
    tls = request.getfixturevalue("tls") if kind == "tls" else None
    path = None if kind in ("tcp", "tls") else tmp_path / "s"

    def make(**options):
        serving = {"ssl": tls and tls.server, "shared_memory": kind != "unix", "pool": pool}
        connecting = {"ssl": tls and tls.client, "pool": pool}
        (connecting if to_client else serving).update(options)
        return linked(path, serving=serving, connecting=connecting, to_client=to_client)

    make.shares = kind == "shared memory"
    return make


async def write_all(writer, items):
    for item in items:
        await (writer.send if isinstance(item, dict) else writer.write)(item)
    await writer.aclose()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], indirect=True)
async def test_any_arrays_arrive_whole_and_in_order(link_with):
    rng = np.random.default_rng(1)
    arrays = [random_array(rng, most=3_000_000) for _ in range(80)]
    arrays += [LARGE, LARGE.T, LARGE[::2, ::-1], noise(9000, RECORDS[0]), noise(17 << 20)]
    async with link_with() as link, anyio.create_task_group() as tasks:
        tasks.start_soon(write_all, link.writer, arrays)
        names, got = zip(*[item async for item in link.reader], strict=True)
    assert_all_same(got, arrays)
    assert list(names) == [f"arr_{number}" for number in range(1, len(arrays) + 1)]
    assert all(each.flags.writeable and each.flags.aligned for each in got)
    assert any(map(segment_of, got)) == link_with.shares


@pytest.mark.parametrize("seed", range(3))
async def test_records_and_messages_are_read_in_any_way(link_with, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([3, 9000, 70_000, 400_000], 60)
    arrays = [noise(size, "<i4", number) for number, size in enumerate(sizes)]
    items = [{"a": each, "b": each[:5]} if rng.random() < 0.2 else each for each in arrays]
    async with link_with() as link, anyio.create_task_group() as tasks:
        tasks.start_soon(write_all, link.writer, items)
        reader = link.reader
        for item in items:
            way = rng.integers(6)
            if way == 0:
                await reader.skip()
            elif isinstance(item, dict):
                with pytest.raises(at.FormatError, match="a message"):
                    await reader.read()
                assert_all_same(dict(await reader.receive()), item)
            elif way == 1:
                assert_same((await reader.read(np.empty_like(item)))[1], item)
            elif way == 2:
                wide = (await reader.read(np.empty(item.shape, "i8"), cast=True))[1]
                assert_same(wide, item.astype("i8"))
            elif way == 3:
                assert_same((await reader.read_stack(1))[0], item)
            else:
                assert way == 4 or (await reader.peek()).shape == item.shape
                assert_same((await reader.read())[1], item)
        with pytest.raises(at.EndOfTensors):
            await reader.read()


async def test_a_message_holds_all_that_a_file_can(link_with):
    message = {
        "images": noise((3, 700, 500), "<u2"),
        "turned": LARGE.T,
        "swapped": noise(50_000, ">i4"),
        "brain": noise(70_001, "<u2").view(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3)),
        "label": np.array(7),
        "tokens": [noise(n, "<i4", n) for n in (0, 30_000, 5)],
        "text": ["é" * 50_000, ""],
        **{f"layer{number}": noise(300_000, "<i4", number) for number in range(3)},
    }
    async with link_with() as link:
        got = await delivered(link, message, metadata={"k": "v"})
        many = {f"t{number}": noise(1_100_000, seed=number) for number in range(34)}
        assert_all_same(dict(await delivered(link, many)), {name: many[name] for name in many})
    assert got.metadata == {"k": "v"}
    assert got.pop("text").tolist() == message.pop("text")
    assert_all_same(list(got.pop("tokens")), message.pop("tokens"))
    message["swapped"] = message["swapped"].astype("<i4")
    assert_all_same({name: got[name] for name in message}, message)
    assert (segment_of(got["images"]) is not None) == link_with.shares


async def test_results_are_the_receivers_and_inputs_the_senders(link_with):
    source, kept = np.zeros(100_000, "i4"), []
    async with link_with() as link:
        for number in range(50):
            source[:] = number
            result = await passed(link, source)
            source[:] = -1
            result += 1000
            kept += [result[::2]] * (number % 3 == 0)
    assert_close(kept, [np.full(50_000, 1000 + number, "i4") for number in range(0, 50, 3)])


@pytest.mark.parametrize("size", [0, 10, 100_000, 3 << 20])
async def test_a_reserved_array_is_written_as_its_block_ends(link_with, size):
    async def fill():
        for number in range(4):
            async with link.writer.reserve((size, 1), "u1") as array:
                await link.writer.write(np.array(number))
                array[:] = number
            assert not array.flags.writeable
        with pytest.raises(KeyError):
            async with link.writer.reserve(size, "u1") as array:
                raise KeyError
        await link.writer.aclose()

    async with link_with() as link, anyio.create_task_group() as tasks:
        tasks.start_soon(fill)
        got = [array async for _, array in link.reader]
    assert_all_same(got, [a for n in range(4) for a in (np.array(n), np.full((size, 1), n, "u1"))])


async def test_values_come_from_a_device_and_go_to_one(link_with):
    on_device = await at.to_device(LARGE, "cpu:1")
    async with link_with(device="cpu:0") as link:
        assert_same(got := await passed(link, on_device), LARGE)
        message = await delivered(link, {"a": on_device.T, "rows": [LARGE[0], LARGE[1, :9]]})
    assert segment_of(got) is None
    assert_same(message["a"], LARGE.T)
    assert_all_same(list(message["rows"]), [LARGE[0], LARGE[1, :9]])


async def test_a_refused_tensor_stays_next_until_it_is_skipped(link_with):
    limits = at.Limits(max_tensor_bytes=LARGE.nbytes - 1)
    async with link_with(limits=limits) as link, anyio.create_task_group() as tasks:
        tasks.start_soon(write_all, link.writer, [LARGE, LARGE[1:]])
        for read in link.reader.read, partial(link.reader.read, np.empty_like(LARGE)):
            with pytest.raises(at.LimitError):
                await read()
        await link.reader.skip()
        assert_all_same([array async for _, array in link.reader], [LARGE[1:]])


async def test_a_refused_write_changes_nothing(link_with):
    async with link_with() as link:
        with pytest.raises(ValueError, match="bfloat16"):
            await link.writer.write(np.zeros(100_000, ml_dtypes.bfloat16))
        with pytest.raises(ValueError, match="bfloat16"):
            async with link.writer.reserve(1 << 20, ml_dtypes.bfloat16):
                pass
        assert_same(await passed(link, LARGE), LARGE)


async def test_a_reader_that_stops_holds_back_its_sender(link_with):
    sent = 0

    async def flood():
        nonlocal sent
        while True:
            await link.writer.write(LARGE)
            sent += LARGE.nbytes

    with anyio.CancelScope() as scope:
        async with link_with() as link, anyio.create_task_group() as tasks:
            tasks.start_soon(flood)
            await link.reader.read()
            before = -1
            while before != sent and sent < 256 << 20:
                before = sent
                await anyio.sleep(0.05)
            scope.cancel()
    assert sent < 64 << 20
