"""Devices whose memory is NumPy's: the host itself, and `cpu:N`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._core import DType, Exposed, HostArray, Shape, Span, address_of
from .._native import Cast, Driver, copy_on_host
from .._runtime import (
    Cancelled,
    Future,
    SerialExecutor,
    Workers,
    block,
    finished,
    host_empty,
    may_be_cut_short,
)
from .base import Consumer, Copies, DeviceBackend, Fence, Stream, strided_bytes

_ALIGN = 256  # as CUDA aligns its allocations


class Allocation(Exposed):
    """The base of an array, which tells what device it was made on."""

    def __init__(self, backend: DeviceBackend, owner: object, address: int, nbytes: int) -> None:
        super().__init__(owner, address, (nbytes,), None, "|u1")
        self.backend = backend

    def array(self, shape: Shape, dtype: DType, strides: Shape | None) -> HostArray:
        return np.ndarray(shape, dtype, np.asarray(self), strides=strides)


def backend_of(array: HostArray) -> DeviceBackend:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.backend if isinstance(base, Allocation) else HOST


def aligned_allocation(backend: DeviceBackend, nbytes: int) -> Allocation:
    memory = host_empty((nbytes + _ALIGN,))
    address = address_of(memory)
    return Allocation(backend, memory, address + -address % _ALIGN, nbytes)


def _private(elements: Span, dtype: DType) -> Span:
    return Span.of(host_empty(elements.shape, dtype)).elements()


def _cast_on_host(target: Span, source: Span, cast: Cast) -> None:
    """A cast is not guarded against SIGBUS, so the core copies to and from a mapped file."""
    if may_be_cut_short(source.owner):
        mapped, source, size = source, _private(source, cast.out_of), cast.out_of.itemsize
        copy_on_host(source.with_bytes(size), mapped.with_bytes(size))
    result = _private(target, cast.into) if may_be_cut_short(target.owner) else target
    cast.on_host(result, source)
    if result is not target:
        copy_on_host(target.with_bytes(cast.into.itemsize), result.with_bytes(cast.into.itemsize))


def copy_all(copies: Copies) -> None:
    for copy in copies:
        if len(copy) == 2:
            copy_on_host(*copy)
        else:
            _cast_on_host(*copy)


class _InlineStream(Stream):
    """The host copies on the thread that asks."""

    def copy(self, copies: Copies) -> None:
        copy_all(copies)

    def record(self) -> Fence:
        return self.close

    def close(self) -> None:
        pass


class HostStream(Stream):
    """Copies on a borrowed thread. After one failure, all later work fails too."""

    def __init__(self, backend: DeviceBackend, threads: Workers) -> None:
        self._backend = backend
        self._executor = SerialExecutor(threads)
        self._last: Future[None] = finished(None)
        self._failure: BaseException | None = None

    def copy(self, copies: Copies) -> None:
        self._submit(partial(self._copy, copies))

    def _submit(self, step: Callable[[], None]) -> None:
        self._last = self._executor.submit(self._run, step)

    def _run(self, step: Callable[[], None]) -> None:
        if self._failure is None:
            try:
                return step()
            except Exception as error:
                self._failure = self._backend.explain(error)
        raise self._failure

    def _copy(self, copies: Copies) -> None:
        copy_all(copies)

    def record(self) -> Fence:
        return partial(block, self._last)

    def close(self) -> None:
        block(self._last)

    def abandon(self) -> None:
        self._failure = self._failure or Cancelled()


class Host(DeviceBackend):
    """Ordinary memory, which sources fill directly."""

    name = "cpu"
    staged = False

    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> HostArray:
        if strides is None:
            return host_empty(shape, dtype)
        nbytes = strided_bytes(shape, dtype, strides)
        return aligned_allocation(self, nbytes).array(shape, dtype, strides)

    def stream(self, threads: Workers) -> Stream:
        return _InlineStream()


class CpuDevice(DeviceBackend):
    """An asynchronous device made of threads. It goes through the ring as a GPU does."""

    def __init__(self, name: str, driver: Driver | None = None) -> None:
        self.name, self.driver = name, driver

    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> HostArray:
        try:
            allocation = aligned_allocation(self, strided_bytes(shape, dtype, strides))
        except MemoryError as error:
            raise self.explain(error) from error
        return allocation.array(shape, dtype, strides)

    def stream(self, threads: Workers) -> Stream:
        return HostStream(self, threads)


HOST = Host()
