"""A `ShardWriter`'s file: one npy array with an element for each row and a field for each column.

npy has no name for a dtype such as bfloat16, so its bits are held in a record with one member of
that name.
"""

from contextlib import suppress

import ml_dtypes
import numpy as np

from .._core.dtypes import DType, is_extension
from .._core.spec import TensorSpec

SUFFIX = ".rows.npy"


def stored_dtype(dtype: DType) -> DType:
    return np.dtype([(dtype.name, f"u{dtype.itemsize}")]) if is_extension(dtype) else dtype


def _meant_dtype(stored: DType) -> DType:
    if stored.names is not None and len(stored.names) == 1:
        with suppress(TypeError, AttributeError):
            named: DType = np.dtype(getattr(ml_dtypes, stored.names[0]))
            if named.itemsize == stored.itemsize:
                return named
    return stored


def columns(row: DType) -> dict[str, TensorSpec]:
    """What one row holds."""
    return {
        name: TensorSpec(name, _meant_dtype(row[name].base), row[name].shape)
        for name in row.names or ()
    }
