"""`cuda:N`, through CuPy.

Rules that keep it correct:
- CUDA is called only on the library's threads, each time after selecting the device, since the
  current device and stream belong to a thread. `current_stream` is the one exception.
- CuPy's pool gives a freed block straight back to the stream that allocated it. So results are
  allocated on the consumer's stream, and the upload waits for what is queued there.
- Our streams are non-blocking, and copy only to and from memory that outlives their event.
- An event is awaited by a blocking `synchronize` on a thread: polling spins, and hides errors.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._core.dtypes import Array, DType, Shape, is_extension, native
from .._core.errors import DeviceError
from .._core.extras import install_command, require
from .._core.spans import Span
from .._runtime.ring import Ring
from .._runtime.workers import Lane, Workers
from . import cuda_driver, cuda_kernel
from .base import Backend, Completion, Copies, Stream, strided_bytes
from .planner import CopyPlan, Method, plan_copy

_REGISTER_PORTABLE = 1  # pinned for every device; CuPy has no name for this flag
_LEGACY_STREAM, _PER_THREAD_STREAM = 0, 2
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def import_cupy() -> Any:
    try:
        return require("cupy", "cuda13", "a CUDA device")
    except ImportError as error:
        raise DeviceError(f"{error}; for CUDA 12: {install_command('cuda12')}") from None


def device_count() -> int:
    """The number of GPUs. Raises `DeviceError` where there is no CuPy or no driver."""
    runtime = import_cupy().cuda.runtime
    cuda_driver.start_driver()
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(f"CUDA is not available: {error}") from error


def current_stream(gpu: int) -> Any:
    """CuPy's current stream on the calling thread, or None for the default. It starts nothing."""
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cuda is not None:
        with suppress(AttributeError, IndexError, RuntimeError):
            cuda.driver.ctxGetCurrent()  # raises until the driver has started, before any stream
            return cuda.get_current_stream(gpu)
    return None


def register(cupy: Any, span: Span) -> None:
    """Page-lock host memory for every GPU."""
    cupy.cuda.runtime.hostRegister(span.address, span.nbytes, _REGISTER_PORTABLE)


class Cuda(Backend):
    instant = False
    gpu: int

    def __init__(self, gpu: int) -> None:
        self.name = f"cuda:{gpu}"
        count = device_count()
        if gpu >= count:
            raise DeviceError(f"there is no device {self.name}: CUDA sees {count}")
        cuda_driver.start_context(gpu)
        self.gpu = gpu
        self.cupy = import_cupy()
        self.kernel = self.cupy.RawKernel(cuda_kernel.SOURCE, cuda_kernel.NAME)
        self.idle_streams: list[Any] = []
        self._warm = False
        with suppress(OSError, ValueError, RuntimeError):
            bus = self.cupy.cuda.runtime.deviceGetPCIBusId(gpu).lower()
            node = int((_PCI_DEVICES / bus / "numa_node").read_text())
            self.node = node if node >= 0 else None

    def select(self) -> None:
        # Unlike `with Device(n)`, this never switches back to device 0, which would start it.
        self.cupy.cuda.runtime.setDevice(self.gpu)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """On a library thread: select the device, and report failures as its own."""
        try:
            self.select()
            yield
        except (RuntimeError, MemoryError) as error:
            raise self.explain(error) from error

    def new_stream(self) -> Any:
        try:
            return self.idle_streams.pop()
        except IndexError:
            return self.cupy.cuda.Stream(non_blocking=True)

    def event_after(self, stream_pointer: int) -> Any:
        """An event behind all that is queued on a stream. Waiting for it does not spin."""
        event = self.cupy.cuda.Event(block=True, disable_timing=True)
        self.cupy.cuda.runtime.eventRecord(event.ptr, stream_pointer)
        return event

    def holds(self, dtype: DType) -> DType:
        if not (dtype.char in "?bBhHiIlLqQefdFD" or (is_extension(dtype) and dtype.names is None)):
            raise DeviceError(f"{self.name} cannot hold the dtype {dtype}")
        return native(dtype)

    def empty(
        self, shape: Shape, dtype: DType, consumer: Any, strides: Shape | None = None
    ) -> Array:
        cupy = self.cupy
        with self.selected(), consumer or cupy.cuda.Stream.null:
            memory = cupy.cuda.alloc(strided_bytes(shape, dtype, strides))
            if is_extension(dtype):  # some versions of CuPy allow these only as views
                return cupy.ndarray(shape, f"u{dtype.itemsize}", memory, strides).view(dtype)
            return cupy.ndarray(shape, dtype, memory, strides)

    def stream(self, threads: Workers) -> Stream:
        return _CudaStream(self, threads)

    def adopt(self, ring: Ring) -> None:
        def pin(span: Span) -> Callable[[], None]:
            with self.selected():
                register(self.cupy, span)
            return lambda: self.unregister(span.address)

        ring.pin(pin)

    def unregister(self, address: int) -> None:
        with suppress(DeviceError), self.selected():  # a failed context has let go already
            self.cupy.cuda.runtime.hostUnregister(address)

    def reaches(self, span: Span) -> bool:
        runtime = self.cupy.cuda.runtime
        low, high = span.bounds()
        with self.selected():
            kinds = {runtime.pointerGetAttributes(address).type for address in (low, high - 1)}
        return kinds == {runtime.memoryTypeHost}

    def call(self, function: Callable[[], object]) -> None:
        with self.selected():
            stream = self.new_stream()
        try:
            with stream:
                function()
        finally:
            with self.selected():
                self.event_after(stream.ptr).synchronize()
            self.idle_streams.append(stream)

    def warm_up(self) -> None:
        if self._warm:
            return
        with self.selected():
            self.idle_streams.append(self.new_stream())
            with suppress(Exception):  # without NVRTC, only strided copies fail, and say why
                self.kernel.compile()
        self._warm = True


class _CudaStream(Stream):
    """One thread queues work while another waits for events, so the copy engine never idles."""

    _backend: Cuda

    def __init__(self, backend: Cuda, threads: Workers) -> None:
        super().__init__(backend, threads)
        self._cuda = backend.cupy.cuda
        self._watcher = Lane(threads)
        self._native: Any = None

    def _ready(self) -> Any:
        self._backend.select()
        if self._native is None:
            self._native = self._backend.new_stream()
        return self._native

    def __del__(self) -> None:
        # Destroying a stream is a CUDA call, and this may be any thread.
        if self._native is not None:
            self._backend.idle_streams.append(self._native)

    def _follow(self, producer: Any) -> None:
        stream = self._ready()
        pointer = getattr(producer, "ptr", producer) or _LEGACY_STREAM
        if pointer == _PER_THREAD_STREAM:  # only its thread can name it, but the legacy one follows
            pointer = _LEGACY_STREAM
        stream.wait_event(self._backend.event_after(pointer))

    def _copy(self, copies: Copies) -> None:
        self._ready()
        for target, source in copies:
            if target.nbytes:
                self._run(plan_copy(target, source))

    def _run(self, plan: CopyPlan) -> None:
        runtime, stream = self._cuda.runtime, self._native.ptr
        target, source = plan.target, plan.source
        if None not in (target.gpu, source.gpu) and target.gpu != source.gpu:
            assert plan.method is Method.FLAT
            runtime.memcpyPeerAsync(
                target.address, target.gpu, source.address, source.gpu, target.nbytes, stream
            )
            return
        if source.gpu is None:
            kind = runtime.memcpyHostToDevice
        else:
            kind = (
                runtime.memcpyDeviceToHost if target.gpu is None else runtime.memcpyDeviceToDevice
            )
        if plan.method is Method.FLAT:
            runtime.memcpyAsync(target.address, source.address, target.nbytes, kind, stream)
        elif plan.method is Method.PITCHED:
            rows, width = target.shape
            into, out_of = (target.address, target.strides[0]), (source.address, source.strides[0])
            runtime.memcpy2DAsync(*into, *out_of, width, rows, kind, stream)
        elif target.gpu == source.gpu:
            blocks, layout = cuda_kernel.launch_arguments(plan)
            self._backend.kernel((blocks,), (cuda_kernel.THREADS,), (layout,), stream=self._native)
        else:
            self._through_twin(target, source)

    def _through_twin(self, target: Span, source: Span) -> None:
        """Cross the bus in one piece, and rearrange on the GPU. The host's side has no gaps."""
        host = target if target.gpu is None else source
        low, high = host.bounds()
        assert high - low == host.nbytes
        with self._native:  # the pool reuses this block only for later work of this stream
            memory = self._cuda.alloc(host.nbytes)
        whole = host.at(low - host.address, (host.nbytes,), (1,))
        block = Span(memory.ptr, whole.shape, (1,), memory, self._backend.gpu)
        twin = block.at(host.address - low, host.shape, host.strides)
        steps = (
            [(block, whole), (target, twin)] if host is source else [(twin, source), (whole, block)]
        )
        for step in steps:
            self._run(plan_copy(*step))

    def _issued(self, operands: object, done: Completion) -> None:
        event = None
        if self._native is not None:
            try:
                self._backend.select()
                event = self._backend.event_after(self._native.ptr)
            except Exception as error:
                self._fail(error)
        failure = self._failure
        if self._watcher.submit(self._watch, event, failure, operands, done).error is not None:
            self._watch(event, failure, operands, done)

    def _watch(
        self, event: Any, failure: BaseException | None, operands: object, done: Completion
    ) -> None:
        try:
            self._backend.select()
            # Even after a failure, the copies that were queued before it must end first.
            if (pending := event or self._native) is not None:
                pending.synchronize()
        except Exception as error:
            self._fail(error)
            failure = self._failure
        done.report(failure)
