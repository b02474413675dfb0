"""Bounds on memory. Peaks are those of a child process, above what it held after its imports."""

import gc
import os
import sys
import tracemalloc

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._runtime.free_threading import FREE_THREADED

from ..support.arrays import entry, npy, npy_header, owner_bytes, raw_safetensors, safetensors
from ..support.children import run_child
from ..support.endpoints import iterate
from ..support.peers import Feed, cancel_when, on_host_and_device, on_one_loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")

MIB = 1 << 20
RING, READ_AHEAD = 32 * MIB, 16 * MIB
OVERHEAD = 8 * MIB
"""Threads, their loop, and the buffer for headers."""
LATE = 48 * MIB if FREE_THREADED else 0
"""Buffers that were dropped, and wait for the thread that made them."""

PEAK = """
        def status(field):
            with open("/proc/self/status") as file:
                return 1024 * int(dict(line.split(":") for line in file)[field].split()[0])

        def peak_of(call):
            before = status("VmRSS")
            asyncio.run(call())
            return status("VmHWM") - before

        device = None if sys.argv[1] == "None" else sys.argv[1]
        pool = at.ProactorPool(staging_bytes=32 << 20)
"""


def sparse(path, records):
    with open(path, "wb") as file:
        for header, nbytes in records:
            file.write(header)
            file.seek(nbytes - 1, os.SEEK_CUR)
            file.write(b"\xab")
    return path


@on_host_and_device
@pytest.mark.slow
def test_a_4_gib_stream_stays_within_the_ring_the_read_ahead_and_two_tensors(device):
    code = """
        import socket

        file = io.BytesIO()
        np.save(file, np.full(32 << 20, 7, "u1"))
        ours, theirs = socket.socketpair()

        def produce():
            with theirs:
                for _ in range(128):
                    theirs.sendall(file.getbuffer())

        async def consume():
            total = 0
            async with at.open_reader(ours, device=device, pool=pool) as reader:
                async for _, array in reader:
                    assert array[0] == array[-1] == 7
                    total += array.nbytes
                    del array
                    if total == 64 << 20:  # lag, so that the reader goes as far as it may
                        while pool.stats().in_flight:
                            await asyncio.sleep(0.01)
            assert total == 4 << 30

        threading.Thread(target=produce).start()
        with ours:
            print(peak_of(consume))
    """
    peak = int(run_child(PEAK + code, device))
    assert 24 * MIB <= peak <= (RING if device else 0) + READ_AHEAD + 2 * 32 * MIB + LATE


@on_host_and_device
@pytest.mark.slow
def test_memory_stays_flat_over_500_tensors_of_mixed_sizes(device, tmp_path):
    sizes = [int(size) for size in (8 * MIB) ** np.random.default_rng(0).random(500) ** 0.3]
    path = sparse(tmp_path / "a", [(npy_header((size,)), size) for size in sizes])
    code = """
        async def consume():
            async with at.open_reader(sys.argv[2], device=device, pool=pool) as reader:
                assert [array[-1] async for _, array in reader] == [0xAB] * 500

        print(peak_of(consume))
    """
    bound = (RING if device else 0) + READ_AHEAD + 2 * max(sizes) + OVERHEAD
    assert sum(sizes) > 5 * bound
    assert int(run_child(PEAK + code, device, path)) <= bound + LATE


@on_host_and_device
@pytest.mark.slow
def test_load_dict_peaks_near_its_payload(device, tmp_path):
    header, payload = {}, 0
    for index, size in enumerate([150 * MIB] + [3000, 2 * MIB + 4096, 9 * MIB, 100_000] * 30):
        header[str(index)] = entry("U8", [size], payload, payload + size)
        payload += size
    path = sparse(tmp_path / "a", [(raw_safetensors(header), payload)])
    code = """
        async def load():
            assert (await at.load_dict(sys.argv[2], device=device, pool=pool))["120"][-1] == 0xAB

        print(peak_of(load))
    """
    assert payload <= int(run_child(PEAK + code, device, path)) <= 1.05 * payload + 64 * MIB


def test_saving_a_strided_array_makes_no_dense_copy():
    code = """
        array = np.ones((8192, 32768), "u1")[:, :16384]
        print(peak_of(lambda: at.save(os.devnull, array, pool=pool)))
    """
    assert int(run_child(PEAK + code, None)) <= 2 * RING + LATE


@pytest.mark.slow
def test_a_tensor_past_2_gib_keeps_its_exact_tail(tmp_path):
    size = 2**31 + 4096
    path = sparse(tmp_path / "in", [(npy_header((size,)), size)])
    code = """
        array = at.sync.load(sys.argv[1])
        print(len(array), array[-3:].tobytes().hex())
        at.sync.save(sys.argv[1], array)
    """
    try:
        assert run_child(code, path) == f"{size} 0000ab"
        written = np.load(path, mmap_mode="r")
        assert (len(written), written[-3:].tobytes()) == (size, b"\0\0\xab")
    finally:
        path.unlink()


@pytest.mark.anyio
@on_one_loop
@on_host_and_device
async def test_one_result_keeps_at_most_2_mib_of_the_others_alive(device):
    row = np.zeros(1000, "f4")
    data = npy(row) * 2000
    kept = [*(await at.load_dict(data, device=device)).values()]
    kept += (
        await at.load_dict(safetensors({str(i): row for i in range(999)}), device=device)
    ).values()
    async with at.open_reader(feed := Feed(data), device=device) as reader:
        kept.append(await reader.read_stack(2))
        await cancel_when(lambda: feed.starved, reader.read_stack, 5000)
        kept += [(await reader.read())[1], await reader.read_stack(2)]
    assert max(owner_bytes(array) - array.nbytes for array in kept) <= 2 * MIB


@pytest.mark.anyio
@on_one_loop
@pytest.mark.parametrize("kind", ["one chunk", "memory", "file"])
async def test_nor_does_a_small_result_that_follows_large_ones(kind, tmp_path):
    data = npy(np.ones(200_000, "u1")) * 40 + npy(np.ones(1000, "u1")) * 6000
    (path := tmp_path / "a.npy").write_bytes(data)

    def source():
        return iterate([data]) if kind == "one chunk" else data if kind == "memory" else path

    kept = [*(await at.load_dict(source())).values()]
    async with at.open_reader(source()) as reader:
        kept += [array async for _, array in reader]
    assert len(kept) == 2 * 6040
    assert max(owner_bytes(array) - array.nbytes for array in kept) <= 2 * MIB


@pytest.mark.anyio
@on_one_loop
async def test_calls_leave_nothing_behind(tmp_path, pool):
    async def calls():
        for _ in range(20):
            await at.save(tmp_path / "a", np.zeros(100_000), pool=pool)
            await at.load_dict(tmp_path / "a", device="cpu:0", pool=pool)
            async with at.open_reader(tmp_path / "a", pool=pool) as reader:
                await reader.read()
        await pool.run(anyio.sleep, 0)

    await calls()
    gc.disable()  # a result that only the cycle collector frees is as good as leaked
    tracemalloc.start()
    try:
        await calls()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        assert sum(trace.size for trace in traces) < 3 * 800_000
    finally:
        tracemalloc.stop()
        gc.enable()
