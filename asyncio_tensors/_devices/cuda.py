"""`cuda:N`, through CuPy.

Rules that keep it correct:
- CUDA is called only on the library's threads, each time after selecting the device, since the
  current device and stream belong to a thread. The `current_*` functions are the exceptions.
- Those threads are in CUDA's relaxed capture mode, so a graph capture elsewhere is not broken.
- CuPy's pool gives a freed block straight back to the stream that allocated it. So results are
  allocated on the consumer's stream, and the upload first waits for what is queued there.
- Our streams are non-blocking, and copy only to and from memory that outlives their event.
- An event is awaited by a blocking `synchronize` on a thread: polling spins, and hides errors.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core import (
    Array,
    DeviceError,
    DType,
    HostArray,
    Layout,
    Shape,
    Span,
    c_strides,
    install_command,
    is_extension,
    native,
    require,
)
from .._native import Cast
from .._runtime import (
    Workers,
    host_empty,
    thread_state,
)
from . import cast_kernel, cuda_driver, strided
from .base import Consumer, Copies, DeviceBackend, Fence, Stream, strided_bytes
from .strided import (
    KERNEL_THREADS,
    CopyPlan,
    Method,
    launch_arguments,
    plan_copy,
)

_REGISTER_PORTABLE = 1  # pinned for every device; CuPy has no name for this flag
_LEGACY_STREAM, _PER_THREAD_STREAM = 0, 2
_POOL_UNIT = 512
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


@thread_state
def current_stream(gpu: int) -> Any:
    """CuPy's current stream on the calling thread, or None for the default. It starts nothing."""
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cuda is not None:
        with suppress(AttributeError, IndexError, RuntimeError):
            cuda.driver.ctxGetCurrent()  # raises until the driver has started, before any stream
            return cuda.get_current_stream(gpu)
    return None


@thread_state
def current_consumer(gpu: int) -> Consumer:
    allocator = getattr(getattr(sys.modules.get("cupy"), "cuda", None), "get_allocator", None)
    return Consumer(current_stream(gpu), allocator and allocator())


@thread_state
def current_gpu() -> int | None:
    """The GPU that torch or CuPy has made current on the calling thread. It starts nothing."""
    torch = getattr(sys.modules.get("torch"), "cuda", None)
    if torch is not None and torch.is_initialized():
        return int(torch.current_device())
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cuda is not None:
        with suppress(AttributeError, RuntimeError):
            started = cuda.driver.ctxGetCurrent()  # raises until the driver has started
            gpu = int(cuda.runtime.getDevice())
            return gpu if gpu or started else None
    return None


class Cuda(DeviceBackend):
    instant = False
    alignment = 256  # as CUDA's own allocations, which kernels count on
    gpu: int

    def __init__(self, gpu: int) -> None:
        self.name = f"cuda:{gpu}"
        count = device_count()
        if gpu >= count:
            raise DeviceError(f"there is no device {self.name}: CUDA sees {count}")
        self.driver = cuda_driver.start_context(gpu)
        self.gpu = gpu
        self.cupy = import_cupy()
        self._kernels: dict[ModuleType, Any] = {}
        self._building = threading.Lock()
        self._peers: set[int] = set()
        self.idle_streams: list[_CudaStream] = []
        self._warm = False
        with suppress(OSError, ValueError, RuntimeError):
            bus = self.cupy.cuda.runtime.deviceGetPCIBusId(gpu).lower()
            node = int((_PCI_DEVICES / bus / "numa_node").read_text())
            self.node = node if node >= 0 else None

    def select(self) -> None:
        # Unlike `with Device(n)`, this never switches back to device 0, which would start it.
        self.cupy.cuda.runtime.setDevice(self.gpu)
        cuda_driver.relax_capture_mode()

    @contextmanager
    def selected(self) -> Iterator[None]:
        """On a library thread: select the device, and report failures as its own."""
        try:
            self.select()
            yield
        except (RuntimeError, MemoryError) as error:
            raise self.explain(error) from error

    def device_dtype(self, dtype: DType) -> DType:
        if not (dtype.char in "?bBhHiIlLqQefdFD" or (is_extension(dtype) and dtype.names is None)):
            raise DeviceError(f"{self.name} cannot hold the dtype {dtype}")
        return native(dtype)

    def _allocate(self, nbytes: int, consumer: Consumer) -> Any:
        cuda = self.cupy.cuda
        with consumer.stream or cuda.Stream.null:
            if consumer.allocator in (None, cuda.get_allocator()):
                return cuda.alloc(nbytes)
            with cuda.using_allocator(consumer.allocator):
                return cuda.alloc(nbytes)

    def _array(self, shape: Shape, dtype: DType, memory: Any, strides: Shape | None) -> Array:
        if is_extension(dtype):  # some versions of CuPy allow these only as views
            return self.cupy.ndarray(shape, f"u{dtype.itemsize}", memory, strides).view(dtype)
        return self.cupy.ndarray(shape, dtype, memory, strides)

    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> Array:
        with self.selected():
            memory = self._allocate(strided_bytes(shape, dtype, strides), consumer)
            return self._array(shape, dtype, memory, strides)

    def reserve(self, sizes: Sequence[int], consumer: Consumer) -> None:
        """Put one large block in CuPy's pool, which then cuts the arrays from that."""
        pool = getattr(consumer.allocator or self.cupy.cuda.get_allocator(), "__self__", None)
        if len(sizes) > 1 and isinstance(pool, self.cupy.cuda.MemoryPool):
            with suppress(DeviceError), self.selected():  # they may still fit one by one
                lacking = sum(size + -size % _POOL_UNIT for size in sizes) - pool.free_bytes()
                if lacking > max(sizes):
                    self._allocate(lacking, consumer)

    def views(self, block: Array, places: Iterable[tuple[Layout, int]]) -> list[Array]:
        arrays = []
        for layout, offset in places:
            array = self._array(layout.stored_shape, layout.dtype, block.data + offset, None)
            arrays.append(array.T if layout.fortran else array)
        return arrays

    def new_event(self) -> Any:
        """Waiting for it does not spin."""
        return self.cupy.cuda.Event(block=True, disable_timing=True)

    def event_after(self, producer: Any) -> Any:
        """An event behind all that is queued on a framework's stream."""
        pointer = getattr(producer, "ptr", producer) or _LEGACY_STREAM
        if pointer == _PER_THREAD_STREAM:  # only its thread can name it, but the legacy one follows
            pointer = _LEGACY_STREAM
        event = self.new_event()
        self.cupy.cuda.runtime.eventRecord(event.ptr, pointer)
        return event

    def wait_for(self, event: Any) -> None:
        with self.selected():
            event.synchronize()

    def fence(self, producer: object) -> Fence | None:
        with self.selected():
            event = self.event_after(producer)
            idle = self.cupy.cuda.runtime.eventQuery(event.ptr) == 0
        # It must end on a thread that has selected the device, or destroying it may start GPU 0.
        held = [event]
        return None if idle else lambda: self.wait_for(held.pop())

    def spare_stream(self, threads: Workers | None = None) -> "_CudaStream | None":
        try:
            return self.idle_streams.pop()
        except IndexError:
            return None

    def stream(self, threads: Workers | None = None) -> "_CudaStream":
        if (stream := self.spare_stream()) is not None:
            return stream
        with self.selected():
            return _CudaStream(self)

    def driver_error(self, code: int) -> Exception:
        # The runtime gives the driver's errors the same numbers.
        return self.explain(self.cupy.cuda.runtime.CUDARuntimeError(code))

    def call(self, function: Callable[[], object]) -> None:
        stream = self.stream()
        try:
            self.select()
            with stream.native:
                function()
        finally:
            stream.close()

    def kernel(self, module: ModuleType) -> Any:
        """The kernel of `strided` or of `cast_kernel`. Lanes that need it wait for one build."""
        if module not in self._kernels:
            with self._building:
                if module not in self._kernels:
                    kernel = self.cupy.RawKernel(module.KERNEL_SOURCE, module.KERNEL_NAME)
                    kernel.compile()
                    self._kernels[module] = kernel
        return self._kernels[module]

    def warm_up(self) -> None:
        if not self._warm:
            self.stream().close()
            with self.selected(), suppress(Exception):  # without NVRTC, their first use says why
                self.kernel(strided)
                self.kernel(cast_kernel)
            self._warm = True

    def enable_peer(self, other: int) -> None:
        """Without peer access, CUDA sends a copy between two GPUs through the host."""
        if other not in self._peers:
            runtime = self.cupy.cuda.runtime
            for gpu, peer in ((other, self.gpu), (self.gpu, other)):  # ours stays selected
                runtime.setDevice(gpu)
                with suppress(RuntimeError):  # somebody has enabled it, or it has too many peers
                    if runtime.deviceCanAccessPeer(gpu, peer):
                        runtime.deviceEnablePeerAccess(peer)
            self._peers.add(other)

    def synchronize(self, gpus: Iterable[int]) -> None:
        """Wait for all that is queued on these GPUs, on any stream."""
        with self.selected():
            for gpu in gpus:
                self.cupy.cuda.runtime.setDevice(gpu)
                self.cupy.cuda.runtime.deviceSynchronize()

    def pin(self, span: Span) -> Callable[[], None]:
        self.register(span)
        return partial(self.unregister, span)

    def register(self, span: Span) -> None:
        """Page-lock host memory for every GPU."""
        with self.selected():
            self.cupy.cuda.runtime.hostRegister(span.address, span.nbytes, _REGISTER_PORTABLE)

    def unregister(self, span: Span) -> None:
        with suppress(DeviceError), self.selected():  # a failed context has let go already
            self.cupy.cuda.runtime.hostUnregister(span.address)

    def may_be_pinned(self, span: Span) -> bool:
        runtime = self.cupy.cuda.runtime
        low, high = span.bounds()
        with self.selected():
            kinds = {runtime.pointerGetAttributes(address).type for address in (low, high - 1)}
        return kinds == {runtime.memoryTypeHost}


class _CudaStream(Stream):
    """A CUDA stream. It is pooled with its events for the next user, unless it has failed."""

    def __init__(self, backend: Cuda) -> None:
        self._backend = backend
        self._cuda = backend.cupy.cuda
        self.native = self._cuda.Stream(non_blocking=True)
        self._events: list[Any] = []
        first, second = self._for_the_core = backend.new_event(), backend.new_event()
        self.handles = self.native.ptr, first.ptr, second.ptr
        self._unchecked: list[tuple[Span, Span, Cast]] = []  # downloads since the last fence

    def copy(self, copies: Copies) -> None:
        try:
            self._backend.select()
            for copy in copies:
                if len(copy) > 2:
                    self._cast(*copy)
                elif copy[0].nbytes:
                    self._run(plan_copy(*copy))
        except Exception as error:
            raise self._backend.explain(error) from error

    def follow(self, producer: object) -> None:
        with self._backend.selected():
            self.native.wait_event(self._backend.event_after(producer))

    def record(self) -> Fence:
        """The device is selected already, by the `copy` or `close` that comes first."""
        self._thread = threading.get_ident()
        try:
            event = self._events.pop() if self._events else self._backend.new_event()
            self._cuda.runtime.eventRecord(event.ptr, self.native.ptr)
        except RuntimeError as error:
            raise self._backend.explain(error) from error
        unchecked, self._unchecked = self._unchecked, []
        return partial(self._wait, event, unchecked)

    def _wait(self, event: Any, unchecked: list[tuple[Span, Span, Cast]]) -> None:
        # A query keeps the GIL, unlike a wait; but it needs the device to be selected.
        if threading.get_ident() != self._thread or self._cuda.runtime.eventQuery(event.ptr):
            self._backend.wait_for(event)
        self._events.append(event)
        for slot, array, cast in unchecked:
            if cast.may_have_overflowed(slot):
                with self._backend.selected():
                    self._cast_on_host(slot, array, cast)

    def close(self) -> None:
        self._unchecked.clear()  # a copy failed, so nobody will read them
        try:
            with self._backend.selected():
                fence = self.record()
        except DeviceError:
            self._backend.wait_for(self.native)  # the copies that were queued must end first
            raise
        fence()
        self.put_back()

    def put_back(self) -> None:
        self._backend.idle_streams.append(self)

    def _run(self, plan: CopyPlan) -> None:
        runtime, stream = self._cuda.runtime, self.native.ptr
        target, source = plan.target, plan.source
        if None not in (target.gpu, source.gpu) and target.gpu != source.gpu:
            assert plan.method is Method.FLAT
            [other] = {target.gpu, source.gpu} - {self._backend.gpu}
            assert other is not None
            self._backend.enable_peer(other)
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
            self._launch(strided, *launch_arguments(plan))
        else:
            self._through_twin(target, source)

    def _launch(self, module: ModuleType, blocks: int, argument: HostArray) -> None:
        self._backend.kernel(module)((blocks,), (KERNEL_THREADS,), (argument,), stream=self.native)

    def _temporary(self, nbytes: int) -> Span:
        with self.native:  # the pool reuses this block only for later work of this stream
            memory = self._cuda.alloc(nbytes)
        return Span(memory.ptr, (nbytes,), (1,), memory, self._backend.gpu)

    def _cast(self, target: Span, source: Span, cast: Cast) -> None:
        """Between a slot and the GPU. The slot's bytes cross the bus, and the GPU casts them.

        The range is checked in the slot: before an upload, and after a download.
        """
        uploads, into, out_of = source.gpu is None, cast.into, cast.out_of
        (slot, stored), (array, held) = ((source, out_of), (target, into))[:: 1 if uploads else -1]
        aligned = not any(number % held.itemsize for number in (array.address, *array.strides))
        doubtful = cast.checks and (uploads or not cast.shows_in_result)
        if doubtful or not (aligned and cast_kernel.has_kernel(into, out_of)):
            self._cast_on_host(target, source, cast)
            return
        block = self._temporary(slot.nbytes * stored.itemsize)
        whole, twin = slot.at(0, block.shape, (1,)), block.at(0, slot.shape, slot.strides)
        if uploads:
            self._run(plan_copy(block, whole))
        spans = (array, twin) if uploads else (twin, array)
        self._launch(cast_kernel, *cast_kernel.launch_arguments(*spans, into, out_of))
        if not uploads:
            self._run(plan_copy(whole, block))
        if cast.checks:
            self._unchecked.append((target, source, cast))

    def _cast_on_host(self, target: Span, source: Span, cast: Cast) -> None:
        """For suspect values, and rare dtypes that the kernel lacks. It waits for the stream."""
        size = (cast.into if source.gpu is None else cast.out_of).itemsize
        middle = Span.of(host_empty((target.nbytes * size,)))
        middle = middle.at(0, target.shape, c_strides(target.shape, size))
        try:
            if source.gpu is None:
                cast.on_host(middle, source)
                self._run(plan_copy(target.with_bytes(size), middle.with_bytes(size)))
            else:
                self._run(plan_copy(middle.with_bytes(size), source.with_bytes(size)))
        finally:
            self.record()()
        if source.gpu is not None:
            cast.on_host(target, middle)

    def _through_twin(self, target: Span, source: Span) -> None:
        """Cross the bus in one piece, and rearrange on the GPU. The host's side has no gaps."""
        host = target if target.gpu is None else source
        low, high = host.bounds()
        assert high - low == host.nbytes
        whole = host.at(low - host.address, (host.nbytes,), (1,))
        block = self._temporary(host.nbytes)
        twin = block.at(host.address - low, host.shape, host.strides)
        steps = (
            [(block, whole), (target, twin)] if host is source else [(twin, source), (whole, block)]
        )
        for step in steps:
            self._run(plan_copy(*step))
