"""Loading onto devices, and saving from them."""

import io
import socket
import tracemalloc

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at

from .rigs import npy, pieces, same, values

pytestmark = pytest.mark.anyio

SHAPES = [(), (0, 3), (1,), (2, 2, 1), (300, 7), (401, 503)]


def checkpoint():
    tensors = {f"t{i}": values(shape, seed=i) for i, shape in enumerate(SHAPES)}
    odd = {f"b{i}": values(i * 997 % 5000, np.uint8, seed=i) for i in range(200)}
    return {**tensors, **odd, "half": values((129, 1000), np.float16)}


@pytest.fixture(params=["path", "bytes", "stream"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")

    def make(data):
        if request.param == "path":
            path = folder / str(len(list(folder.iterdir())))
            path.write_bytes(data)
            return path
        return data if request.param == "bytes" else pieces(data)

    return make


@pytest.fixture(params=[256 << 10, 1], ids=["four slots", "one slot"])
def pool(request, make_pool):
    return make_pool(request.param)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">i4", ">c16", "?"])
async def test_load(rig, pool, source, dtype, order):
    for shape in [(), (0, 3), (5, 3), (130, 3, 50)]:
        host = np.asarray(values(shape, dtype), order=order)
        array = await at.load(source(npy(host)), device=rig.name, pool=pool)
        assert rig.owns(array)
        assert rig.holds(array, host), shape


@pytest.mark.parametrize("dtype", ["<M8[ns]", "<U3", "i2,>f8"])
@pytest.mark.parametrize("count", [3, 40_000])
async def test_a_dtype_that_a_gpu_cannot_hold(rig, pool, source, dtype, count):
    host = np.arange(count).astype(dtype)
    if rig.name.startswith("cpu"):
        got = await at.load(source(npy(host)), device=rig.name, pool=pool)
        assert (got.dtype, got.tobytes()) == (host.dtype, host.tobytes())
    else:
        with pytest.raises(at.DeviceError, match="cannot hold the dtype"):
            await at.load(source(npy(host)), device=rig.name, pool=pool)


@pytest.mark.parametrize(
    ("dtype", "order"), [("<f4", "C"), ("<f4", "F"), (">f4", "C"), (">f4", "F")]
)
async def test_load_into_a_strided_out(cuda, pool, source, dtype, order):
    host = np.asarray(values((150, 120), dtype), order=order)
    for view in (
        lambda a: a[1, :150, :120],
        lambda a: a[0, ::-2, ::2],
        lambda a: a[1, 10:130, 5:155].T,
    ):
        expected = values((2, 300, 240), seed=1)
        base = cuda.put(expected)
        out = view(base)
        assert await at.load(source(npy(host)), out=out, pool=pool) is out
        view(expected).view("u4")[...] = host.view(dtype[0] + "u4")
        assert cuda.holds(base, expected)


async def test_out_must_match_before_anything_is_written(rig, pool, source):
    before = values((3, 4, 5))
    batch, data = rig.put(before), npy(values((4, 5), seed=1))
    with pytest.raises(ValueError, match="but its out is"):
        await at.load(source(data), out=batch[2].T, pool=pool)
    with pytest.raises(ValueError, match="but the device is"):
        await at.load(source(data), out=batch[2], device="cpu:5", pool=pool)
    assert rig.holds(batch, before)
    await at.load(source(data), out=batch[2, ::-1], device=rig.name, pool=pool)
    before[2, ::-1] = values((4, 5), seed=1)
    assert rig.holds(batch, before)


@pytest.mark.parametrize("where", ["device", "pinned"])
async def test_load_dict(rig, pool, source, where):
    tensors = checkpoint()
    data = safetensors.numpy.save(tensors)
    got = await at.load_dict(source(data), device=rig.place(where), pool=pool)
    assert got.keys() == tensors.keys()
    assert [name for name in tensors if not rig.holds(got[name], tensors[name])] == []


async def test_load_dict_into_outs_on_several_devices(rig, pool, source):
    tensors = {name: values((200, 100), seed=seed) for seed, name in enumerate("abcde")}
    places = dict(zip("abcd", [rig.name, "cpu", rig.names[-1], "pinned"], strict=True))
    out = {name: rig.put(np.zeros((100, 200), "f4"), where).T for name, where in places.items()}
    got = await at.load_dict(source(safetensors.numpy.save(tensors)), out=out, pool=pool)
    assert all(got[name] is out[name] for name in out)
    assert all(rig.holds(got[name], tensors[name]) for name in tensors)


async def test_load_many(rig, pool, source):
    hosts = [values(SHAPES[i % 5] if i % 30 else SHAPES[5], seed=i).T for i in range(70)]
    got = await at.load_many([source(npy(host)) for host in hosts], device=rig.name, pool=pool)
    assert all(map(rig.owns, got))
    assert [rig.holds(*pair) for pair in zip(got, hosts, strict=True)] == [True] * 70
    rows = values((40, 6, 5))
    batch = rig.device.empty(rows.shape, rows.dtype)
    await at.load_many([source(npy(row)) for row in rows], out=batch, pool=pool)
    assert rig.holds(batch, rows)


async def test_a_reader(rig, pool, source):
    hosts = [
        *values((100, 10)),
        values((300, 300)),
        *(np.asfortranarray(row) for row in values((20, 3, 4), ">i2")),
        *(values(shape) for shape in SHAPES),
    ]
    async with at.open_reader(source(npy(*hosts)), device=rig.name, pool=pool) as reader:
        async for _, array in reader:
            assert rig.owns(array)
            assert rig.holds(array, hosts.pop(0))
    assert not hosts


@pytest.mark.parametrize("device", [None, "device"])
@pytest.mark.parametrize("width", [5, 30_000])
async def test_a_reader_fills_an_out(rig, pool, source, device, width):
    rows = values((6, width))
    batch = rig.put(np.zeros((width, 6), "f4"))
    async with at.open_reader(source(npy(*rows)), device=rig.place(device), pool=pool) as reader:
        assert rig.holds((await reader.read())[1], rows[0])
        for index in range(1, 6):
            await reader.read(out=batch[:, index])
            assert rig.holds(batch[:, index], rows[index])


@pytest.mark.parametrize(("count", "shape"), [(700, (10, 8)), (7, (150, 150))])
@pytest.mark.parametrize("order", "CF")
async def test_read_stack(rig, pool, source, count, shape, order):
    rows = values((count, *shape), ">f4")
    data, size = npy(*(np.asarray(row, order=order) for row in rows)), count * 3 // 7
    async with at.open_reader(source(data), device=rig.name, pool=pool) as reader:
        for start in range(0, count, size):
            stack = await reader.read_stack(size)
            assert rig.owns(stack)
            assert rig.holds(stack, rows[start : start + size])


async def test_shuffled_batches(rig, pool, tmp_path):
    np.save(tmp_path / "x.npy", rows := values((90, 5000)))
    data = await at.Dataset.scan(tmp_path / "x.npy")
    epochs = []
    for device in (None, rig.name):
        async with data.batches(16, shuffle=True, epoch=0, device=device, pool=pool) as batches:
            epochs.append([array async for batch in batches for array in batch.values()])
    assert sum(map(len, epochs[1])) == len(rows)
    assert all(rig.owns(a) and rig.holds(a, host) for host, a in zip(*epochs, strict=True))


async def test_a_plain_upload_calls_no_python(rig, pool, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", host := values(500_000))
    monkeypatch.setattr("asyncio_tensors._engine.upload.Callbacks", None)
    assert rig.holds(await at.load(path, device=rig.name, pool=pool), host)


async def test_save(rig, pool, tmp_path):
    tensors = checkpoint()
    arrays = {name: rig.put(host) for name, host in tensors.items()}
    for name, where in (("t4", "cpu"), ("t5", rig.names[-1]), ("half", rig.name)):
        arrays[name], tensors[name] = rig.put(tensors[name], where)[::-2].T, tensors[name][::-2].T
    await at.save(tmp_path / "x.safetensors", arrays, pool=pool)
    got = safetensors.numpy.load_file(tmp_path / "x.safetensors")
    assert [name for name in tensors if not same(got[name], tensors[name])] == []


async def test_npy_from_a_device_is_byte_for_byte_numpys(rig, pool):
    host = values((310, 130))
    array = rig.put(host)
    for view in (lambda a: a, lambda a: a.T, lambda a: a[::2, 3:], lambda a: a[2, 3, ...]):
        file = io.BytesIO()
        await at.save(file, view(array), pool=pool)
        assert file.getvalue() == npy(view(host))


async def test_bfloat16_and_float8_round_trip(rig, pool):
    types = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    tensors = {kind.__name__: values((100, 90), kind) for kind in types}
    stream = at.VectoredStream()
    await at.save(stream, {name: rig.put(host) for name, host in tensors.items()}, pool=pool)
    got = await at.load_dict(stream.getvalue(), device=rig.name, pool=pool)
    assert all(rig.holds(got[name], host) for name, host in tensors.items())


async def test_device_to_device_over_a_socket_through_one_ring(rig, pool):
    """The writer changes its array after each write, and neither side may starve the other."""
    hosts = [values(200_000, seed=seed) for seed in range(3)]
    array = rig.put(hosts[0])
    near, far = socket.socketpair()

    async def send():
        async with at.open_writer(near, pool=pool) as writer:
            for host in hosts:
                rig.set(array, host)
                await writer.write(array)
        near.shutdown(socket.SHUT_WR)

    with near, far:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send)
            async with at.open_reader(far, device=rig.name, pool=pool) as reader:
                got = [array async for _, array in reader]
    assert [rig.holds(*pair) for pair in zip(got, hosts, strict=True)] == [True] * 3


async def test_many_transfers_at_once(rig, pool):
    hosts = [values(20_000 + seed, seed=seed) for seed in range(12)]
    done = []

    async def round_trip(host, name):
        stream = at.VectoredStream()
        await at.save(stream, await at.load(npy(host), device=name, pool=pool), pool=pool)
        done.append(stream.getvalue() == npy(host))

    async with anyio.create_task_group() as tasks:
        for index, host in enumerate(hosts):
            tasks.start_soon(round_trip, host, rig.names[index % len(rig.names)])
    assert done == [True] * 12


def test_the_blocking_api(rig, pool, tmp_path):
    host = values((300, 300))
    at.sync.save(tmp_path / "x.npy", rig.put(host), pool=pool)
    assert rig.holds(at.sync.load(tmp_path / "x.npy", device=rig.name, pool=pool), host)
    assert rig.holds(at.sync.load(npy(host[0]), device=rig.name, pool=pool), host[0])
    with at.sync.open_reader(npy(*host[:9]), device=rig.name, pool=pool) as reader:
        assert rig.holds(reader.read_stack(9), host[:9])


async def test_results_outlive_the_ring(rig, make_pool, source):
    hosts = values((64, 1 << 18))
    async with (
        make_pool(4 << 20) as pool,
        at.open_reader(source(npy(*hosts)), device=rig.name, pool=pool) as reader,
    ):
        kept = [array async for _, array in reader]
    assert [rig.holds(*pair) for pair in zip(kept, hosts, strict=True)] == [True] * 64


async def test_a_save_holds_no_whole_tensor_on_the_host(rig, make_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncio_tensors._runtime.memory._MAX_MAPPINGS", 0)  # so it is traced
    # Large enough that the interpreter growing one of its own tables does not count.
    pool, array = make_pool(1 << 20), rig.put(values((4096, 4096)))
    await at.open_device(rig.name, pool=pool)
    tracemalloc.start()
    try:
        await at.save(tmp_path / "x.npy", array[:, ::-1], pool=pool)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes // 4
    assert rig.holds(array[:, ::-1], np.load(tmp_path / "x.npy"))


@pytest.mark.slow
async def test_more_than_two_gibibytes(rig, make_pool, tmp_path):
    pool, size, path = make_pool(32 << 20), 2**31 + 4096, tmp_path / "sparse.npy"
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(b"\x01\x02\x03")
        file.seek(size - 6, io.SEEK_CUR)
        file.write(b"\xab\xcd\xef")
    array = await at.load(path, device=rig.name, pool=pool)
    assert rig.get(array[-4:]).tobytes() == b"\x00\xab\xcd\xef"
    ends = rig.strided(array, (2, 3), (size - 3, 1))  # too far apart for a pitched copy
    assert (await at.to_device(ends, None, pool=pool)).tobytes() == b"\x01\x02\x03\xab\xcd\xef"
    await at.copy(ends, ends[::-1], pool=pool)
    assert rig.get(array[-4:]).tobytes() == b"\x00\x01\x02\x03"


async def test_small_tensors_share_allocations_and_are_aligned(fake, make_pool):
    hosts = {f"t{n}": values(1 + n % 50, ("u1", "f2", "f8")[n % 3], n) for n in range(600)}
    await at.save(file := io.BytesIO(), hosts)
    arrays = await at.load_dict(file.getvalue(), device="cuda:0", pool=make_pool(16 << 20))
    assert fake.double.calls["alloc"] < 10
    assert all(array.data.ptr % 256 == 0 for array in arrays.values())
    assert all(fake.holds(arrays[name], host) for name, host in hosts.items())
