"""The caller's arrays, of any framework, as memory that the engine can address."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core import Array, DType, HostArray, Shape, Span, native
from .._runtime import may_be_cut_short, on_calling_thread, thread_state
from . import dlpack
from .base import DeviceBackend
from .cuda import current_stream
from .host import HOST, backend_of


@dataclass(slots=True)
class Operand:
    """An array, as seen on the caller's thread.

    Attributes:
        backend: None for a GPU whose back end has not been looked up yet, and for an array that is
            yet to be gathered from several devices.
        producer: For a GPU array, its framework's current stream.
        any_order: Its framework has native byte order only, so values are converted to that.
        any_dtype: It is an `out` into which values may be cast.
    """

    array: Array
    dtype: DType
    shape: Shape
    span: Span
    backend: DeviceBackend | None
    producer: object = None
    any_order: bool = False
    any_dtype: bool = False

    @property
    def nbytes(self) -> int:
        return self.span.nbytes

    @property
    def memory(self) -> object:
        """A key that is equal for tied arrays: the same view of the same memory."""
        span = self.span.merged()
        return span.gpu, span.address, span.shape, span.strides, self.dtype, self.shape

    @property
    def fortran(self) -> bool:
        """Whether it is contiguous in Fortran order only."""
        return (
            len(self.shape) > 1
            and not self.span.merged().flat
            and (self.span.transposed().merged().flat)
        )


def span_of(array: Array) -> Span:
    """The memory of a NumPy or CuPy array."""
    if isinstance(array, np.ndarray):
        return Span.of(array)
    shape, strides = (*array.shape, array.dtype.itemsize), (*array.strides, 1)
    return Span(array.data.ptr, shape, strides, array, array.data.device_id)


def is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def _from_numpy(given: object, array: HostArray, role: str, writable: bool) -> Operand:
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{role} is a masked array, whose mask would be lost")
    if writable and not array.flags.writeable:
        raise ValueError(f"{role} is read-only")
    return Operand(given, array.dtype, array.shape, Span.of(array), backend_of(array))


def _from_cupy(array: Any) -> Operand:
    span = span_of(array)
    assert span.gpu is not None
    return Operand(array, array.dtype, array.shape, span, None, current_stream(span.gpu), True)


@thread_state
def _torch_stream(device: Any) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def _from_torch(tensor: Any, role: str, writable: bool) -> Operand:
    torch = sys.modules["torch"]
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise TypeError(
            f"{role} is a {tensor.layout} tensor on {tensor.device}; it has no memory to copy"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{role} is a lazy view; call resolve_conj() or resolve_neg() on it first")
    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        dtype = None
    if dtype is None or dtype.itemsize != tensor.element_size():
        raise TypeError(f"{role} has the dtype {tensor.dtype}, which NumPy does not know")
    shape = tuple(tensor.shape)
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"{role} is a {type(tensor).__name__} with no memory of its own")
    strides = (*(step * dtype.itemsize for step in tensor.stride()), 1)
    # The storage is what owns the memory: `tensor.data = ...` may point the tensor elsewhere.
    span = Span(tensor.data_ptr(), (*shape, dtype.itemsize), strides, tensor.untyped_storage())
    if writable and not tensor.is_inference():  # so that autograd notices values that it had saved
        torch.autograd.graph.increment_version(tensor)
    if tensor.device.type == "cpu":
        return Operand(tensor, dtype, shape, span, HOST, None, True)
    span.gpu = tensor.device.index
    return Operand(tensor, dtype, shape, span, None, _torch_stream(tensor.device), True)


def _from_dlpack(given: Any, role: str, writable: bool) -> Operand:
    try:
        span, dtype, may_write = on_calling_thread(dlpack.export, given, role)
    except BufferError as error:  # as from a JAX array that is sharded or replicated
        if writable or not hasattr(given, "__array__"):
            raise TypeError(f"{role} cannot share its memory: {error}") from None
        dtype, shape = np.dtype(given.dtype), tuple(given.shape)
        return Operand(
            given, dtype, shape, Span(0, (), (), None).packed(0, (*shape, dtype.itemsize)), None
        )
    if writable and not may_write:
        raise ValueError(f"{role} is read-only, or its framework does not say that it is writable")
    return Operand(
        given, dtype, span.shape[:-1], span, HOST if span.gpu is None else None, None, True
    )


def is_plain_array(given: object) -> bool:
    """Whether it is ordinary host memory in C order, whose bytes can be taken as they lie."""
    return (
        type(given) is np.ndarray
        and given.flags.c_contiguous
        and (given.base is None or not (backend_of(given).staged or may_be_cut_short(given)))
    )


def check_no_objects(dtype: DType, role: str) -> None:
    if dtype.hasobject:
        raise TypeError(f"{role} holds Python objects, which a tensor cannot")


def operand(given: object, role: str, *, writable: bool = False, cast: bool = False) -> Operand:
    """Describe `given` without copying it. `role` is what errors call it."""
    if isinstance(given, np.ndarray):
        result = _from_numpy(given, given, role, writable)
    elif is_instance(given, "cupy", "ndarray"):
        result = _from_cupy(given)
    elif is_instance(given, "torch", "Tensor"):
        result = _from_torch(given, role, writable)
    elif isinstance(given, (np.generic, int, float, complex)) and not writable:
        result = _from_numpy(given, np.asarray(given), role, writable)
    elif hasattr(given, "__dlpack__"):
        result = _from_dlpack(given, role, writable)
    else:
        raise TypeError(
            f"{role} must be a NumPy, CuPy, torch or DLPack array, not {type(given).__name__}"
        )
    span, result.any_dtype = result.span, cast
    axes = zip(span.shape, span.strides, strict=True)
    if writable and span.nbytes and any(size > 1 and not step for size, step in axes):
        raise ValueError(f"{role} is a broadcast view, whose elements share memory")
    return result


def matched_operands(dst: Array, src: Array) -> tuple[Operand, Operand]:
    target, source = operand(dst, "dst", writable=True), operand(src, "src")
    check_no_objects(source.dtype, "src")
    # Where one side has native byte order only, the order is a matter of storage, not a cast.
    order = native if target.any_order or source.any_order else np.dtype
    if (order(target.dtype), target.shape) != (order(source.dtype), source.shape):
        raise ValueError(
            f"src is {source.dtype} {source.shape}, but dst is {target.dtype} {target.shape}"
        )
    return target, source
