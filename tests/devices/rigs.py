"""Ways to put values on a device, and to look at them, that do not use the library's copies.

`CudaRig` is the same code over the double and over a real GPU.
"""

import io
import threading
from contextlib import contextmanager
from functools import cached_property

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices.host import backend_of

_SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def values(shape, dtype=np.float32, seed=0):
    """Arbitrary bytes, so compare them with `same`."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    array = np.frombuffer(bytearray(raw), np.uint8)
    return np.ndarray(shape, dtype, array & 1 if dtype.kind == "b" else array)


def same(actual, expected):
    """Equal bit for bit, apart from byte order."""
    actual, expected = (
        a if a.dtype.isnative else a.byteswap().view(a.dtype.newbyteorder())
        for a in (np.asarray(actual), np.asarray(expected))
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return actual.tobytes() == expected.tobytes()


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


async def pieces(data, size=50_000):
    """A source that cannot seek."""
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


class Gate:
    """A function that stalls whoever calls it, until the `with` ends or `open` is called."""

    def __init__(self):
        self._open = threading.Event()
        self.reached = False

    def __call__(self, *_):
        self.reached = True
        assert self._open.wait(60)

    def open(self):
        self._open.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


class CpuRig:
    names = ("cpu:0", "cpu:1")
    double = None

    @property
    def name(self):
        return self.names[0]

    def place(self, role):
        """The name of the "device", of the "other" one, or of "cpu" or "pinned"."""
        if role == "other" and len(self.names) < 2:
            pytest.skip("needs two GPUs")
        return {"device": self.names[0], "other": self.names[-1]}.get(role, role)

    @property
    def device(self):
        return at.get_device(self.name)

    def put(self, host, where=None):
        """A C-order array on a device, or on "cpu" or "pinned"."""
        array = at.get_device(where or self.name).empty(host.shape, host.dtype)
        self.set(array, host)
        return array

    def set(self, array, host):
        array[...] = host

    def get(self, array):
        return np.array(array)

    def strided(self, array, shape, strides):
        return np.ndarray(shape, array.dtype, array, strides=strides)

    def holds(self, array, expected):
        return same(self.get(array), expected)

    def owns(self, array, name=None):
        return backend_of(array).name == (name or self.name)


class CudaRig(CpuRig):
    def __init__(self, double=None):
        import cupy

        self.cupy, self.runtime, self.double = cupy, cupy.cuda.runtime, double
        self.names = ("cuda:0", "cuda:1")[: self.runtime.getDeviceCount()]
        for name in (*self.names, "pinned"):  # here, because it blocks
            at.get_device(name)

    @contextmanager
    def on(self, gpu):
        self.runtime.setDevice(gpu)
        try:
            yield
        finally:
            self.runtime.setDevice(0)

    def _copy(self, gpu, target, source, nbytes, kind):
        """On a stream of its own, which waits for no other."""
        with self.on(gpu):
            stream = self.stream()
            self.runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
            stream.synchronize()

    def set(self, array, host):
        if isinstance(array, np.ndarray):
            array[...] = host
        elif array.size:
            assert array.flags.c_contiguous
            host, kind = np.ascontiguousarray(host), self.runtime.memcpyHostToDevice
            self._copy(array.data.device_id, array.data.ptr, host.ctypes.data, host.nbytes, kind)

    def get(self, array):
        if isinstance(array, np.ndarray):
            return np.array(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        steps = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(step for step in steps if step < 0)
        raw = np.empty(sum(map(abs, steps)) + array.itemsize, np.uint8)
        low, kind = array.data.ptr - before, self.runtime.memcpyDeviceToHost
        self._copy(array.data.device_id, raw.ctypes.data, low, raw.nbytes, kind)
        return np.ndarray(array.shape, array.dtype, raw, before, array.strides)

    def owns(self, array, name=None):
        is_cupy = isinstance(array, self.cupy.ndarray)
        return is_cupy and f"cuda:{array.data.device_id}" == (name or self.name)

    def strided(self, array, shape, strides):
        return self.cupy.ndarray(shape, array.dtype, array.data, strides)

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def _spin(self):
        return self.cupy.RawKernel(_SPIN, "spin")

    def delay(self, stream):
        """A slow kernel. The double needs none, since it runs nothing before it must."""
        if self.double is None:
            self._spin((1,), (1,), (np.int64(400_000_000),), stream=stream)

    def fill_slowly(self, array, byte, stream):
        self.delay(stream)
        self.runtime.memsetAsync(array.data.ptr, byte, array.nbytes, stream.ptr)

    def copy_slowly(self, target, source, stream):
        self.delay(stream)
        kind = self.runtime.memcpyDeviceToDevice
        self.runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, kind, stream.ptr)


class Foreign:
    """An array that shows nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)
