"""The library's streams are ordered with those of the caller's framework."""

import io

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from .rigs import Gate, npy, pieces, same, until, values

pytestmark = pytest.mark.anyio

SIZE = 200_000


@pytest.fixture(params=["non-blocking", "default", "per-thread"])
def stream(request, cuda):
    kinds = cuda.cupy.cuda.Stream
    chosen = {"default": kinds.null, "per-thread": kinds.ptds}.get(request.param) or cuda.stream()
    yield chosen
    chosen.synchronize()


async def _save(cuda, array, pool):
    file = io.BytesIO()
    await at.save(file, array, pool=pool)
    return np.load(io.BytesIO(file.getvalue()))


async def _write(cuda, array, pool):
    file = io.BytesIO()
    async with at.open_writer(file, pool=pool) as writer:
        await writer.write(array)
    return np.load(io.BytesIO(file.getvalue()))


async def _download(cuda, array, pool):
    return await at.to_device(array, None, pool=pool)


async def _move(cuda, array, pool):
    return await at.to_device(array, cuda.names[-1], pool=pool)


async def _queue_download(cuda, array, pool):
    pinned = at.pinned_empty(array.shape, array.dtype)
    async with cuda.device.queue(pool=pool) as queue:
        queue.copy(pinned, array)
    return pinned


@pytest.mark.parametrize("read", [_save, _write, _download, _move, _queue_download])
async def test_an_input_is_read_after_the_kernel_that_fills_it(cuda, pool, stream, read):
    array = cuda.put(np.zeros(SIZE, np.uint8))
    await read(cuda, array, pool)  # a first use may wait for the whole GPU, and hide a fault
    with stream:
        cuda.fill_slowly(array, 7, stream)
        result = await read(cuda, array, pool)
    assert (cuda.get(result) == 7).all()


async def _load_into(host, out, pool):
    await at.load(npy(host), out=out, pool=pool)


async def _load_dict_into(host, out, pool):
    await at.load_dict(pieces(npy(host)), out={"arr_0": out}, pool=pool)


async def _load_many_into(host, out, pool):
    await at.load_many([npy(host)], out=[out], pool=pool)


async def _read_into(host, out, pool):
    async with at.open_reader(npy(host), pool=pool) as reader:
        await reader.read(out=out)


async def _copy_into(host, out, pool):
    await at.copy(out, host, pool=pool)


async def _queue_into(host, out, pool):
    async with at.get_device("cuda:0").queue(pool=pool) as queue:
        queue.copy(out, host)


@pytest.mark.parametrize("size", [100, SIZE])
@pytest.mark.parametrize(
    "fill", [_load_into, _load_dict_into, _load_many_into, _read_into, _copy_into, _queue_into]
)
async def test_an_out_is_written_after_the_kernel_that_reads_it(cuda, pool, fill, size):
    old, new = values(size), cuda.put(values(size, seed=1), "pinned")
    out, seen = cuda.put(old), cuda.put(np.zeros_like(old))
    await fill(old, out, pool)
    with cuda.stream() as stream:
        cuda.copy_slowly(seen, out, stream)
        await fill(new, out, pool)
    assert cuda.holds(out, new)
    stream.synchronize()
    assert cuda.holds(seen, old)


async def _load(host, path, pool):
    return await at.load(npy(host), device="cuda:0", pool=pool)


async def _load_file(host, path, pool):
    np.save(path, host)
    return await at.load(path, device="cuda:0", pool=pool)


async def _load_many(host, path, pool):
    np.save(path, host)
    return (await at.load_many([path], device="cuda:0", pool=pool))[0]


async def _read(host, path, pool):
    async with at.open_reader(pieces(npy(host)), device="cuda:0", pool=pool) as reader:
        return (await reader.read())[1]


async def _read_stack(host, path, pool):
    data = pieces(npy(*host.reshape(4, -1)))
    async with at.open_reader(data, device="cuda:0", pool=pool) as reader:
        return (await reader.read_stack(4)).reshape(-1)


async def _upload(host, path, pool):
    return await at.to_device(host, "cuda:0", pool=pool)


@pytest.mark.parametrize("size", [100, SIZE])
@pytest.mark.parametrize("make", [_load, _load_file, _load_many, _read, _read_stack, _upload])
async def test_a_result_may_be_dropped_with_kernels_queued(cuda, pool, tmp_path, make, size):
    """CuPy's pool gives its block to the next result at once."""
    hosts = [values(size, seed=seed) for seed in range(3)]
    seen = [cuda.put(np.zeros(size, "f4")) for _ in hosts]
    with cuda.stream() as stream:
        for host, copy in zip(hosts, seen, strict=True):
            array = await make(host, tmp_path / "x.npy", pool)
            assert cuda.holds(array, host)  # as seen from another stream
            cuda.copy_slowly(copy, array, stream)
            del array
    stream.synchronize()
    assert all(map(cuda.holds, seen, hosts))


async def test_a_reader_allocates_on_the_stream_of_its_opening(cuda, pool):
    hosts = values((8, SIZE))
    seen, stream = cuda.put(np.zeros_like(hosts)), cuda.stream()
    with stream:
        opening = at.open_reader(npy(*hosts), device="cuda:0", read_ahead=0, pool=pool)
    async with opening as reader:
        for row in range(len(hosts)):
            cuda.copy_slowly(seen[row], (await reader.read())[1], stream)
    stream.synchronize()
    assert cuda.holds(seen, hosts)


async def test_a_result_belongs_to_the_callers_stream(fake, pool):
    with fake.stream() as stream:
        arrays = [await _load(values(SIZE), None, pool), fake.device.empty(SIZE, "f4")]
    addresses = {array.data.ptr for array in arrays}
    await pool.aclose()
    del arrays
    arena = fake.double.gpus[0].free[fake.double.line(stream.ptr), SIZE * 4]
    await until(lambda: set(arena) == addresses)


async def test_results_come_from_the_allocator_of_the_call(fake, pool):
    used, own, cuda = [], fake.double.alloc, fake.cupy.cuda
    fake.double.spies["alloc"] = lambda size: used.append(cuda.get_allocator())
    with cuda.using_allocator(own):
        await at.load(npy(values(SIZE)), device="cuda:0", pool=pool)
    await at.load(npy(values(SIZE)), device="cuda:0", pool=pool)
    assert used == [own, cuda.get_allocator()]


@pytest.mark.parametrize("given", [False, True], ids=["new", "out"])
async def test_a_load_behind_a_kernel_holds_no_slot(fake, pool, given):
    host, stream, found = values(SIZE), fake.stream(), []
    options = {"out": fake.put(np.zeros_like(host))} if given else {"device": "cuda:0"}

    async def load_behind():
        with stream:
            found.append(await at.load(npy(host), pool=pool, **options))

    async with anyio.create_task_group() as group:
        with Gate() as kernel:
            fake.double.line(stream.ptr).add(kernel)
            group.start_soon(load_behind)
            await until(lambda: kernel.reached)
            assert pool.stats().slots_in_use == 0
            with fake.stream():
                assert fake.holds(await at.load(npy(host), device="cuda:0", pool=pool), host)
            assert not found
    assert fake.holds(found[0], host)


async def test_transfers_leave_another_threads_graph_capture_alone(fake, pool, tmp_path):
    host = values((300, 300))
    fake.double.capturing = True
    array = await at.load(npy(host), device="cuda:0", pool=pool)
    await at.save(tmp_path / "x.npy", array.T, pool=pool)
    await at.to_device(array, "pinned", pool=pool)
    await pool.aclose()
    assert same(np.load(tmp_path / "x.npy"), host.T)
    assert {"alloc", "Event.synchronize", "hostRegister"} <= set(fake.double.calls)
    assert fake.double.faults == []


async def test_work_on_gpu_1_leaves_gpu_0_alone(double, pool, tmp_path):
    host, path = values((300, 300), ">f4"), tmp_path / "x.npy"
    np.save(path, host.T)
    device = await at.open_device("cuda:1", pool=pool)
    array = await at.load(path, device=device, pool=pool)
    await at.open_device("pinned", pool=pool)
    async with device.queue(pool=pool) as queue:
        queue.copy(device.empty(array.shape, array.dtype), array)
        queue.copy(at.pinned_empty(array.shape, array.dtype), array)
        queue.call(lambda: None)
    await at.save(path, array.T, pool=pool)
    await pool.aclose()
    assert same(np.load(path), host)
    assert double.touched == {1}
    assert double.gpu.number == 0  # and this thread's current device is as it was


async def test_host_work_never_starts_cuda(double, pool, tmp_path):
    path = tmp_path / "x.npy"
    await at.save(path, values((300, 300)).T, pool=pool)
    for device in (None, "cpu", "cpu:0"):
        await at.copy(values((300, 300)), await at.load(path, device=device, pool=pool), pool=pool)
    assert (double.started, double.touched, double.calls) == (False, set(), {})


async def test_cuda_starts_before_cupy_would_start_it_under_the_gil(double, pool):
    seen = []
    double.spies["getDeviceCount"] = lambda: seen.append(double.started)
    double.spies["setDevice"] = lambda gpu: seen.append(gpu in double.touched)
    await at.load(npy(values(3)), device="cuda:1", pool=pool)
    assert len(seen) > 1
    assert all(seen)
