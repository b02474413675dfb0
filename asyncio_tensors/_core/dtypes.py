"""Dtypes and `TensorSpec`, and the checks of the names and numbers that callers pass."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, SupportsIndex, TypeAlias

import ml_dtypes  # noqa: F401  (gives np.dtype the names "bfloat16", "float8_e4m3fn", ...)
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = npt.NDArray[Any]
Array: TypeAlias = Any
"""An array of NumPy, CuPy or torch. Which one depends on run-time arguments."""
Shape: TypeAlias = tuple[int, ...]


def is_extension(dtype: DType) -> bool:
    """Whether the dtype, or a field of it, comes from outside NumPy, as bfloat16 does."""
    dtype = dtype.base
    if dtype.names is not None:
        return any(is_extension(dtype[name]) for name in dtype.names)
    return not issubclass(dtype.type, (np.void, str)) and dtype.type.__module__ != "numpy"


def native(dtype: DType) -> DType:
    """The dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@cache
def packed_dtype(name: str) -> DType:
    """uint8, marked as the bytes of a type whose values share bytes, such as "Q4_K"."""
    return np.dtype(np.uint8, metadata={"packed": name})


def packed_type(dtype: DType) -> str | None:
    """The reverse of `packed_dtype`."""
    return dtype.metadata.get("packed") if dtype.metadata and dtype == np.uint8 else None


def whole_number(name: str, value: Any, *, least: int) -> int:
    """`value` as an int of at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {type(name).__name__}")


SpecShape: TypeAlias = SupportsIndex | Iterable[SupportsIndex | None]


def _as_shape(shape: SpecShape) -> tuple[Any, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    free = (None,) if len(sizes) and sizes[0] is None and isinstance(shape, Iterable) else ()
    return (*free, *(whole_number("a dimension", size, least=0) for size in sizes[len(free) :]))


@dataclass(frozen=True, slots=True, init=False)
class TensorSpec:
    """A tensor's name, dtype and shape. It is immutable and hashable.

    Attributes:
        name: Any text.
        dtype: A `numpy.dtype`, given as anything that makes one, such as "bfloat16". In the spec
            of a row, `np.dtypes.StringDType()` stands for text.
        shape: A tuple of sizes, given as any iterable of them or as one. In the spec of a row, the
            first may be None, for rows of varying length. An archive or a reader describes a
            whole `Ragged` with None for the second.
    """

    name: str
    dtype: DType
    shape: tuple[Any, ...]

    def __init__(self, name: str, dtype: npt.DTypeLike, shape: SpecShape) -> None:
        check_name(name)
        full = np.dtype(dtype)
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "dtype", full.base)
        object.__setattr__(self, "shape", _as_shape(shape) + full.shape)

    @property
    def nbytes(self) -> int:
        """The size of the tensor's values."""
        if None in self.shape:
            raise ValueError(f"tensor {self.name!r} varies in length, and has no fixed size")
        size: int = math.prod(self.shape) * self.dtype.itemsize
        return size


_set_name, _set_dtype, _set_shape = (
    vars(TensorSpec)[each].__set__ for each in TensorSpec.__slots__
)


def trusted_spec(name: str, dtype: DType, shape: Shape) -> TensorSpec:
    """The spec of an array or a checked layout, made several times faster."""
    spec = object.__new__(TensorSpec)
    _set_name(spec, name)
    _set_dtype(spec, dtype)
    _set_shape(spec, shape)
    return spec


def dtype_code(dtype: DType) -> str:
    """Text from which `np.dtype` makes a dtype without fields again, with its byte order."""
    return dtype.name if is_extension(dtype) else dtype.str
