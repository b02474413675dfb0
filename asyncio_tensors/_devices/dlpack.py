"""Reads the description in a DLPack capsule.

NumPy's importer refuses bfloat16 and float8, and CuPy's starts the calling thread's current GPU
whichever one the array is on. The capsule is never marked as consumed, so it stays the memory's
owner, and its own destructor releases that.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from .._core import DType, Span, c_strides

_HOST = (1, 3)  # ordinary and pinned
_CUDA = (2, 13)  # ordinary and managed
_LEGACY_STREAM = 1
_READ_ONLY, _COPIED = 1, 2

_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    span: Span
    dtype: DType
    writable: bool


def unpack(capsule: object, role: str) -> tuple[Tensor, int]:
    """The description, which lives as long as the capsule, and its flags."""
    if _is_capsule(capsule, b"dltensor"):  # before version 1, nothing says that writing is allowed
        return Tensor.from_address(_content(capsule, b"dltensor")), _READ_ONLY
    if _is_capsule(capsule, b"dltensor_versioned"):
        managed = Versioned.from_address(_content(capsule, b"dltensor_versioned"))
        if managed.major == 1:
            return managed.tensor, managed.flags
    raise TypeError(f"{role} did not give a DLPack capsule of version 0 or 1")


def _dtype(tensor: Tensor, role: str) -> DType:
    code, bits = tensor.code, tensor.bits
    try:
        dtype = np.dtype(_BYTE_TYPES.get(code) or f"{_FAMILIES[code]}{bits}")
    except (KeyError, TypeError):
        dtype = None
    if dtype is None or dtype.itemsize * 8 != bits or tensor.lanes != 1:
        raise TypeError(
            f"{role} has a dtype that NumPy does not know "
            f"(DLPack's code {code}, {tensor.lanes} x {bits} bits)"
        )
    return dtype


def export(given: Any, role: str) -> Exported:
    """The array's memory, its dtype, and whether it is writable.

    For a GPU array, the legacy default stream now waits for its framework's queued work.
    """
    kind = given.__dlpack_device__()[0]
    if kind not in _HOST + _CUDA:
        raise TypeError(f"{role} is on a kind of device that is not supported (DLPack's {kind})")
    stream = _LEGACY_STREAM if kind in _CUDA else None
    try:
        capsule = given.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        capsule = given.__dlpack__(stream=stream)
    tensor, flags = unpack(capsule, role)
    dtype = _dtype(tensor, role)
    shape = (*(tensor.shape[axis] for axis in range(tensor.rank)), dtype.itemsize)
    strides = c_strides(shape)
    if tensor.strides:
        strides = (*(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.rank)), 1)
    gpu = tensor.device_id if kind in _CUDA else None
    span = Span(tensor.data + tensor.byte_offset, shape, strides, capsule, gpu)
    return Exported(span, dtype, not flags & (_READ_ONLY | _COPIED))
