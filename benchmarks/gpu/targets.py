"""What the benchmarks do to a device without the library: on a GPU, or in a dry run on `cpu:0`."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SWEEP = """
extern "C" __global__ void sweep(float* values, long long count, long long passes) {
    const long long step = (long long)gridDim.x * blockDim.x;
    for (long long pass = 0; pass < passes; ++pass)
        for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
            values[i] = values[i] * 0.5f + 1.0f;
}
"""
_PASSES = 64


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


class Cpu:
    name = "cpu:0"
    description = "cpu:0, standing in for a GPU"
    torch_device = "cpu"

    def __init__(self) -> None:
        self.torch: Any = None
        if installed("torch"):
            import torch

            if self.torch_device == "cpu" or torch.cuda.is_available():
                self.torch = torch

    def upload(self, array: np.ndarray) -> Any:
        return array.copy()

    def _download(self, array: Any) -> np.ndarray:
        return array

    def equal(self, array: Any, expected: np.ndarray) -> bool:
        is_torch = self.torch is not None and isinstance(array, self.torch.Tensor)
        host = array.cpu().numpy() if is_torch else self._download(array)
        if (host.dtype, host.shape) != (expected.dtype, expected.shape):
            return False
        return np.array_equal(host.view(np.uint8), expected.view(np.uint8))

    def finished(self, result: Any) -> Any:
        """`result`, once the device has done all its work."""
        return result

    def free_cached_memory(self) -> None:
        """So that every load pays for its allocations, as a program's first one does."""

    def plain_copy(self, target: Any, source: Any) -> None:
        """One copy of the whole of a pinned array, to or from the device."""
        np.copyto(target, source)

    def kernel(self, nbytes: int) -> Callable[[], float]:
        """A function that sweeps over this much memory, and gives the seconds that it took."""
        values = np.zeros(nbytes // 4, np.float32)

        def run() -> float:
            began = time.perf_counter()
            np.multiply(values, 0.5, out=values)
            return time.perf_counter() - began

        return run


class Gpu(Cpu):
    name = torch_device = "cuda:0"

    def __init__(self) -> None:
        import cupy

        super().__init__()
        self.cupy, self.runtime = cupy, cupy.cuda.runtime
        model = self.runtime.getDeviceProperties(0)["name"].decode()
        self.description = f"{model}, CuPy {cupy.__version__}"

    def upload(self, array: np.ndarray) -> Any:
        return self.finished(self.cupy.asarray(array))

    def _download(self, array: Any) -> np.ndarray:
        return array.get()

    def finished(self, result: Any) -> Any:
        self.runtime.deviceSynchronize()
        return result

    def free_cached_memory(self) -> None:
        self.cupy.get_default_memory_pool().free_all_blocks()
        if self.torch is not None:
            self.torch.cuda.empty_cache()

    @contextmanager
    def timed_mallocs(self) -> Iterator[list[float]]:
        """Within it, arrays come from a new, empty pool. It gives the seconds of each miss."""
        cuda, seconds = self.cupy.cuda, []

        def malloc(size: int) -> Any:
            began = time.perf_counter()
            memory = cuda.Memory(size)
            seconds.append(time.perf_counter() - began)
            return cuda.MemoryPointer(memory, 0)

        self.free_cached_memory()
        pool = cuda.MemoryPool(malloc)
        with cuda.using_allocator(pool.malloc):
            yield seconds
        pool.free_all_blocks()

    def plain_copy(self, target: Any, source: Any) -> None:
        runtime = self.runtime
        if isinstance(source, np.ndarray):
            into, out_of, kind = target.data.ptr, source.ctypes.data, runtime.memcpyHostToDevice
        else:
            into, out_of, kind = target.ctypes.data, source.data.ptr, runtime.memcpyDeviceToHost
        runtime.memcpyAsync(into, out_of, source.nbytes, kind, 0)
        runtime.deviceSynchronize()

    def kernel(self, nbytes: int) -> Callable[[], float]:
        cupy, cuda = self.cupy, self.cupy.cuda
        sweep, stream = cupy.RawKernel(_SWEEP, "sweep"), cuda.Stream(non_blocking=True)
        values = self.upload(np.zeros(nbytes // 4, np.float32))
        arguments = (values, np.int64(values.size), np.int64(_PASSES))

        def run() -> float:
            # The first launch hides the time that this thread takes to queue the second.
            events = [cuda.Event(block=True) for _ in range(2)]
            for event in events:
                sweep((1024,), (256,), arguments, stream=stream)
                event.record(stream)
            events[1].synchronize()
            return cuda.get_elapsed_time(*events) / 1e3

        return run
