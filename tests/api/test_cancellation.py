import asyncio
import os
import socket
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from _asyncio_tensors_pytest import _watched_pool
from asyncio_tensors._core.gil import this_thread

from ..support.arrays import (
    assert_all_same,
    assert_same,
    assert_same_bytes,
    noise,
    npy,
    safetensors,
)
from ..support.cancelling import every_way
from ..support.children import run_child
from ..support.endpoints import cut, source_of
from ..support.peers import (
    Drain,
    Feed,
    cancel_when,
    on_asyncio,
    on_host_and_device,
    open_files,
    open_under,
    read_all,
    until,
)

pytestmark = pytest.mark.anyio

A = noise(300_000)


@pytest.fixture
def pool(request):
    """Slots so small that a modest tensor takes several."""
    yield from _watched_pool(request, staging_bytes=256 << 10)


def assert_idle(pool):
    stats = pool.stats()
    assert (stats.slots_in_use, stats.in_flight) == (0, 0)


@every_way
@pytest.mark.parametrize(
    ("kind", "device"),
    [
        *((kind, None) for kind in ("path", "bytes", "file", "socket", "Readable")),
        *((kind, "cpu:0") for kind in ("path", "socket", "Readable")),
    ],
)
async def test_a_load_cancelled_at_any_step_leaves_nothing_behind(
    kind, device, canceller, tmp_path, pool
):
    await pool.run(anyio.sleep, 0)  # the loop opens its own descriptors
    outs = []
    for step in canceller.steps():
        out = np.zeros_like(A)
        async with source_of(kind, cut(npy(A), 100_000), tmp_path) as source:
            before = set(open_files()), open_under(tmp_path)
            if await canceller.cancels(
                step, partial(at.load, source, out=out, device=device, pool=pool)
            ):
                out[:] = 0
                outs.append(out)
            else:
                assert_same(out, A)
            assert set(open_files()) <= before[0]
            assert open_under(tmp_path) == before[1]
            assert_idle(pool)
    await pool.aclose()
    assert outs
    assert not any(out.any() for out in outs)


@every_way
@pytest.mark.parametrize("call", ["load_dict", "load_many"])
async def test_parallel_reads_cancelled_at_any_step_leave_nothing_behind(
    call, canceller, tmp_path, pool
):
    arrays = {"large": noise(9 << 20), "small": noise(10), "strided": noise(100_000)}
    (tmp_path / "all").write_bytes(safetensors(arrays))
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(npy(array))
    probes = []
    for step in canceller.steps():
        out = {name: np.zeros(array.shape, "u1") for name, array in arrays.items()}
        out["strided"] = out["strided"][::-1]
        if call == "load_dict":
            load = partial(at.load_dict, tmp_path / "all", out=out)
        else:
            load = partial(at.load_many, [tmp_path / name for name in out], out=[*out.values()])
        if await canceller.cancels(step, partial(load, pool=pool)):
            for array in out.values():
                probes.append(array[::100_000])
                probes[-1][:] = 0
        else:
            assert_all_same(out, arrays)
        assert not open_under(tmp_path)
        assert_idle(pool)
    await pool.aclose()
    assert probes
    assert not any(probe.any() for probe in probes)


@every_way
@on_host_and_device
@pytest.mark.parametrize("call", ["save", "writer"])
async def test_a_save_cancelled_at_any_step_leaves_a_whole_file(
    call, device, canceller, tmp_path, pool
):
    path, array = tmp_path / "a.npy", await at.to_device(A, device)

    async def write():
        async with at.open_writer(path, pool=pool) as writer:
            await writer.write(array)

    old = 0
    for step in canceller.steps():
        path.write_bytes(b"old")
        save = write if call == "writer" else partial(at.save, path, array, pool=pool)
        if await canceller.cancels(step, save) and path.read_bytes() == b"old":
            old += 1
        else:
            assert_same_bytes(path.read_bytes(), npy(A))
        assert os.listdir(tmp_path) == ["a.npy"]
        assert not open_under(tmp_path)
        assert_idle(pool)
    assert old


@every_way
@on_host_and_device
async def test_a_reader_cancelled_at_any_step_of_its_life_releases_all(
    device, canceller, tmp_path, pool
):
    (path := tmp_path / "a.npy").write_bytes(npy(A[:10], A[:100_000]))

    async def read():
        async with at.open_reader(path, device=device, pool=pool) as reader:
            await reader.read()
            await reader.read()

    for step in canceller.steps():
        await canceller.cancels(step, read)
        assert not open_under(tmp_path)
        assert pool.stats().slots_in_use == 0
    await until(lambda: not pool.stats().in_flight)


@every_way
@on_host_and_device
@pytest.mark.parametrize("kind", ["path", "Readable"])
@pytest.mark.parametrize("call", ["read", "read_stack"])
async def test_a_cancelled_read_loses_nothing(call, kind, device, canceller, tmp_path, pool):
    arrays = [noise(70_000, seed=seed) for seed in range(3)] + [A[:9], A[9:18], A[18:27]]

    async def take():
        found.extend(
            await reader.read_stack(3) if call == "read_stack" else [(await reader.read())[1]]
        )

    for step in canceller.steps():
        found = []
        async with source_of(kind, cut(npy(*arrays), 50_000), tmp_path) as source:
            async with at.open_reader(source, read_ahead=0, device=device, pool=pool) as reader:
                # A checkpoint is due. Else the pool may be done before the call needs to wait.
                this_thread.checkpoint_at = 0
                await canceller.cancels(step, take)
                found += await read_all(reader)
        assert_all_same(found, arrays)


@on_host_and_device
@pytest.mark.parametrize("size", [100, 1_100_000])
async def test_rows_that_a_cancelled_read_stack_held_keep_their_names(size, device, pool):
    arrays = [noise((size // 10, 10), seed=seed).T for seed in range(4)]
    data = npy(*arrays)
    async with at.open_reader(feed := Feed(data[:-5]), device=device, pool=pool) as reader:
        await cancel_when(lambda: feed.starved, reader.read_stack, 4)
        feed.put(data[-5:], end=True)
        found = {name: array async for name, array in reader}
    assert_all_same(found, {f"arr_{index}": array for index, array in enumerate(arrays)})


@on_asyncio
async def test_a_read_ahead_cancelled_from_outside_never_skips_a_tensor_silently():
    data = npy(A, A[:10])
    async with at.open_reader(feed := Feed(data[:1000])) as reader:
        before = asyncio.all_tasks()
        await cancel_when(lambda: feed.starved, reader.read)
        for task in asyncio.all_tasks() - before:
            task.cancel()
        await anyio.wait_all_tasks_blocked()
        feed.put(data[1000:], end=True)
        with pytest.raises((at.TensorIOError, RuntimeError)):
            await reader.read()


@on_host_and_device
@pytest.mark.parametrize("arrived", [0, 50, 128])
async def test_a_read_into_cancelled_before_any_value_loses_nothing(arrived, device, pool):
    data, out = npy(A), np.zeros_like(A)
    async with at.open_reader(feed := Feed(data[:arrived]), device=device, pool=pool) as reader:
        await cancel_when(lambda: feed.starved, reader.read, out)
        feed.put(data[arrived:], end=True)
        assert_all_same(await read_all(reader), [A])
    assert not out.any()


@on_host_and_device
async def test_a_read_into_cancelled_part_way_breaks_the_reader(device, pool):
    data, out = npy(A, A), np.zeros_like(A)
    async with at.open_reader(feed := Feed(data[:200_000]), device=device, pool=pool) as reader:
        await cancel_when(lambda: feed.starved, reader.read, out)
        out[:] = 0
        feed.put(data[200_000:], end=True)
        for call in reader.read, reader.peek, reader.skip, partial(reader.read_stack, 1):
            with pytest.raises(at.TensorIOError, match=r"broken.*arr_0"):
                await call()
    assert not out.any()


@on_host_and_device
@pytest.mark.parametrize("size", [1000, 300_000])
async def test_a_write_cancelled_part_way_breaks_the_writer(size, device, pool):
    drain, array = Drain(room=200), await at.to_device(A[:size], device)
    async with at.open_writer(drain, pool=pool) as writer:
        await cancel_when(lambda: drain.stalled, writer.write, array)
        drain.resume()
        for call in partial(writer.write, array), writer.flush:
            with pytest.raises(at.TensorIOError, match=r"broken.*arr_0"):
                await call()
    assert_idle(pool)


async def test_closing_says_so_if_a_cancelled_write_broke_the_writer_unnoticed():
    drain = Drain(room=200)
    async with at.open_writer(drain) as writer:
        await cancel_when(lambda: drain.stalled, writer.write, A)
        with pytest.raises(at.TensorIOError, match="broken"):
            await writer.aclose()


@every_way
@pytest.mark.parametrize("size", [1000, 200_000])
async def test_a_cancelled_write_can_be_tried_again_or_has_broken_the_writer(
    canceller, tmp_path, size
):
    path, strided, other = tmp_path / "a.safetensors", np.ones((size, 2))[:, 0], np.zeros(size)
    specs = [at.TensorSpec(name, "f8", (size,)) for name in "ab"]
    for step in canceller.steps():
        with suppress(at.TensorIOError):
            async with at.open_writer(path, specs=specs) as writer:
                if await canceller.cancels(step, partial(writer.write, strided)):
                    await writer.write(strided)
                await writer.write(other)
            assert_same((await at.load_dict(path))["b"], other)
    assert path.exists()


@on_asyncio
@pytest.mark.parametrize("cancel", [True, False])
async def test_closing_beside_a_flush_still_ends_the_file(cancel, monkeypatch):
    async def stalled():
        monkeypatch.undo()
        began.set()
        await anyio.sleep_forever()

    began = anyio.Event()
    drain = Drain()
    async with at.open_writer(drain, format="npz") as writer:
        await writer.write(A[:5], "a")
        monkeypatch.setattr(writer._output, "flush", stalled)
        flusher = asyncio.ensure_future(writer.flush())
        await began.wait()
        if cancel:
            flusher.cancel()
    await asyncio.gather(flusher, return_exceptions=True)
    assert_same((await at.load_dict(bytes(drain.data)))["a"], A[:5])


async def test_a_write_cancelled_while_waiting_its_turn_changes_nothing():
    drain = Drain(room=200)
    async with at.open_writer(drain) as writer:
        async with anyio.create_task_group() as group:
            group.start_soon(writer.write, A)
            await until(lambda: drain.stalled)
            with anyio.move_on_after(0):
                await writer.write(A[:1])
            drain.resume()
        await writer.write(A[:2])
    assert_same_bytes(drain.data, npy(A, A[:2]))


async def test_a_save_to_a_socket_that_nobody_reads_can_be_cancelled(pool):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with anyio.move_on_after(0.05) as scope:
            await at.save(ours, noise(8 << 20), pool=pool)
        assert scope.cancelled_caught
    assert_idle(pool)


async def test_a_call_in_a_cancelled_scope_does_nothing(tmp_path):
    stream = at.MemoryStream(npy(A[:5]))
    for call in partial(at.load, stream), partial(at.save, tmp_path / "a.npy", A):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await call()
        assert scope.cancelled_caught
    assert (stream.tell(), os.listdir(tmp_path)) == (0, [])


def test_a_fifo_with_no_peer_times_out_and_the_process_exits(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    code = """
        async def read(path):
            async with at.open_reader(path) as reader:
                await reader.read()

        async def main(path):
            for call in at.load, at.load_dict, read, lambda path: at.save(path, np.arange(3)):
                try:
                    async with asyncio.timeout(0.1):
                        await call(path)
                except TimeoutError:
                    print("timeout")

        asyncio.run(main(sys.argv[1]))
    """
    assert run_child(code, tmp_path / "fifo").split() == ["timeout"] * 4
