"""NumPy's arrays and scalars in a pickle. They are made from their bytes, never by their makers."""

import re
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from .._core import DType, FormatError, HostArray, checked_layout, quote, yield_gil
from .pickles import Global, Node, is_small_int

_CODE = re.compile(r"[biufcSUVMm][0-9]{1,9}(\[[1-9][0-9]{0,8}[a-zA-Z]{1,2}\])?")
_MOST_FIELDS = 1024
_MOST_SCALAR_BYTES = 4096
_ARRAY_MAKERS = ("_reconstruct", "_frombuffer", "_mareconstruct")


class UnsupportedError(Exception):
    """A kind of tensor that cannot be read. Its text says why."""


def _maker(value: Any) -> str | None:
    """The name of the function of NumPy's that would make this."""
    maker = value.maker if type(value) is Node else None
    ours = type(maker) is Global and (maker.module == "numpy" or maker.module.startswith("numpy."))
    return maker.name if ours and maker else None


def is_array(value: Any) -> bool:
    return _maker(value) in _ARRAY_MAKERS


def _simple_dtype(node: Any) -> DType:
    """One that has no fields."""
    if _maker(node) != "dtype":
        raise TypeError
    match node.args[:1], node.state:
        case [str(code)], (_, "<" | ">" | "|" | "=" as order, None, None, *_):
            if code.startswith("O"):
                raise UnsupportedError("is an array of pickled objects, which are never loaded")
            match node.state[8:9]:
                case [(_, (bytes(unit) | str(unit), int(count), *_))] if code in ("M8", "m8"):
                    unit = unit[:8].decode() if isinstance(unit, bytes) else unit[:8]
                    code += f"[{count}{unit}]" * (unit != "generic")
            if _CODE.fullmatch(code):
                dtype: DType = np.dtype(order + code)
                return dtype
        case [Global("ml_dtypes", name)], (_, "<" | "|" | "=", *_):
            kind = vars(ml_dtypes).get(name)
            if isinstance(kind, type) and issubclass(kind, np.generic):
                return np.dtype(kind)
    raise TypeError


def _field(entry: Any) -> tuple[DType, int]:
    yield_gil()
    match entry:
        case (Node(state=(_, _, (base, tuple(shape)), *_)), int(offset)):
            dtype = _simple_dtype(base)
            return np.dtype((dtype, checked_layout(dtype, shape).shape)), offset
        case (node, int(offset)):
            return _simple_dtype(node), offset
    raise TypeError


def _dtype(node: Any) -> DType | str:
    """The dtype, or why there is none."""
    try:
        match node:
            case Node(state=(_, _, None, tuple(names), Node(pairs=pairs), int(size), *_)):
                if not len(pairs) == 2 * len(names) <= 2 * _MOST_FIELDS:
                    raise TypeError
                if not all(type(each) is str for each in (*names, *pairs[::2])):
                    raise TypeError
                fields = dict(zip(pairs[::2], map(_field, pairs[1::2]), strict=True))
                formats, offsets = zip(*(fields[name] for name in names), strict=True)
                return np.dtype(
                    {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
                )
        return _simple_dtype(node)
    except UnsupportedError as why:
        return str(why)
    except (TypeError, ValueError, KeyError, OverflowError):
        return "is a NumPy array whose dtype is nested, or of an unknown kind"


class PickledNumpy:
    """Reads those of one pickle. What its memo shares is decoded once."""

    def __init__(self) -> None:
        self._dtypes = cache(_dtype)
        self._encoded = cache(str.encode)

    def _values(self, kind: Any, shape: Any, data: Any, order: Any) -> HostArray:
        dtype = self._dtypes(kind if type(kind) is Node else None)
        if isinstance(dtype, str):
            raise UnsupportedError(dtype)
        layout = checked_layout(dtype, shape if type(shape) is tuple and _flat(shape) else None)
        try:
            data = self._encoded(data) if type(data) is str else data  # Python 2's
            if type(data) not in (bytes, bytearray) or len(data) != layout.nbytes:
                raise ValueError(f"expected {layout.nbytes:,} bytes of values")
            return np.ndarray(layout.shape, dtype, data, order=order)
        except ValueError as error:
            raise FormatError(quote(str(error))) from None

    def array(self, node: Node) -> HostArray:
        """A view of the pickle's own bytes. Raises `UnsupportedError` or `FormatError`."""
        match _maker(node), node.args, node.state:
            case "_mareconstruct", _, _:
                raise UnsupportedError("is a masked array")
            case "_reconstruct", _, (_, shape, kind, int(fortran), data):
                return self._values(kind, shape, data, "F" if fortran else "C")
            case "_reconstruct", _, _ if node.state is not None:
                raise UnsupportedError("is a subclass of NumPy's array with a state of its own")
            case "_frombuffer", (data, kind, shape, "K", tuple(axes)), _:
                array = self._values(kind, shape, data, "C")
                if _flat(axes) and sorted(axes) == list(range(array.ndim)):
                    return array.transpose(axes)
            case "_frombuffer", (data, kind, shape, "C" | "F" as order, *_), _:
                return self._values(kind, shape, data, order)
        raise FormatError("its values are not described")

    def scalar(self, node: Node) -> HostArray | None:
        """A scalar as an array of no axes; None for anything else."""
        if _maker(node) != "scalar" or len(node.args) != 2:
            return None
        try:
            array = self._values(node.args[0], (), node.args[1], "C")
        except (UnsupportedError, FormatError):
            return None
        if array.nbytes > _MOST_SCALAR_BYTES:
            return None
        if array.dtype.kind == "U" and array.nbytes:
            codes = array.reshape(1).view(array.dtype.str[0] + "u4")
            return array if codes.max() < 0x110000 else None
        return array


def _flat(sizes: tuple[Any, ...]) -> bool:
    """Whether these are few and small integers, which are safe to compare and to print."""
    return len(sizes) <= 65 and all(map(is_small_int, sizes))
