"""Devices whose memory is NumPy's: the host itself, and `cpu:N`."""

import numpy as np

from .._core.dtypes import DType, HostArray, Shape
from .._core.spans import Exposed, address_of, copy_on_host
from .._runtime.memory import host_empty
from .._runtime.workers import Workers
from .base import Backend, Copies, Stream, strided_bytes

_ALIGN = 256  # as CUDA aligns its allocations


class Allocation(Exposed):
    """The base of an array, which tells what device it was made on."""

    def __init__(self, backend: Backend, owner: object, address: int, nbytes: int) -> None:
        super().__init__(owner, address, (nbytes,), None, "|u1")
        self.backend = backend

    def array(self, shape: Shape, dtype: DType, strides: Shape | None) -> HostArray:
        return np.ndarray(shape, dtype, np.asarray(self), strides=strides)


def backend_of(array: HostArray) -> Backend:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.backend if isinstance(base, Allocation) else HOST


def aligned_allocation(backend: Backend, nbytes: int) -> Allocation:
    memory = host_empty((nbytes + _ALIGN,))
    address = address_of(memory)
    return Allocation(backend, memory, address + -address % _ALIGN, nbytes)


class HostStream(Stream):
    def _copy(self, copies: Copies) -> None:
        for target, source in copies:
            copy_on_host(target, source)


class Host(Backend):
    """Ordinary memory, which sources fill directly."""

    name = "cpu"
    staged = False

    def empty(
        self, shape: Shape, dtype: DType, consumer: object, strides: Shape | None = None
    ) -> HostArray:
        if strides is None:
            return host_empty(shape, dtype)
        nbytes = strided_bytes(shape, dtype, strides)
        return aligned_allocation(self, nbytes).array(shape, dtype, strides)

    def stream(self, threads: Workers) -> Stream:
        return HostStream(self, threads)


class CpuDevice(Backend):
    """An asynchronous device made of threads. It goes through the ring as a GPU does."""

    def __init__(self, name: str) -> None:
        self.name = name

    def empty(
        self, shape: Shape, dtype: DType, consumer: object, strides: Shape | None = None
    ) -> HostArray:
        try:
            allocation = aligned_allocation(self, strided_bytes(shape, dtype, strides))
        except MemoryError as error:
            raise self.explain(error) from error
        return allocation.array(shape, dtype, strides)

    def stream(self, threads: Workers) -> Stream:
        return HostStream(self, threads)


HOST = Host()
