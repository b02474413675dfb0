"""Hands arrays to torch without copying them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core import Array, is_extension, quote, require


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
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    return tensor.view(kind) if is_extension(dtype) else tensor


def to_torch(array_or_mapping: Array | Mapping[str, Array]) -> Any:
    """A torch tensor over the same memory, or a dict or a list of them. It needs the extra `torch`.

    bfloat16 and float8 keep their dtype. A GPU array's memory stays with the CuPy stream that it
    was allocated on. If torch uses it on another stream, keep the tensor until that work is done.
    """
    torch = require("torch", "torch", "to_torch")
    if isinstance(array_or_mapping, Mapping):
        return {
            name: _tensor(torch, array, f"tensor {quote(name)}")
            for name, array in array_or_mapping.items()
        }
    if isinstance(array_or_mapping, (list, tuple)):
        return [_tensor(torch, array, f"item {i}") for i, array in enumerate(array_or_mapping)]
    return _tensor(torch, array_or_mapping, "the array")
