"""A double of CuPy's runtime, for machines with no GPU.

Arrays are real `cupy.ndarray`s; only the runtime, streams, events, allocators and kernel launch
are replaced. Work is deferred for as long as CUDA would allow: nothing on a stream runs until
somebody waits for it. So a buffer reused early, or a missing wait, gives wrong values.

Where there is no driver, each call is first made on the real CuPy, which checks its arguments and
then fails. What CUDA would refuse, or what would stall a loop, goes in `faults`.
"""

import asyncio
import bisect
import ctypes
import inspect
import itertools
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from contextlib import suppress
from functools import partial, wraps
from types import SimpleNamespace

import cupy
import numpy as np
from cupy.cuda import runtime

from asyncio_tensors._devices import cast_kernel, cuda_driver, strided

from .host_kernels import built, cast_on_the_host

_LAUNCH = inspect.signature(cupy.cuda.Function.__call__)  # once: it leaves much garbage

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_HANDLE, LAUNCH_FAILURE = 1, 2, 101, 400, 719
NO_DRIVER = not cupy.cuda.is_available()
RUNTIME_CALLS = (
    "deviceCanAccessPeer", "deviceEnablePeerAccess", "deviceGetPCIBusId", "deviceSynchronize",
    "eventQuery", "eventRecord", "getDevice", "getDeviceCount",
    "hostRegister", "hostUnregister", "memcpy2DAsync", "memcpyAsync", "memcpyPeerAsync",
    "memsetAsync", "pointerGetAttributes", "setDevice",
)  # fmt: skip
CUDA_CALLS = ("Event", "alloc", "alloc_pinned_memory", "get_current_stream")
DRIVER_CALLS = (
    ("cuCtxSetCurrent", ctypes.c_void_p),
    ("cuThreadExchangeStreamCaptureMode", ctypes.POINTER(ctypes.c_int)),
    ("cuMemcpyHtoDAsync_v2", ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p),
    ("cuEventRecord", ctypes.c_void_p, ctypes.c_void_p),
    ("cuEventSynchronize", ctypes.c_void_p),
)
MAY_RUN_ON_A_LOOP = ("ctxGetCurrent", "getDevice", "get_current_stream")
STARTS_NO_CONTEXT = (*MAY_RUN_ON_A_LOOP, "deviceGetPCIBusId", "getDeviceCount")
INVALID_CONTEXT, NOT_READY, PEER_ENABLED, RELAXED = 201, 600, 704, 2
POISON = 0xDB
_GPU_SHIFT = 57  # a device address is a host address with high bits that the host cannot use
_LATENCY = 2e-4


def host_bytes(address, shape, strides=None):
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": "|u1"}))


def reach(address, shape, strides):
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return address + sum(s for s in steps if s < 0), address + sum(s for s in steps if s > 0) + 1


def gpu_of(address):
    return (address >> _GPU_SHIFT) - 1 if address >> _GPU_SHIFT else None


class Line:
    """What is queued on one stream. Whoever waits for it runs it."""

    def __init__(self, gpu, blocking):
        self.gpu, self.blocking = gpu, blocking
        self.queued = self.done = 0
        self._work = deque()
        self._busy = False
        self._changed = threading.Condition()

    def add(self, work):
        with self._changed:
            self._work.append(work)
            self.queued += 1

    def mark(self):
        """A function that runs all that is queued now."""
        return partial(self._run, self.queued)

    def _run(self, count):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.done >= count or not self._busy)
                if self.done >= count:
                    return
                self._busy, work = True, self._work.popleft()
            try:
                work()
            finally:
                with self._changed:
                    self._busy = False
                    self.done += 1
                    self._changed.notify_all()


class Gpu:
    def __init__(self, number):
        self.number = number
        self.legacy = Line(number, blocking=True)
        self.capacity = float("inf")
        self.used = self.peak = 0
        self.free = defaultdict(list)  # by the stream that was current at allocation, and size
        self.failed = False
        self.copies_until_failure = float("inf")
        self.before_copy = lambda: None


class PerThread:
    """As `threading.local`, which a thread of the core would lose after each callback."""

    def __init__(self):
        self._all = defaultdict(SimpleNamespace)

    def __call__(self):
        return self._all[threading.get_native_id()]


class Double:
    """Attributes:
    calls: How often each function was called by the library.
    touched: The GPUs whose context has been started.
    pinned: The size of each page-locked range, by its address.
    peers: Each GPU that has access to another, with that one.
    capturing: Another thread is capturing a graph, in CUDA's global mode.
    pageable_copies: How many copies used host memory that was not page-locked.
    spies: Functions, by the name of a call, that run before it. They may raise.
    """

    def __init__(self, patch, gpus=2):
        self.gpus = [Gpu(number) for number in range(gpus)]
        self.calls, self.touched, self.pinned, self.faults = Counter(), set(), {}, []
        self.spies, self.peers = {}, set()
        self.pageable_copies = 0
        self.started = self.capturing = False
        self._thread = PerThread()
        self._lock = threading.RLock()
        self._handles = itertools.count(16)
        self._lines, self._events = {}, weakref.WeakValueDictionary()
        self._starts, self._blocks = [], {}
        self._pending = Counter()  # copies that have yet to use a pinned range
        for module, names in (
            (runtime, RUNTIME_CALLS),
            (cupy.cuda, CUDA_CALLS),
            (cupy.cuda.driver, ["ctxGetCurrent"]),
        ):
            for name in names:
                fake = self._checked(name, getattr(module, name), getattr(self, name))
                patch.setattr(module, name, fake)
        # A real stream that failed to start complains when it is collected.
        stream = self._checked("Stream", inspect.signature(cupy.cuda.Stream).bind, self.Stream)
        stream.null, stream.ptds = Stream(self, 0, -1), Stream(self, 2, -1)
        self.null = stream.null
        patch.setattr(cupy.cuda, "Stream", stream)
        patch.setattr(cupy, "RawKernel", partial(Kernel, self, cupy.RawKernel))
        for name, *parameters in DRIVER_CALLS:
            setattr(self, name, self._as_c(getattr(self, name), parameters))
        patch.setattr(cuda_driver, "_library", lambda: self)
        patch.setattr(cuda_driver, "_thread_state", threading.local())

    # Bookkeeping

    @property
    def _local(self):
        return self._thread()

    def _as_c(self, function, parameters):
        def call(*args):
            try:
                function(*args)
            except runtime.CUDARuntimeError as error:
                return error.status
            except BaseException as error:
                self.faults.append(repr(error))
                return INVALID_VALUE
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)

    def _checked(self, name, real, fake):
        @wraps(fake)
        def call(*args, **kwargs):
            if NO_DRIVER:
                with suppress(RuntimeError):  # wrong arguments raise TypeError or OverflowError
                    real(*args, **kwargs)
            self.enter(name, args)
            return fake(*args, **kwargs)

        return call

    def enter(self, name, args=(), by_the_core=False):
        if by_the_core:
            self.require(hasattr(self._local, "gpu"), "no current context", INVALID_CONTEXT)
        if by_the_core or sys._getframe(2).f_globals["__name__"].startswith("asyncio_tensors"):
            with self._lock:
                self.calls[name] += 1
            if name not in MAY_RUN_ON_A_LOOP and asyncio._get_running_loop() is not None:
                self.faults.append(f"{name} was called on an event loop")
            forbidden = name == "alloc" or name.endswith((".synchronize", "Query", "Register"))
            if self.capturing and forbidden and getattr(self._local, "capture_mode", 0) != RELAXED:
                self.faults.append(f"{name} spoilt another thread's graph capture")
            if name in self.spies:
                self.spies[name](*args)
        self.started |= name != "ctxGetCurrent"
        if name not in (*STARTS_NO_CONTEXT, "setDevice"):
            self.touched.add(self.gpu.number)
            self._check_context(self.gpu)

    def _check_context(self, gpu):
        if gpu.failed:
            raise runtime.CUDARuntimeError(LAUNCH_FAILURE)

    def require(self, condition, fault, status=INVALID_VALUE):
        if not condition:
            self.faults.append(fault)
            raise runtime.CUDARuntimeError(status)

    @property
    def gpu(self):
        return self.gpus[getattr(self._local, "gpu", 0)]

    def stack(self, gpu):
        """The calling thread's streams for one GPU. The last is current."""
        return vars(self._local).setdefault(f"streams{gpu}", [self.null])

    def line(self, pointer):
        if pointer in (0, 1):
            return self.gpu.legacy
        if pointer == 2:
            pointer = (threading.get_ident(), self.gpu.number)
            self._lines.setdefault(pointer, Line(self.gpu.number, blocking=True))
        return self._lines[pointer]

    def enqueue(self, pointer, work):
        line = self.line(pointer)
        self.require(line.gpu == self.gpu.number, "a stream of another device", INVALID_HANDLE)
        legacy = self.gpu.legacy
        with self._lock:  # the legacy stream and the blocking ones wait for each other
            others = list(self._lines.values()) if line is legacy else [legacy]
            for other in others:
                if line.blocking and other.blocking and other.gpu == line.gpu:
                    line.add(other.mark())
            line.add(work)
        return line

    def wait(self, mark, gpu):
        time.sleep(_LATENCY)
        mark()
        self._check_context(self.gpus[gpu])

    @property
    def copies_pending(self):
        return self._pending.total()

    def finish(self):
        """Run all that is queued anywhere."""
        for line in [*self._lines.values(), *(gpu.legacy for gpu in self.gpus)]:
            line.mark()()

    # Memory

    def _pinned_range(self, low, high):
        with self._lock:
            return next((a for a, size in self.pinned.items() if a <= low < high <= a + size), None)

    def view(self, address, shape, strides):
        if gpu_of(address) is not None:
            low, high = reach(address, shape, strides)
            with self._lock:
                start = self._starts[bisect.bisect_right(self._starts, low) - 1]
            inside = start <= low and high <= start + self._blocks[start].nbytes
            self.require(inside, "an access outside a device allocation")
        return host_bytes(address % (1 << _GPU_SHIFT), shape, strides)

    def alloc(self, size):
        gpu = self.gpu
        if not size:
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, gpu.number), 0)
        with self._lock:
            if gpu.used + size > gpu.capacity:
                raise cupy.cuda.memory.OutOfMemoryError(size, gpu.used, 0)
            gpu.used += size
            gpu.peak = max(gpu.peak, gpu.used)
            arena = gpu.free[self.line(self.stack(gpu.number)[-1].ptr), size]
            address = arena.pop() if arena else self._new_block(gpu, size)
        owner = threading.Event()  # any object that can be weakly referenced
        weakref.finalize(owner, self._release, gpu, arena, address, size)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, gpu.number), 0)

    def _new_block(self, gpu, size):
        memory = np.empty(size + 256, np.uint8)
        block = memory[-memory.ctypes.data % 256 :][:size]
        block[: 64 << 20] = POISON
        address = block.ctypes.data + (gpu.number + 1 << _GPU_SHIFT)
        self._blocks[address] = block
        bisect.insort(self._starts, address)
        return address

    def _release(self, gpu, arena, address, size):
        with self._lock:  # as in CuPy, no event is consulted
            gpu.used -= size
            arena.append(address)

    def alloc_pinned_memory(self, size):
        memory = np.empty(max(512, 1 << (size - 1).bit_length()), np.uint8)
        block = threading.Event()
        block.ptr, block.memory = memory.ctypes.data, memory
        with self._lock:
            self.pinned[block.ptr] = memory.nbytes
        weakref.finalize(block, self._unpin, block.ptr)
        return block

    def hostRegister(self, address, size, flags):  # noqa: N802
        self.require(flags & 1, "memory was pinned for one GPU only")
        with self._lock:
            clear = all(a + n <= address or address + size <= a for a, n in self.pinned.items())
            self.require(size and clear, "memory was pinned twice")
            self.pinned[address] = size

    def hostUnregister(self, address):  # noqa: N802
        self.require(address in self.pinned, "memory that was not pinned was unpinned")
        self._unpin(address)

    def _unpin(self, address):
        with self._lock:
            if self._pending[address]:
                self.faults.append("pinned memory was released under a copy")
            del self.pinned[address]

    def pointerGetAttributes(self, address):  # noqa: N802
        kind = runtime.memoryTypeUnregistered
        if gpu_of(address) is not None:
            kind = runtime.memoryTypeDevice
        elif self._pinned_range(address, address + 1):
            kind = runtime.memoryTypeHost
        return runtime.PointerAttributes(0, address, address, kind)

    # Copies

    def copy(self, target, into, source, out_of, shape, stream):
        """`into` and `out_of` are the strides."""
        gpu, pinned = self.gpu, None
        written, read = self.view(target, shape, into), self.view(source, shape, out_of)
        for address, strides in ((target, into), (source, out_of)):
            if gpu_of(address) is None:
                pinned = self._pinned_range(*reach(address, shape, strides))
                if pinned is None and self._pinned_range(address, address + 1):
                    raise runtime.CUDARuntimeError(INVALID_VALUE)  # it runs out of a pinned range
                self.pageable_copies += pinned is None
        if gpu_of(source) is None and pinned is None:
            read = read.copy()  # the driver stages pageable memory during the call

        def work():
            gpu.before_copy()
            gpu.copies_until_failure -= 1
            gpu.failed |= gpu.copies_until_failure < 0
            if not gpu.failed:
                np.copyto(written, read)
            with self._lock:
                self._pending[pinned] -= 1

        with self._lock:
            self._pending[pinned] += 1
        line = self.enqueue(stream, work)
        if gpu_of(target) is None and pinned is None:
            line.mark()()

    def _check_kind(self, target, source, kind):
        here = self.gpu.number
        kinds = {
            (here, None): runtime.memcpyHostToDevice,
            (None, here): runtime.memcpyDeviceToHost,
            (here, here): runtime.memcpyDeviceToDevice,
        }
        self.require(kinds.get((gpu_of(target), gpu_of(source))) == kind, "a wrong kind of copy")

    def memcpyAsync(self, target, source, size, kind, stream):  # noqa: N802
        self._check_kind(target, source, kind)
        self.copy(target, (1,), source, (1,), (size,), stream)

    def memcpy2DAsync(self, target, into, source, out_of, width, height, kind, stream):  # noqa: N802
        self._check_kind(target, source, kind)
        self.require(width <= min(into, out_of) and max(into, out_of) < 2**31, "a bad pitch")
        self.copy(target, (into, 1), source, (out_of, 1), (height, width), stream)

    def memcpyPeerAsync(self, target, into, source, out_of, size, stream):  # noqa: N802
        self.require((gpu_of(target), gpu_of(source)) == (into, out_of), "a wrong peer")
        self.copy(target, (1,), source, (1,), (size,), stream)

    def memsetAsync(self, address, value, size, stream):  # noqa: N802
        self.enqueue(stream, partial(self.view(address, (size,), (1,)).fill, value))

    # Devices, streams and events

    def cuInit(self, flags):  # noqa: N802
        self.started = True
        return 0

    def cuDeviceGet(self, device, number):  # noqa: N802
        device.contents.value = number
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):  # noqa: N802
        context.contents.value = device.value + 1
        self.touched.add(device.value)
        return 0

    def cuDevicePrimaryCtxGetState(self, device, flags, active):  # noqa: N802
        active.contents.value = device.value in self.touched
        return 0

    def deviceCanAccessPeer(self, gpu, peer):  # noqa: N802
        return int(gpu != peer)

    def deviceEnablePeerAccess(self, peer):  # noqa: N802
        if (self.gpu.number, peer) in self.peers:
            raise runtime.CUDARuntimeError(PEER_ENABLED)
        self.peers.add((self.gpu.number, peer))

    def deviceSynchronize(self):  # noqa: N802
        with self._lock:
            lines = [*self._lines.values(), self.gpu.legacy]
        for mark in [line.mark() for line in lines if line.gpu == self.gpu.number]:
            mark()

    def ctxGetCurrent(self):  # noqa: N802
        if not self.started:
            raise RuntimeError("CUDA_ERROR_NOT_INITIALIZED")
        return int(hasattr(self._local, "gpu"))

    def cuDeviceGetCount(self, count):  # noqa: N802
        count.contents.value = len(self.gpus)
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):  # noqa: N802
        self._local.capture_mode, mode.contents.value = mode.contents.value, 0

    # The core's calls count as those of the runtime that do the same.

    def cuCtxSetCurrent(self, context):  # noqa: N802
        self.setDevice(context - 1)

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):  # noqa: N802
        args = target, source, size, runtime.memcpyHostToDevice, stream
        self.enter("memcpyAsync", args, by_the_core=True)
        self.memcpyAsync(*args)

    def cuEventRecord(self, event, stream):  # noqa: N802
        self.enter("eventRecord", (event, stream), by_the_core=True)
        self.eventRecord(event, stream)

    def cuEventSynchronize(self, event):  # noqa: N802
        self.enter("Event.synchronize", by_the_core=True)
        self._events[event].synchronize()

    def getDevice(self):  # noqa: N802
        return getattr(self._local, "gpu", 0)

    def getDeviceCount(self):  # noqa: N802
        return len(self.gpus)

    def deviceGetPCIBusId(self, number):  # noqa: N802
        return f"FFFF:A{number}:00.0"

    def setDevice(self, number):  # noqa: N802
        self.require(0 <= number < len(self.gpus), "no such device", INVALID_DEVICE)
        self._local.gpu = number
        self.touched.add(number)

    def get_current_stream(self, device_id=-1):
        return self.stack(self.gpu.number if device_id < 0 else device_id)[-1]

    def Stream(self, non_blocking=False):  # noqa: N802
        pointer = next(self._handles)
        with self._lock:
            self._lines[pointer] = Line(self.gpu.number, blocking=not non_blocking)
        return Stream(self, pointer, self.gpu.number)

    def Event(self, block=False, disable_timing=False):  # noqa: N802
        event = Event(self, next(self._handles), block)
        self._events[event.ptr] = event
        return event

    def eventRecord(self, pointer, stream):  # noqa: N802
        event = self._events[pointer]
        self.require(event.gpu == self.gpu.number, "an event of another device", INVALID_HANDLE)
        event.idle = self.line(stream).done == self.line(stream).queued and not self._others(stream)
        event.mark = self.enqueue(stream, lambda: None).mark()

    def _others(self, stream):
        """Whether a stream would wait for others, as the legacy one does."""
        line = self.line(stream)
        with self._lock:
            others = list(self._lines.values()) if line is self.gpu.legacy else [self.gpu.legacy]
        return line.blocking and any(o.blocking and o.done < o.queued for o in others)

    def eventQuery(self, pointer):  # noqa: N802
        event = self._events[pointer]
        if event.idle:
            self.wait(event.mark, event.gpu)
        return 0 if event.idle else NOT_READY


class Stream:
    def __init__(self, double, pointer, device_id):
        self._double, self.ptr, self.device_id = double, pointer, device_id

    def __enter__(self):
        gpu = self._double.gpu.number
        self._double.require(self.device_id in (-1, gpu), "entered a stream of another device")
        self._double.stack(gpu).append(self)
        vars(self._double._local).setdefault("entered", []).append(gpu)
        return self

    def __exit__(self, *_):
        self._double.stack(self._double._local.entered.pop()).pop()

    def wait_event(self, event):
        self._double.enter("Stream.wait_event")
        self._double.enqueue(self.ptr, event.mark)

    def synchronize(self):
        self._double.enter("Stream.synchronize")
        line = self._double.line(self.ptr)
        self._double.wait(line.mark(), line.gpu)


class Event:
    def __init__(self, double, pointer, block):
        self._double, self.ptr, self._block = double, pointer, block
        self.gpu = double.gpu.number
        self.mark, self.idle = lambda: None, True

    def synchronize(self):
        self._double.enter("Event.synchronize")
        self._double.require(self._block, "a wait that spins")
        self._double.wait(self.mark, self.gpu)


class Kernel:
    """Does what the copy kernel's argument asks, or runs the cast kernel's own source."""

    def __init__(self, double, real, code, name):
        self._double, self._real = double, real(code, name)
        self._casts = name == cast_kernel.KERNEL_NAME
        self._built = False

    def compile(self):
        if NO_DRIVER:
            with suppress(RuntimeError):
                self._real.compile()
        self._double.enter("RawKernel.compile")
        self._built = True

    def __call__(self, grid, block, args, **options):
        double = self._double
        _LAUNCH.bind(None, grid, block, args, **options)
        double.enter("RawKernel")
        double.require(self._built, "a launch that builds its kernel, as every lane's would")
        [layout] = args
        assert {type(grid), type(block), type(args)} == {tuple}
        assert (type(layout), layout.size) == (np.ndarray, 1), "CuPy passes only these by value"
        double.require(0 < grid[0] < 2**31 and block == (strided.KERNEL_THREADS,), "a bad launch")
        if self._casts:
            self._cast(grid[0], layout.copy(), options["stream"].ptr)
            return
        [layout] = layout
        rank, unit = int(layout["rank"]), int(layout["unit"])
        shape = layout["shape"][:rank].tolist()
        assert np.prod(shape) == layout["count"]
        sides = []
        for side in ("target", "source"):
            address, strides = int(layout[side]), layout[f"{side}_strides"][:rank].tolist()
            double.require(gpu_of(address) == double.gpu.number, "a kernel on foreign memory")
            double.require(not any(n % unit for n in (address, *strides)), "a misaligned access")
            sides += [address, (*strides, 1)]
        double.copy(*sides, (*shape, unit), options["stream"].ptr)

    def _cast(self, blocks, argument, stream):
        double, [fields] = self._double, argument
        shape = fields["shape"][: fields["rank"]].tolist()
        for side in ("target", "source"):
            address, strides = int(fields[side]), fields[f"{side}_strides"][: len(shape)].tolist()
            double.require(gpu_of(address) == double.gpu.number, "a kernel on foreign memory")
            argument[side] = double.view(address, tuple(shape), tuple(strides)).ctypes.data
        built(cast_kernel)
        double.enqueue(stream, partial(cast_on_the_host, blocks, argument))
