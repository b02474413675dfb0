"""Inference requests and responses of the KServe v2 protocol, with its binary tensors."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..._api import Operation
from ..._core import (
    Buffer,
    FormatError,
    HostArray,
    Layout,
    Limits,
    MismatchError,
    StoredTensor,
    TensorSpec,
    TruncatedError,
    check_tensor_count,
    checked_layout,
    listing,
    quote,
)
from ..._devices import HOST
from ..._engine import ON_HOST, place, read_tensors
from ..._files import RecordStream
from ..._runtime import wait_or_cancel
from .._rows import Tensors
from .body import LABEL
from .decoding import Decoding
from .kserve_values import (
    BYTES,
    DTYPES,
    RequestScanner,
    datatype,
    from_json,
    pack_bytes,
    to_json,
    unpack_bytes,
)

T = TypeVar("T")

HEADER_LENGTH = "Inference-Header-Content-Length"
_INLINE_BYTES = 4 << 10
_JSON_WEIGHT = 3  # the bytes, the runs of text, and the values
_OBJECT_BYTES = 48
_UNSUPPORTED = ("classification", "shared_memory_region")


@dataclass(slots=True)
class _Input:
    """Its values are either `runs` of JSON, or `size` bytes after the JSON."""

    name: str
    layout: Layout
    runs: list[bytearray] | None
    size: int


@dataclass(slots=True)
class Request:
    """`outputs` says, of each that was asked for by name, whether it is to be binary."""

    id: object = None
    inputs: list[_Input] = field(default_factory=list)
    outputs: dict[str, bool | None] = field(default_factory=dict)
    binary: bool = False


def _parameters(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = entry.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise FormatError(f"parameters must be an object, not {quote(parameters)}")
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise FormatError(f"the parameter {name} is not supported")
    return parameters


def _input(scanner: RequestScanner) -> _Input:
    entry = {
        key: scanner.data() if key == "data" else scanner.value()
        for key in scanner.keys()  # noqa: SIM118
    }
    name, code = entry.get("name"), entry.get("datatype")
    if not isinstance(name, str):
        raise FormatError(f"an input's name must be a string, not {quote(name)}")
    if not isinstance(code, str) or code not in DTYPES:
        raise FormatError(f"input {quote(name)} has the unknown datatype {quote(code)}")
    layout = checked_layout(DTYPES[code], entry.get("shape"))
    size, count = _parameters(entry).get("binary_data_size"), math.prod(layout.shape)
    if (size is None) == ("data" not in entry):
        raise FormatError(f"input {quote(name)} needs either data or binary_data_size")
    if size is not None and (
        type(size) is not int or (size < 4 * count if code == "BYTES" else size != layout.nbytes)
    ):
        raise FormatError(
            f"input {quote(name)} is {code} {layout.shape}, "
            f"which its binary_data_size of {quote(size)} does not fit"
        )
    if code == "BYTES":
        layout = layout._replace(nbytes=(size or 0) + count * _OBJECT_BYTES)
    return _Input(name, layout, entry.get("data"), size or 0)


def _parse(text: bytearray, limits: Limits) -> Request:
    scanner, request = RequestScanner(memoryview(text), limits), Request()
    for key in scanner.keys():  # noqa: SIM118
        if key == "inputs":
            for _ in scanner.elements():
                request.inputs.append(_input(scanner))
                check_tensor_count(limits, len(request.inputs))
            continue
        value = scanner.value()
        if key == "id":
            request.id = value
        elif key == "parameters":
            request.binary = bool(_parameters({key: value}).get("binary_data_output"))
        elif key == "outputs" and value is not None:
            for entry in value if isinstance(value, list) else [None]:
                if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                    raise FormatError(f"outputs must list objects with names: {quote(value)}")
                request.outputs[entry["name"]] = _parameters(entry).get("binary_data")
    scanner.end()
    if not request.inputs:
        raise FormatError(f"{LABEL} has no inputs")
    return request


async def _compute(
    operation: Operation, nbytes: int, function: Callable[..., T], *args: object
) -> T:
    if nbytes <= _INLINE_BYTES:
        return function(*args)
    return await wait_or_cancel(operation.proactor.waiters.submit(function, *args))


async def decode(decoding: Decoding, json_bytes: int | None) -> tuple[Request, Tensors]:
    body, operation, destination = decoding.body, decoding.operation, decoding.destination
    body.check_size(json_bytes or 0)
    text = await body.take(json_bytes, weight=_JSON_WEIGHT)
    if len(text) < (json_bytes or 0):
        raise TruncatedError(
            f"{HEADER_LENGTH} is {json_bytes:,}, but there are {len(text):,} bytes"
        )
    size = len(text)
    request = await _compute(operation, size, _parse, text, operation.limits)
    del text
    for each in request.inputs:
        decoding.declare(each.name, *each.layout[:3])
    decoding.check_complete()
    await body.cover(decoding.nbytes + size)

    async def read(records: RecordStream) -> Tensors:
        tensors, offset = {}, 0
        for each in request.inputs:
            name, (dtype, shape, *_) = each.name, each.layout
            if each.runs is not None:
                array = await _compute(operation, size, from_json, name, each.runs, dtype, shape)
                each.runs = None
                if dtype != BYTES and destination.backend is not HOST:
                    [array] = await place(records.transfer, destination, [array])
            elif dtype == BYTES:
                stored = StoredTensor.at(name, checked_layout(DTYPES["UINT8"], [each.size]), offset)
                [packed] = await read_tensors(records.transfer, records.cursor, [stored], ON_HOST)
                array = await _compute(operation, each.size, unpack_bytes, name, packed, shape)
            else:
                stored = StoredTensor.at(name, each.layout, offset)
                [array] = await read_tensors(
                    records.transfer, records.cursor, [stored], destination
                )
            tensors[name] = array
            offset += each.size
        return tensors

    return request, await decoding.from_stream(None, read)


def chosen_outputs(request: Request, results: Mapping[str, Any]) -> list[str]:
    if missing := [name for name in request.outputs if name not in results]:
        raise MismatchError(f"there is no output {listing(missing)}; there is {listing(results)}")
    return list(request.outputs or results)


def _encode(
    request: Request, model: Mapping[str, object], arrays: Mapping[str, HostArray]
) -> tuple[bytes, list[Buffer]]:
    entries: list[bytes] = []
    parts: list[Buffer] = []
    for name, array in arrays.items():
        code = datatype(array.dtype)
        if code is None:
            raise TypeError(f"KServe has no datatype for {array.dtype}, of output {quote(name)}")
        entry: dict[str, object] = {"name": name, "datatype": code, "shape": array.shape}
        binary = request.outputs.get(name)
        if not (request.binary if binary is None else binary):
            entries.append(b'%b, "data": %b}' % (json.dumps(entry)[:-1].encode(), to_json(array)))
            continue
        if code == "BYTES":
            view = memoryview(pack_bytes(array))
        else:
            view = np.ascontiguousarray(array, DTYPES[code]).reshape(-1).view(np.uint8).data
        parts.append(view)
        entry["parameters"] = {"binary_data_size": len(view)}
        entries.append(json.dumps(entry).encode())
    top = {**model} if request.id is None else {**model, "id": request.id}
    return b'%b, "outputs": [%b]}' % (json.dumps(top)[:-1].encode(), b", ".join(entries)), parts


async def encode(
    operation: Operation,
    request: Request,
    model: Mapping[str, object],
    arrays: Mapping[str, HostArray],
) -> tuple[bytes, list[Buffer]]:
    """The response's JSON, and the binary tensors that follow it."""
    nbytes = sum(array.nbytes for array in arrays.values())
    return await _compute(operation, nbytes, _encode, request, model, arrays)


def describe(model: str, specs: Mapping[str, TensorSpec], *, config: bool) -> dict[str, object]:
    """A model's metadata, or its configuration as Triton spells it. Outputs are not known."""
    inputs = [(name, datatype(spec.dtype), [-1, *spec.shape]) for name, spec in specs.items()]
    common = {"name": model, "platform": "asyncio_tensors"}
    if not config:
        listed = [{"name": n, "datatype": code, "shape": shape} for n, code, shape in inputs]
        return {**common, "versions": ["1"], "inputs": listed, "outputs": []}
    listed = [
        {
            "name": n,
            "data_type": f"TYPE_{code or 'INVALID'}".replace("BYTES", "STRING"),
            "dims": dims,
        }
        for n, code, dims in inputs
    ]
    return {**common, "max_batch_size": 0, "input": listed, "output": []}
