"""Devices as the caller sees them, and the hand-over of their arrays to torch."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from .._core import (
    Array,
    Casts,
    DeviceError,
    DType,
    HostArray,
    Ragged,
    Shape,
    TensorSpec,
    c_strides,
    is_extension,
    is_text,
    quote,
    require,
    whole_number,
)
from .._devices import (
    Consumer,
    DeviceBackend,
    check_no_objects,
    current_consumer,
    current_gpu,
    gpu_named,
    is_instance,
    known_backend,
    open_backend,
)
from .._engine import ON_HOST, Destination
from .._runtime import block_on, default_pool, wait_detached
from .operation import Operation
from .pool import ProactorPool
from .queue import Queue

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


class Device:
    """A place for arrays. Get one from `get_device` or `open_device`. It is pickled by name."""

    def __init__(self, _backend: DeviceBackend) -> None:
        if not isinstance(_backend, DeviceBackend):
            raise TypeError('a Device is not made directly; use get_device("cuda:0")')
        self._backend = _backend

    @property
    def name(self) -> str:
        """Such as "cpu", "cpu:0" or "cuda:1"."""
        return self._backend.name

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__name__} {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._backend is self._backend

    def __hash__(self) -> int:
        return hash(self._backend)

    def empty(
        self,
        shape: ShapeLike,
        dtype: npt.DTypeLike,
        *,
        row_axis: int | None = None,
        row_align: int | None = None,
    ) -> Array:
        """A new array of `shape` and `dtype`, not initialised. This may block.

        With `row_align`, a power of two, rows are a multiple of that many bytes apart. A row is
        made of the axes from `row_axis` on; by default, of the last axis.
        """
        spec = TensorSpec("", dtype, shape)
        backend = self._backend
        check_no_objects(spec.dtype, "the dtype")
        if backend.device_dtype(spec.dtype) != spec.dtype:
            raise DeviceError(f"{self.name} cannot hold the byte order of the dtype {spec.dtype}")
        strides = None
        if row_align is not None:
            strides = _padded(
                spec.shape, spec.dtype, -1 if row_axis is None else row_axis, row_align
            )
        elif row_axis is not None:
            raise ValueError("row_axis needs row_align")
        if backend.instant:
            return backend.empty(spec.shape, spec.dtype, Consumer(), strides)
        # On a library thread, so that the caller's current CUDA device stays as it is.
        consumer = Consumer() if backend.gpu is None else current_consumer(backend.gpu)
        make = partial(backend.empty, spec.shape, spec.dtype, consumer, strides)
        return block_on(_on_library_thread, backend.node, make, brief=True)

    def queue(self, *, pool: ProactorPool | None = None) -> Queue:
        """A new queue of work that is done in order. Use it with `async with`."""
        return Queue(self._backend, pool)


DeviceLike: TypeAlias = Device | str | None


async def _on_library_thread(node: int | None, make: Callable[[], Array]) -> Array:
    return await wait_detached(default_pool().choose(node).waiters.submit(make))


def _padded(shape: Shape, dtype: DType, axis: int, align: int) -> Shape:
    align = whole_number("row_align", align, least=1)
    if align & (align - 1):
        raise ValueError(f"row_align must be a power of two, not {align}")
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise np.exceptions.AxisError(axis, len(shape), "row_axis")
    row = c_strides(shape[axis:], dtype.itemsize)
    width = row[0] * shape[axis]
    return c_strides(shape[:axis], width + -width % align) + row


def _name(device: object) -> str:
    if device is None:
        return "cpu"
    if isinstance(device, str):
        return device
    if type(device).__module__ == "torch" and type(device).__name__ == "device":
        return str(device)
    raise TypeError(
        f'a device is None, a name such as "cuda:0" or a Device, not {type(device).__name__}'
    )


def get_device(device: DeviceLike = None) -> Device:
    """The device of that name. For a GPU this may block for seconds, to start CUDA.

    Args:
        device: None or "cpu" for NumPy; "pinned" for NumPy in page-locked memory, which is "cpu"
            without CUDA; "cuda:N" for CuPy; "cpu:N" for an asynchronous device made of threads;
            "cuda" for the current GPU; or "auto" for that if there is one, else "cpu". A `Device`
            or a `torch.device` will also do.

    Raises:
        DeviceError: There is no such device.
    """
    if isinstance(device, Device):
        return device
    return Device(known_backend(name := _name(device)) or open_backend(name, current_gpu()))


async def open_device(device: DeviceLike = None, *, pool: ProactorPool | None = None) -> Device:
    """`get_device(device)`, off the loop. It also pins the staging ring and builds the kernels."""
    async with Operation("bytes_copied", pool, None, None) as operation:
        backend = (await DeviceChoice(device).open(operation)).backend
        await wait_detached(operation.proactor.waiters.submit(backend.warm_up))
        if backend.staged:
            await operation.transfer().pinned_ring(backend)
    return device if isinstance(device, Device) else Device(backend)


def pinned_empty(shape: ShapeLike, dtype: npt.DTypeLike) -> HostArray:
    """A new NumPy array of `shape` and `dtype`, in page-locked memory. This may block.

    Without CUDA, it is in ordinary memory.
    """
    array: HostArray = get_device("pinned").empty(shape, dtype)
    return array


class DeviceChoice:
    """A `device=` argument, with CuPy's stream and allocator as they are when this is made."""

    __slots__ = ("_backend", "_consumer", "_current", "_name", "given")

    def __init__(self, device: DeviceLike) -> None:
        self.given = device is not None
        if device is None:
            return
        if isinstance(device, Device):
            self._name = device.name
            self._backend: DeviceBackend | None = device._backend
        else:
            self._name = _name(device)
            self._backend = known_backend(self._name)
        self._current = None if self._backend else current_gpu()
        gpu = self._backend.gpu if self._backend else gpu_named(self._name, self._current)
        self._consumer = ON_HOST.consumer if gpu is None else current_consumer(gpu)

    async def open(self, operation: Operation, casts: Casts | None = None) -> Destination:
        if not self.given:
            return ON_HOST if casts is None else Destination(ON_HOST.backend, casts=casts)
        backend = self._backend or await operation.backend(self._name, self._current)
        operation.work_near(backend)
        return Destination(backend, self._consumer, casts=casts)


def _tensor(torch: Any, array: Array, role: str) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    if not hasattr(array, "strides") or not hasattr(array, "__dlpack__"):
        raise TypeError(f"{role} must be a NumPy or CuPy array, not {type(array).__name__}")
    dtype = array.dtype
    kind = getattr(torch, dtype.name, None)
    if not isinstance(kind, torch.dtype) or kind.itemsize != dtype.itemsize:
        raise TypeError(f"{role} has the dtype {dtype}, which torch does not have")
    if not dtype.isnative:
        raise ValueError(f"{role} is not in native byte order; convert it with astype first")
    if any(step < 0 or step % dtype.itemsize for step in array.strides):
        raise ValueError(
            f"{role} has the strides {array.strides}, which torch cannot; copy it first"
        )
    if is_extension(dtype):  # neither road to torch knows all of these
        array = array.view(f"i{dtype.itemsize}")
    if is_instance(array, "cupy", "ndarray") and array.data.device_id != (current_gpu() or 0):
        # CuPy would order torch behind a stream of the current GPU, and so start that one.
        array = array.__dlpack__(stream=-1)
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    return tensor.view(kind) if is_extension(dtype) else tensor


def _converted(torch: Any, value: Any, role: str) -> Any:
    """A value in a batch or a row."""
    if isinstance(value, Mapping):
        return {key: _converted(torch, each, f"tensor {quote(key)}") for key, each in value.items()}
    if isinstance(value, Ragged):
        return Ragged(_tensor(torch, value.values, role), value.offsets)
    if isinstance(value, str) or is_text(getattr(value, "dtype", None)):
        return value
    return _tensor(torch, np.array(value) if isinstance(value, np.generic) else value, role)


def to_torch(array_or_mapping: Array | Mapping[str, Array]) -> Any:
    """A torch tensor over the same memory, or a dict or a list of them. It needs the extra `torch`.

    A `Ragged` gives one whose values are a tensor, and text stays as it is.

    bfloat16 and float8 keep their dtype. A GPU array's memory stays with the CuPy stream that it
    was allocated on. If torch uses it on another stream, keep the tensor until that work is done.

    Args:
        array_or_mapping: An array, a batch or other mapping of arrays, or a list of rows.
    """
    torch = require("torch", "torch", "to_torch")
    if isinstance(array_or_mapping, (list, tuple)):
        return [_converted(torch, each, f"item {i}") for i, each in enumerate(array_or_mapping)]
    return _converted(torch, array_or_mapping, "the array")
