"""A tensor in torch's pickles: a view of a storage, or a NumPy array inside the pickle."""

import sys
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    DType,
    FormatError,
    HostArray,
    Layout,
    Packed,
    c_strides,
    checked_layout,
    packed_dtype,
    quote,
)
from .pickled_numpy import PickledNumpy, UnsupportedError, is_array
from .pickles import Global, Node, Persistent

_STORAGES = {
    "Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bfloat16", "Long": "i8", "Int": "i4",
    "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?", "ComplexDouble": "c16",
    "ComplexFloat": "c8", "Untyped": "u1", "QInt32": "i4", "QInt8": "i1", "QUInt8": "u1",
    "QUInt4x2": "u1", "QUInt2x4": "u1",
}  # fmt: skip
_DTYPES = {
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
}  # fmt: skip
_FLOAT4 = "float4_e2m1fn_x2"
TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_VARIABLES = (
    Global("torch.nn.parameter", "Parameter"),
    Global("torch.autograd.variable", "Variable"),
)
"""Before torch 1.0, these wrapped a tensor."""
_FROM_NUMPY = ("_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor")
_OTHER_KINDS = {
    "_rebuild_qtensor": "is quantized",
    "_rebuild_sparse_tensor": "is sparse",
    "_rebuild_nested_tensor": "is a nested tensor",
    "_rebuild_meta_tensor_no_storage": "is on the meta device, and has no values",
    "_rebuild_wrapper_subclass": "is a subclass with no storage of its own, such as a DTensor",
}


class Storage(NamedTuple):
    """One storage's bytes.

    `nbytes` counts the whole storage. A tensor's own offset counts from `skip`.
    """

    key: str
    dtype: DType | None
    nbytes: int
    skip: int = 0

    @staticmethod
    def of(value: Any) -> "Storage | None":
        match value.id if type(value) is Persistent else None:
            case ("storage", Global(_, kind), str(key), _, int(count), *_) if count >= 0:
                code = _STORAGES.get(kind.removesuffix("Storage"))
                size = np.dtype(code or "u1").itemsize
                storage = Storage(key, np.dtype(code) if code else None, count * size)
                match value.id[5:7]:
                    case [(_, int(skip), _)] if skip >= 0:  # a view of a storage, before torch 0.4
                        return storage._replace(skip=skip * size)
                return storage
        return None


class View(NamedTuple):
    """A tensor, with its offset and strides in bytes."""

    storage: Storage
    layout: Layout
    offset: int
    strides: tuple[int, ...] | None
    reach: int
    packed: Packed | None


def dtype_named(name: str) -> DType | None:
    """That for one of torch's, if NumPy has it."""
    if name == _FLOAT4:
        return packed_dtype("F4")
    return np.dtype(name) if name in _DTYPES else None


def sizes(value: Any) -> tuple[int, ...]:
    if type(value) is Node and value.maker == Global("torch", "Size") and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or not all(
        type(each) is int and 0 <= each <= sys.maxsize for each in value[:65]
    ):
        raise FormatError("its shape, strides or offset are not sizes")
    return tuple(value[:65])


def _view(maker: str, args: tuple[Any, ...]) -> View:
    typed = maker == TENSOR_MAKERS[2]
    if len(args) < (7 if typed else 4) or (storage := Storage.of(args[0])) is None:
        raise FormatError("its storage is not described")
    dtype, pairs = storage.dtype, False
    if typed:
        name = args[6].name if type(args[6]) is Global else ""
        dtype, pairs = dtype_named(name), name == _FLOAT4
        if dtype is None:
            raise UnsupportedError(f"has the dtype {quote(name)}, unknown to NumPy")
    if dtype is None:
        raise UnsupportedError("has an unknown kind of storage")
    for flags in args[6 + typed : 7 + typed]:
        if type(flags) is Node and any(each is True for each in flags.pairs[1:16:2]):
            raise UnsupportedError("is a lazy view; save it after resolve_conj() or resolve_neg()")
    [offset], layout = sizes([args[1]]), checked_layout(dtype, sizes(args[2]))
    shape, size = layout.shape, dtype.itemsize
    steps = [step * size for step in sizes(args[3])]
    if len(steps) != len(shape):
        raise FormatError(f"it has {len(shape)} axes, but {len(steps)} strides")
    packed = Packed("F4", 2 * layout.nbytes) if pairs else None
    if not layout.nbytes:
        return View(storage, layout, 0, None, 0, packed)
    offset = storage.skip + offset * size
    strides = tuple(step * (count > 1) for count, step in zip(shape, steps, strict=True))
    reach = size + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    for fortran, dense in enumerate((c_strides(shape, size), c_strides(shape[::-1], size)[::-1])):
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)):
            return View(
                storage, layout._replace(fortran=bool(fortran)), offset, None, reach, packed
            )
    return View(storage, layout, offset, strides, reach, packed)


class Described(NamedTuple):
    """A tensor as the pickle has it: its values, or else why it is damaged or not supported."""

    found: View | HostArray | FormatError | UnsupportedError
    attributes: Any = None


class Tensors:
    """Tells the tensors of one pickle, of `nbytes`, from its other values.

    Attributes:
        known: Each one that it has been shown.
    """

    def __init__(self, numpy: PickledNumpy, nbytes: int) -> None:
        self.known: dict[Node | Persistent, Described] = {}
        self._numpy = numpy
        self._cast_room = nbytes

    def _from_numpy(self, args: tuple[Any, ...]) -> HostArray:
        """A tensor of a device such as a TPU. NumPy has no bfloat16, so that is kept as float32."""
        match args:
            case (Node() as node, Global("torch", name), *_) if is_array(node) and name in _DTYPES:
                array, dtype = self._numpy.array(node), np.dtype(name)
            case _:
                raise FormatError("its values are not described")
        if array.dtype.name == name:
            return array
        self._cast_room -= array.nbytes
        if (array.dtype.name, name) != ("float32", "bfloat16") or self._cast_room < 0:
            raise UnsupportedError(f"is {name}, but stored as {quote(array.dtype.name)}")
        with np.errstate(all="ignore"):
            return array.astype(dtype)

    def _tensor(self, node: Node) -> Described | None:
        maker, args, state, attributes = node.maker, node.args, node.state, None
        for depth in range(4):
            if type(maker) is not Global or not maker.module.startswith("torch"):
                break
            name, inner = maker.name, args[0] if args else None
            if name in TENSOR_MAKERS:
                return Described(_view(name, args), attributes)
            if name in _FROM_NUMPY:
                return Described(self._from_numpy(args), attributes)
            if type(state) is tuple and state and not args:  # before torch 0.2
                if len(state) == 4 and Storage.of(inner := state[0]) and name.endswith("Tensor"):
                    return Described(_view(TENSOR_MAKERS[0], state))
                inner = state[0]
            if (name in _WRAPPERS or maker in _VARIABLES) and type(inner) is Node:
                attributes = (
                    args[3] if name.endswith("_with_state") and len(args) > 3 else attributes
                )
                maker, args, state = inner.maker, inner.args, inner.state
            elif name.startswith("_rebuild_from_type") and len(args) > 3 and type(args[2]) is tuple:
                maker, args, attributes = args[0], args[2], args[3]
            elif name.startswith("_rebuild_") or depth:
                why = _OTHER_KINDS.get(name, f"is made by the unknown {quote(name)}")
                raise UnsupportedError(why)
            else:
                break
        if args is not node.args:
            raise UnsupportedError("is wrapped in an unknown way")
        return None

    def of(self, value: Any) -> Described | None:
        """None if the value is not a tensor of any kind."""
        if type(value) not in (Node, Persistent):
            return None
        if value in self.known:
            return self.known[value]
        described = None
        try:
            if Storage.of(value):
                raise UnsupportedError("is a bare storage")
            if is_array(value):
                described = Described(self._numpy.array(value))
            elif type(value) is Node:
                described = self._tensor(value)
        except (UnsupportedError, FormatError) as error:
            described = Described(error.with_traceback(None))
        if described is not None:
            self.known[value] = described
        return described
