"""Arrays of other frameworks, known only through DLPack."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import dlpack

from .rigs import Foreign, npy, same, until, values

pytestmark = pytest.mark.anyio


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Relabelled(Foreign):
    """NumPy's capsule, with some of its fields changed."""

    def __init__(self, array, **fields):
        super().__init__(array)
        self.fields = fields

    def __dlpack_device__(self):
        return self.fields.get("device_type", 1), self.fields.get("device_id", 0)

    def __dlpack__(self, *, stream, max_version):
        self.stream = stream
        capsule = self.array.__dlpack__(max_version=max_version)
        tensor, _ = dlpack.unpack(capsule, "the array")
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
async def test_as_an_input(rig, pool, kind):
    for dtype in "?bHiQefdFD":
        host = values((20, 30), dtype)
        for view in (host, host[::-2, 3:].T, host[1, 2, ...], host[:0]):
            assert rig.holds(await at.to_device(kind(view), rig.name, pool=pool), view), dtype


async def test_as_an_out(pool):
    host, base = values((30, 10), ">i4"), np.zeros((10, 60), "i4")
    out = Foreign(base[:, ::2].T)
    assert await at.load(npy(host), out=out, pool=pool) is out
    assert same(base[:, ::2].T, host)
    assert not base[:, 1::2].any()


async def test_an_out_must_say_that_it_is_writable(pool):
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    for out in (Foreign(frozen), Unversioned(np.zeros(3))):
        with pytest.raises(ValueError, match="read-only"):
            await at.load(npy(np.ones(3)), out=out, pool=pool)
        assert not out.array.any()


async def test_bfloat16_and_an_offset(pool):
    host = values(10, ml_dtypes.bfloat16)
    given = Relabelled(host.view("u2")[:8], code=4, byte_offset=4)
    assert same(await at.to_device(given, None, pool=pool), host[2:])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"code": 3}, "code 3"),
        ({"code": 0, "bits": 4}, "4 bits"),
        ({"lanes": 4}, "4 x 32"),
        ({"device_type": 7}, "kind of device"),
    ],
)
async def test_what_cannot_be_described_is_refused(pool, fields, message):
    with pytest.raises(TypeError, match=message):
        await at.to_device(Relabelled(values(4), **fields), None, pool=pool)


async def test_the_capsule_keeps_the_memory_and_then_lets_go(pool):
    host, got = values(100_000), np.zeros(100_000, "f4")
    alive = weakref.ref(host)
    async with at.get_device("cpu").queue(pool=pool) as queue:
        given = Foreign(host)
        queue.copy(got, given)
        del host, given.array
    assert same(got, values(100_000))
    await until(lambda: gc.collect() is not None and alive() is None)


async def test_on_a_gpu(cuda, pool):
    array = cuda.put(np.zeros((100, 1000), np.uint8))
    given = Foreign(array)
    if cuda.double is not None:  # CuPy's exporter needs a driver
        given = Relabelled(cuda.get(array), data=array.data.ptr, device_type=2)
    cuda.fill_slowly(array, 7, cuda.cupy.cuda.Stream.null)
    assert (await at.to_device(given, None, pool=pool) == 7).all()
    assert cuda.double is None or given.stream == 1  # the exporter orders the legacy stream
    host = values(array.shape, np.uint8)
    await at.load(npy(host), out=given, pool=pool)
    assert cuda.holds(array, host)
