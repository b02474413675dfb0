import socket

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import FaultyStream

from ..support.arrays import assert_all_same, assert_same, noise, npy, random_array, safetensors
from ..support.endpoints import SEEKABLE, cut_anywhere, source_of
from ..support.peers import Feed, on_host_and_device, on_one_loop, read_all, until

pytestmark = pytest.mark.anyio

ROWS = [np.full((2, 3), index, "f4") for index in range(10)]


async def test_names_are_the_files_or_else_numbers():
    async with at.open_reader(npy(*ROWS)) as reader:
        assert [name async for name, _ in reader] == [f"arr_{index}" for index in range(10)]
    async with at.open_reader(safetensors({"z": ROWS[0], "a": ROWS[1]})) as reader:
        assert [name async for name, _ in reader] == ["z", "a"]


async def test_every_call_says_so_at_the_end():
    async with at.open_reader(npy(ROWS[0])) as reader:
        await reader.skip()
        for call in reader.read, reader.peek, reader.skip, lambda: reader.read_stack(2):
            with pytest.raises(at.EndOfTensors):
                await call()


@on_host_and_device
@pytest.mark.parametrize("size", [0, 10, 300_000])
async def test_a_record_is_given_as_soon_as_it_has_arrived(size, device, pool):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with at.open_reader(ours, device=device, pool=pool) as reader:
            for seed in range(3):
                async with anyio.create_task_group() as group:
                    group.start_soon(at.save, theirs, array := noise(size, seed=seed))
                    assert_same((await reader.read())[1], array)


async def test_peek_needs_only_the_header_and_consumes_nothing():
    data = npy(ROWS[1])
    async with at.open_reader(feed := Feed(data[:128])) as reader:
        assert await reader.peek() == await reader.peek() == at.TensorSpec("arr_0", "f4", (2, 3))
        feed.put(data[128:])
        assert_same((await reader.read())[1], ROWS[1])


@on_host_and_device
@pytest.mark.parametrize("seed", range(12))
async def test_any_mix_of_calls_sees_the_records_in_order(seed, device, tmp_path, pool):
    rng = np.random.default_rng(seed)
    arrays = []
    for _ in range(10):
        like = random_array(rng, ["f4", "i8", "u1"])
        order = "F" if like.flags.fnc else "C"
        count = rng.choice([1, 2, 7])
        arrays += [noise(like.shape, like.dtype, each).copy(order) for each in range(count)]
    names = [f"arr_{index}" for index in range(len(arrays))]
    data = npy(*arrays) if seed % 3 else safetensors(dict(zip(names, arrays, strict=True)))
    kind = ["path", "socket", "Readable", "RangeReadable"][seed % 4]
    options = {"device": device, "pool": pool, "read_ahead": rng.choice([0, 5000, 1 << 24])}
    index, kept = 0, []
    async with source_of(kind, cut_anywhere(data, rng), tmp_path) as source:
        async with at.open_reader(source, **options) as reader:
            while index < len(arrays):
                name, array, taken = names[index], arrays[index], 1
                match rng.integers(5):
                    case 0:
                        assert await reader.peek() == at.TensorSpec(name, array.dtype, array.shape)
                        taken = 0
                    case 1:
                        await reader.skip()
                    case 2:
                        wanted = rng.integers(1, 6)
                        alike = [
                            (each.dtype, each.shape) == (array.dtype, array.shape)
                            for each in arrays[index : index + wanted]
                        ]
                        taken = [*alike, False].index(False)
                        stack = np.stack(arrays[index : index + taken])
                        kept.append((await reader.read_stack(wanted), stack))
                    case choice:
                        out = np.empty(array.shape, array.dtype) if choice == 3 else None
                        found, result = await reader.read(out)
                        assert found == name
                        assert out is None or result is out
                        kept.append((result, array))
                index += taken
            assert await read_all(reader) == []
    assert_all_same(*zip(*kept, strict=True))


async def test_read_stack_waits_for_n_records_or_a_change_of_shape():
    stacks = []

    async def stack(n):
        stacks.append(await reader.read_stack(n))

    async with at.open_reader(feed := Feed(npy(*ROWS[:2]))) as reader:
        async with anyio.create_task_group() as group:
            group.start_soon(stack, 3)
            await until(lambda: feed.starved)
            assert not stacks
            feed.put(npy(*ROWS[2:5]) + npy(noise(100))[:128])
        await stack(10**12)
        with pytest.raises(ValueError, match="at least 1"):
            await stack(0)
    assert_all_same(stacks, [np.stack(ROWS[:3]), np.stack(ROWS[3:5])])


@pytest.mark.parametrize("error", [ConnectionResetError, ZeroDivisionError])
async def test_read_stack_gives_what_came_before_a_failure(error):
    async def pieces():
        yield npy(*ROWS[:3])
        raise error

    async with at.open_reader(pieces()) as reader:
        assert_same(await reader.read_stack(5), np.stack(ROWS[:3]))
        for _ in range(2):
            with pytest.raises(error):
                await reader.read_stack(5)


@pytest.mark.parametrize("size", [10, 300_000])
async def test_a_mismatched_out_leaves_the_tensor_next(size):
    array = noise(size)
    async with at.open_reader(FaultyStream(npy(array))) as reader:
        with pytest.raises(ValueError, match=rf"uint8 \({size},\).*int8"):
            await reader.read(np.empty(size, "i1"))
        assert_same((await reader.read())[1], array)


async def test_a_tensor_past_a_limit_can_be_skipped():
    feed = FaultyStream(npy(ROWS[0], noise(1000), ROWS[1]))
    async with at.open_reader(feed, limits=at.Limits(max_tensor_bytes=100)) as reader:
        assert_same((await reader.read())[1], ROWS[0])
        for _ in range(2):
            with pytest.raises(at.LimitError):
                await reader.read()
        await reader.skip()
        assert_all_same(await read_all(reader), [ROWS[1]])


@on_host_and_device
async def test_tasks_that_share_a_reader_get_each_record_once(device, pool):
    arrays = [np.full(20_000 if index % 7 == 0 else 3, index) for index in range(200)]
    found = {}

    async def consume():
        async for name, array in reader:
            assert name not in found
            found[name] = array

    async with at.open_reader(npy(*arrays), device=device, pool=pool) as reader:
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(consume)
    assert_all_same([found[f"arr_{index}"] for index in range(200)], arrays)


@on_one_loop
@pytest.mark.parametrize("kind", SEEKABLE)
async def test_a_seekable_stream_is_left_at_the_first_record_not_handed_out(kind, tmp_path):
    async with source_of(kind, [npy(*ROWS)], tmp_path) as source:
        async with at.open_reader(source) as reader:
            await reader.read()
            await reader.read_stack(2)
            await reader.peek()
        assert_same(await at.load(source), ROWS[3])


@on_host_and_device
@pytest.mark.parametrize("size", [1000, 200_000])
async def test_a_slow_consumer_slows_the_source(size, device, pool):
    record, budget = npy(noise(size)), 1 << 20
    feed = FaultyStream(record * ((12 << 20) // size))
    taken = 0
    async with at.open_reader(feed, read_ahead=budget, device=device, pool=pool) as reader:
        for _ in range(4):
            taken += len(await reader.read_stack((1 << 20) // size))
            await until(lambda: not pool.stats().in_flight)
            # Beyond the budget: the last batch that was decoded, and the bytes buffered after it.
            assert feed.tell() - taken * len(record) <= budget + (2 << 20)


async def test_the_next_tensors_are_read_while_the_consumer_is_busy():
    data = npy(*[noise(200_000)] * 5)
    async with at.open_reader(feed := Feed(data)) as reader:
        await reader.read()
        await until(lambda: feed.starved)
        assert feed.given == len(data)


async def test_a_long_run_of_buffered_records_lets_other_tasks_run(pool):
    seen = set()

    async def bystander():
        while True:
            seen.add(count)
            await anyio.lowlevel.checkpoint()

    count = 0
    async with at.open_reader(npy(np.array(1)) * 5000, pool=pool) as reader:
        await reader.read()
        await until(lambda: not pool.stats().in_flight)
        async with anyio.create_task_group() as group:
            group.start_soon(bystander)
            async for _ in reader:
                count += 1
            group.cancel_scope.cancel()
    assert count == 4999
    assert seen - {0, 4999}


async def test_a_short_stack_does_not_keep_the_room_for_a_full_one():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with at.open_reader(ours) as reader, at.open_writer(theirs) as writer:
            await writer.write(np.ones(32 << 10, "u1"))
            stack = await reader.read_stack(900, max_delay=0)
    assert stack.shape == (1, 32 << 10)
    assert (stack if stack.base is None else stack.base).nbytes <= 2 << 20
