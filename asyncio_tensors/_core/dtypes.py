"""Facts about dtypes."""

from typing import Any, TypeAlias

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
    return not issubclass(dtype.type, np.void) and dtype.type.__module__ != "numpy"


def native(dtype: DType) -> DType:
    """The dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def swap_unit(dtype: DType) -> int:
    """How many bytes are reversed at a time to change a numeric dtype's byte order."""
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
