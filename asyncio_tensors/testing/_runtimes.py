"""The real runtimes, behind one interface. They run only in a child process."""

import os
import re
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._core import quote, require

# The numbers of the fields, which the two schemas share.
_SUBGRAPHS = 2
_TENSORS, _INPUTS, _OUTPUTS = 0, 1, 2
_SHAPE, _NAME, _SIGNATURE = 0, 3, 7


class Port(NamedTuple):
    """An input or output of a model. In `dims`, -1 is dynamic."""

    name: str
    dims: list[int]


def _number(data: bytes, code: str, at: int) -> int:
    return int(struct.unpack_from("<" + code, data, at)[0])


def _vector(data: bytes, table: int, field: int, width: int) -> range:
    """Where the items of a table's vector or string lie."""
    layout, slot = table - _number(data, "i", table), 4 + 2 * field
    offset = _number(data, "H", layout + slot) if slot < _number(data, "H", layout) else 0
    if not offset:
        return range(0)
    start = table + offset + _number(data, "I", table + offset)
    return range(start + 4, start + 4 + width * _number(data, "I", start), width)


def _integers(data: bytes, table: int, field: int) -> list[int]:
    return [_number(data, "i", at) for at in _vector(data, table, field, 4)]


def _table(data: bytes, table: int, field: int, index: int) -> int:
    at = _vector(data, table, field, 4)[index]
    return at + _number(data, "I", at)


def ports(data: bytes) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of the first subgraph."""
    graph = _table(data, _number(data, "I", 0), _SUBGRAPHS, 0)

    def port(index: int) -> Port:
        tensor = _table(data, graph, _TENSORS, index)
        name = _vector(data, tensor, _NAME, 1)
        dims = _integers(data, tensor, _SIGNATURE) or _integers(data, tensor, _SHAPE)
        return Port(data[name.start : name.stop].decode(errors="replace"), dims)

    inputs, outputs = (list(map(port, _integers(data, graph, f))) for f in (_INPUTS, _OUTPUTS))
    return inputs, outputs


class Input(NamedTuple):
    """An input of a model.

    In `dims`, -1 is dynamic. None leaves the shape for the runtime to check.
    """

    name: str
    dtype: str
    dims: list[int] | None


def model_suffix(head: bytes, name: str = "") -> str:
    """The kind of a model: by its first bytes, else by its name. ONNX has no magic."""
    suffix = {b"TFL3": ".tflite", b"CIR0": ".circle"}.get(head[4:8], os.path.splitext(name)[1])
    return suffix if suffix in (".tflite", ".circle") else ".onnx"


def _plain(array: object) -> npt.NDArray[Any]:
    """A copy in C order and native byte order, with strings in a dtype of their own."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"the model gave {type(array).__name__}, which is not a tensor")
    if array.dtype.hasobject:
        return np.array(array.tolist())
    return np.array(array, array.dtype.newbyteorder("="), order="C")


class Runtime(ABC):
    """A model runtime. `folder` is for its temporary files.

    Attributes:
        package: Its module, the extra that installs that, and what a message says needs it.
    """

    package: tuple[str, str, str]
    inputs: list[Input]

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def start(self) -> None:
        self._module = require(*self.package)

    @abstractmethod
    def load(self, path: Path) -> None: ...

    @abstractmethod
    def prepare(self) -> list[str]:
        """Also set `inputs`, and give the names of the outputs."""

    @abstractmethod
    def _run(self, arrays: list[npt.NDArray[Any]]) -> list[Any]: ...

    def run(self, arrays: list[npt.NDArray[Any]]) -> list[Any]:
        """Left alone, some runtimes would cast an input, or resize one of fixed shape."""
        arrays = [_plain(each) for each in arrays]
        if len(arrays) != len(self.inputs):
            raise ValueError(f"the count of inputs is {len(arrays)}, expected {len(self.inputs)}")
        for index, (array, (name, dtype, dims)) in enumerate(zip(arrays, self.inputs, strict=True)):
            label = f"input {index} ({quote(name)})"
            if ("str" if array.dtype.kind in "SU" else array.dtype.name) != dtype:
                raise TypeError(f"{label}: the dtype is {array.dtype}, expected {dtype}")
            if dims is not None and (
                len(dims) != array.ndim
                or any(dim not in (-1, size) for dim, size in zip(dims, array.shape, strict=True))
            ):
                raise ValueError(f"{label}: the shape is {array.shape}, expected {tuple(dims)}")
        return [_plain(output) for output in self._run(arrays)]

    def specs(self) -> list[Input]:
        """The inputs, with a size of 1 where it is dynamic."""
        return [each._replace(dims=[abs(dim) for dim in each.dims or ()]) for each in self.inputs]


def _onnx_dtype(kind: str) -> str:
    found = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)+", kind)
    if found is None:
        raise TypeError(f"the model has an input of the type {kind}, which is not a tensor")
    return {"float": "float32", "double": "float64", "string": "str"}.get(found[1], found[1])


class OnnxRuntime(Runtime):
    package = "onnxruntime", "onnx", "An ONNX model"
    _unprepared: Exception | None = None

    def load(self, path: Path) -> None:
        try:
            self._session = self._module.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:
            # One call does both stages, and only its message tells which failed.
            if "Load model from" in str(error):
                raise
            self._unprepared = error

    def prepare(self) -> list[str]:
        if self._unprepared is not None:
            raise self._unprepared
        self._given = self._session.get_inputs()
        self.inputs = [Input(each.name, _onnx_dtype(each.type), None) for each in self._given]
        return [each.name for each in self._session.get_outputs()]

    def specs(self) -> list[Input]:
        return [
            each._replace(dims=[dim if isinstance(dim, int) else 1 for dim in given.shape or ()])
            for each, given in zip(self.inputs, self._given, strict=True)
        ]

    def _run(self, arrays: list[npt.NDArray[Any]]) -> list[Any]:
        feed = {
            given.name: array
            for given, array in zip(self._given, arrays, strict=True)
            if array.size or not given.type.startswith("optional")
        }
        return list(self._session.run(None, feed))


class LiteRt(Runtime):
    package = "ai_edge_litert.interpreter", "litert", "LiteRT"

    def load(self, path: Path) -> None:
        self._interpreter = self._module.Interpreter(model_path=str(path))

    def prepare(self) -> list[str]:
        self._interpreter.allocate_tensors()
        self.inputs = [
            Input(
                each["name"],
                np.dtype(each["dtype"]).name.replace("bytes", "str"),
                each["shape_signature"].tolist(),
            )
            for each in self._interpreter.get_input_details()
        ]
        return [each["name"] for each in self._interpreter.get_output_details()]

    def _run(self, arrays: list[npt.NDArray[Any]]) -> list[Any]:
        interpreter = self._interpreter
        given = list(zip(interpreter.get_input_details(), arrays, strict=True))
        for each, array in given:
            if tuple(each["shape"]) != array.shape:
                interpreter.resize_tensor_input(each["index"], array.shape)
        interpreter.allocate_tensors()
        for each, array in given:
            if array.size:
                interpreter.set_tensor(each["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


class Onert(Runtime):
    """Samsung ONE's runtime.

    It uses the native session, since `onert.infer` prepares only within its first run.
    """

    package = "onert.native.libnnfw_api_pybind", "onert", "onert"

    def load(self, path: Path) -> None:
        data = path.read_bytes()
        suffix = model_suffix(data, path.name).replace(".onnx", ".circle")
        if path.suffix != suffix:  # onert goes by it
            path = self._folder / f"renamed{suffix}"
            path.write_bytes(data)
        self._session = self._module.infer.nnfw_session(str(path), "cpu")
        self._ports = ports(data)

    def _resize(self, index: int, shape: list[int]) -> None:
        info = self._session.input_tensorinfo(index)
        if list(info.dims) != shape:
            info.dims = shape
            self._session.set_input_tensorinfo(index, info)

    def prepare(self) -> list[str]:
        session, (inputs, outputs) = self._session, self._ports
        self.inputs = [
            Input(port.name, str(session.input_tensorinfo(index).dtype), port.dims)
            for index, port in enumerate(inputs)
        ]
        for index, each in enumerate(self.specs()):
            self._resize(index, each.dims or [])
        session.set_prepare_config(self._module.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        session.prepare()
        return [port.name for port in outputs]

    def _run(self, arrays: list[npt.NDArray[Any]]) -> list[Any]:
        for index, array in enumerate(arrays):
            self._resize(index, list(array.shape))
            self._session.set_input(index, array)
        self._session.run()
        return [self._session.get_output(index) for index in range(len(self._ports[1]))]


RUNTIMES: dict[str, type[Runtime]] = {"onnxruntime": OnnxRuntime, "litert": LiteRt, "onert": Onert}
SUITED = {".onnx": ["onnxruntime"], ".tflite": ["litert", "onert"], ".circle": ["onert"]}
