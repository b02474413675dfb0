"""Inference requests and responses of the KServe v2 protocol, with its binary tensors."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from ..._api import ProactorPool, inner_pool, to_device
from ..._core import (
    MAX_RANK,
    Buffer,
    DType,
    FormatError,
    HostArray,
    JsonScanner,
    Layout,
    Limits,
    MismatchError,
    Ragged,
    Shape,
    StoredTensor,
    TensorSpec,
    TruncatedError,
    check_header_bytes,
    check_tensor_count,
    checked_layout,
    listing,
    native,
    quote,
    view_of,
    yield_gil,
)
from ..._devices import HOST
from ..._engine import ON_HOST, place
from ..._reading import RecordStream
from ..._runtime import Proactor, wait_or_cancel
from .._columns import Tensors
from .body import BINARY, JSON, LABEL, Response
from .decoding import Decoding

BYTES = np.dtype(object)
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": BYTES,
}
_NAMES = {native(dtype): name for name, dtype in DTYPES.items()}
_KINDS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_RUN_CHARS = 32 << 10
_PLAIN = re.compile(r'[^][{"]{0,%d}' % _RUN_CHARS)  # noqa: UP031
_ROWS = re.compile(r'(?:[ \t\r\n]*+\[[ \t\r\n]*+[^][{"]++\][ \t\r\n]*+,)++')
_VALUES_PER_SLICE = 2048
_as_text = json.JSONEncoder(ensure_ascii=False).encode


def datatype(dtype: DType) -> str | None:
    return "BYTES" if dtype.kind in "SUT" else _NAMES.get(native(dtype))


class Data(NamedTuple):
    """An input's `data`.

    Attributes:
        runs: Its values, as JSON separated by commas.
        nesting: The length of its lists at each depth; None if they differ.
    """

    runs: list[bytearray]
    nesting: Shape | None


class RequestScanner(JsonScanner):
    """Parses a request's JSON.

    All that is not `data` is the request's header, and is held to that limit.
    """

    def __init__(self, text: memoryview, limits: Limits) -> None:
        super().__init__(text)
        self._limits = limits
        self._data_chars = 0
        self._in_data = self._uneven = False
        self._lists: dict[int, tuple[int, int]] = {}

    def _extend(self) -> bool:
        if not self._in_data:
            header_chars = self._passed + self._position - self._data_chars
            check_header_bytes(self._limits, header_chars, header_chars)
        return super()._extend()

    def data(self) -> Data:
        """The values of a list, however nested.

        They stay text until the datatype is known, which may come later in the request.
        """
        self._in_data = True
        self._data_chars -= self._passed + self._position
        self._lists, self._uneven = {}, False
        runs: list[bytearray] = []
        for text in self._texts(0):
            if runs and len(runs[-1]) < _RUN_CHARS:  # an object for each would outweigh short rows
                runs[-1] += b","
            else:
                runs.append(bytearray())
            runs[-1] += text.encode("utf-8", "surrogatepass")
        self._data_chars += self._passed + self._position
        self._in_data = False
        nesting = tuple(sum(self._lists[depth]) for depth in range(len(self._lists)))
        return Data(runs, None if self._uneven else nesting)

    def _note(self, depth: int, lists: int, values: int) -> None:
        """Of one list. All at one depth must be as long, and hold only lists or only values."""
        if self._lists.setdefault(depth, (lists, values)) != (lists, values) or (lists and values):
            self._uneven = True

    def _texts(self, depth: int) -> Iterator[str]:
        if depth > MAX_RANK:
            raise FormatError("the data is nested too deeply")
        lists = values = 0
        for _ in self.elements():
            if self.peek() == "[" and (
                rows := _ROWS.match(self._text, self._position, self._position + _RUN_CHARS)
            ):
                self._position = rows.end()
                inner = f",{rows[0]}".split("]")[:-1]  # each has a comma before each of its values
                lists += len(inner)
                for length in set(map(str.count, inner, repeat(","))):
                    self._note(depth + 1, 0, length)
                yield rows[0][:-1].replace("[", "").replace("]", "")
            if self.peek() == "[":
                lists += 1
                yield from self._texts(depth + 1)
                continue
            if len(self._text) - self._position < _RUN_CHARS:  # or a number might be cut in two
                self._extend()
            plain = _PLAIN.match(self._text, self._position)
            assert plain is not None
            run = (
                plain[0] if self._text.startswith("]", plain.end()) else plain[0].rpartition(",")[0]
            )
            self._position += len(run)
            values += run.count(",") + 1
            yield run or _as_text(self.value())
        self._note(depth, lists, values)


def check_nesting(name: str, nesting: Shape | None, shape: Shape) -> None:
    """The lists must follow the shape's first axes. The innermost may hold all the others, flat."""
    depth = len(nesting or ()) - 1
    if nesting is None or (depth and nesting != (*shape[:depth], math.prod(shape[depth:]))):
        found = "unevenly" if nesting is None else f"as {nesting}"
        raise FormatError(
            f"input {quote(name)} has the shape {shape}, but its data is nested {found}; nest it "
            "as the shape is, or send it flat"
        )


def _values_of(run: str, dtype: DType) -> HostArray:
    spelled_out: list[str] = []  # NaN and infinity, which Python's clients send

    def constant(text: str) -> float:
        spelled_out.append(text)
        return float(text)

    values = json.loads(f"[{run}]", parse_constant=constant)
    if not values or set(map(type, values)) - _KINDS.get(dtype.kind, {int, float}):
        raise ValueError(f"found {quote(run, 40)}")
    if dtype == BYTES:
        values = [value.encode() for value in values]
    with np.errstate(all="ignore"):
        array = np.array(values, dtype)
        if dtype.kind in _KINDS or len(odd := np.flatnonzero(~np.isfinite(array))) == len(
            spelled_out
        ):
            return array
    texts = run.split(",")
    value = min({texts[index].strip() for index in odd}.difference(spelled_out))
    raise ValueError(f"{quote(value, 40)} is outside its range")


def from_json(name: str, runs: list[bytearray], dtype: DType, shape: Shape) -> HostArray:
    parts = [np.empty(0, dtype)]
    left = math.prod(shape)
    for text in runs:
        try:
            parts.append(_values_of(text.decode(), dtype))
        except (ValueError, OverflowError, TypeError, RecursionError) as error:
            message = f"the data of input {quote(name)} is not all {datatype(dtype)}: {error}"
            raise FormatError(message) from None
        if (left := left - len(parts[-1])) < 0:
            break
        yield_gil()
    if left:
        found = "more" if left < 0 else f"{math.prod(shape) - left:,}"
        raise FormatError(f"input {quote(name)} has the shape {shape}, but {found} values")
    return np.concatenate(parts).reshape(shape)


def _as_bytes(value: Any) -> bytes:
    if not isinstance(value, (bytes, str)):
        raise TypeError(f"a BYTES tensor holds bytes or str, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else value


def to_json(array: HostArray) -> bytes:
    flat, runs = array.reshape(-1), []
    for start in range(0, flat.size, _VALUES_PER_SLICE):
        values = flat[start : start + _VALUES_PER_SLICE].tolist()
        if datatype(array.dtype) == "BYTES":
            try:
                values = [_as_bytes(value).decode() for value in values]
            except UnicodeDecodeError:
                raise FormatError("an output is not UTF-8 text; ask for binary_data") from None
        try:
            runs.append(json.dumps(values, separators=(",", ":"), allow_nan=False)[1:-1].encode())
        except ValueError:
            raise FormatError(
                "an output has NaN or infinity, which JSON lacks; ask for binary_data"
            ) from None
        yield_gil()
    return b"[%b]" % b",".join(runs)


def unpack_bytes(name: str, packed: HostArray, shape: Shape) -> HostArray:
    data, offset = view_of(packed), 0
    values = np.empty(math.prod(shape), BYTES)
    for index in range(values.size):
        start = offset + 4
        offset = start + int.from_bytes(data[offset:start], "little")
        values[index] = bytes(data[start:offset])
        if offset > len(data):
            break
        yield_gil()
    if offset != len(data):
        raise FormatError(f"the bytes of input {quote(name)} are not {values.size:,} strings")
    return values.reshape(shape)


def as_text(name: str, values: HostArray, dtype: DType) -> HostArray:
    """BYTES, for a spec of NumPy's strings. Nothing is cut off."""
    try:
        items = [value.decode() if dtype.kind != "S" else value for value in values.flat]
    except UnicodeDecodeError:
        raise FormatError(f"input {quote(name)} is not UTF-8 text") from None
    array = np.array(items, dtype)
    for given, kept in zip(items, array.tolist(), strict=True):
        if given != kept:
            raise MismatchError(
                f"input {quote(name)} has {quote(given, 40)}, which {dtype} cannot hold"
            )
        yield_gil()
    return array.reshape(values.shape)


def pack_bytes(array: HostArray) -> bytearray:
    packed = bytearray()
    for value in map(_as_bytes, array.flat):
        packed += len(value).to_bytes(4, "little")
        packed += value
        yield_gil()
    return packed


T = TypeVar("T")

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
"""The only one that a model has."""
_INLINE_BYTES = 4 << 10
_JSON_WEIGHT = 3  # the bytes, the runs of text, and the values
_OBJECT_BYTES = 48
_UNSUPPORTED = ("classification", "shared_memory_region")


@dataclass(slots=True)
class _Input:
    """One input of a request.

    Its values are either `runs` of JSON, or `size` bytes after the JSON.
    """

    name: str
    layout: Layout
    runs: list[bytearray] | None
    size: int


@dataclass(slots=True)
class Request:
    """An inference request.

    `outputs` says, of each that was asked for by name, whether it is to be binary.
    """

    id: object = None
    inputs: list[_Input] = field(default_factory=list)
    outputs: dict[str, bool | None] = field(default_factory=dict)
    binary: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)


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
    if size is not None:
        return _Input(name, layout, None, size)
    check_nesting(name, entry["data"].nesting, layout.shape)
    return _Input(name, layout, entry["data"].runs, 0)


def _parse(text: bytearray, limits: Limits) -> Request:
    scanner, request = RequestScanner(view_of(text), limits), Request()
    for key in scanner.keys():  # noqa: SIM118
        if key == "inputs":
            for _ in scanner.elements():
                request.inputs.append(_input(scanner))
                check_tensor_count(limits, len(request.inputs))
            continue
        value = scanner.value()
        if key == "id":
            request.id = json.loads(json.dumps(value), parse_constant=str)  # NaN is not JSON
        elif key == "parameters":
            request.parameters = _parameters({key: value})
            request.binary = bool(request.parameters.get("binary_data_output"))
        elif key == "outputs" and value is not None:
            for entry in value if isinstance(value, list) else [None]:
                if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                    raise FormatError(f"outputs must list objects with names: {quote(value)}")
                request.outputs[entry["name"]] = _parameters(entry).get("binary_data")
    scanner.end()
    if not request.inputs:
        raise FormatError(f"{LABEL} has no inputs")
    return request


async def _compute(proactor: Proactor, nbytes: int, function: Callable[..., T], *args: object) -> T:
    if nbytes <= _INLINE_BYTES:
        return function(*args)
    return await wait_or_cancel(proactor.waiters.submit(function, *args))


async def _raw_request(decoding: Decoding) -> Request:
    """One with no JSON: its body is the values of the model's one input, and its reply binary.

    They are as many rows as they make up; or one, if that is a string or varies in length.
    """
    specs, body = list((decoding.specs or {}).values()), decoding.body
    if len(specs) != 1 or (code := datatype(specs[0].dtype)) is None:
        raise FormatError(
            f"{HEADER_LENGTH} is 0, which needs a model whose specs are one tensor of a KServe "
            "datatype; send JSON that describes the inputs"
        )
    [spec], size = specs, await body.size()
    if code == "BYTES":
        body.prepend(min(size, 2**32 - 1).to_bytes(4, "little"))
        layout = Layout(BYTES, (1,) * (1 + len(spec.shape)), size + 4 + _OBJECT_BYTES)
        return Request(inputs=[_Input(spec.name, layout, None, size + 4)], binary=True)
    ragged = spec.shape[:1] == (None,)
    step = Layout.of(DTYPES[code], spec.shape[ragged:])
    if not step.nbytes or size % step.nbytes:
        raise FormatError(
            f"{LABEL} has {size:,} bytes, but input {quote(spec.name)} takes a multiple of "
            f"{step.nbytes:,}, as {code} {step.shape}"
        )
    layout = Layout.of(step.dtype, (*[1] * ragged, size // step.nbytes, *step.shape))
    return Request(inputs=[_Input(spec.name, layout, None, size)], binary=True)


async def decode(decoding: Decoding, json_bytes: int | None) -> tuple[Request, Tensors]:
    body, proactor, destination = decoding.body, decoding.operation.proactor, decoding.destination
    if json_bytes == 0:
        request, size = await _raw_request(decoding), 0
    else:
        body.check_size(json_bytes or 0)
        text = await body.take(json_bytes, weight=_JSON_WEIGHT)
        if (size := len(text)) < (json_bytes or 0):
            raise TruncatedError(f"{HEADER_LENGTH} is {json_bytes:,}, but there are {size:,} bytes")
        request = await _compute(proactor, size, _parse, text, decoding.operation.limits)
        del text
    for each in request.inputs:
        dtype, shape, nbytes, _ = each.layout
        if dtype == BYTES and (text_dtype := decoding.text_dtype(each.name)) is not None:
            dtype, nbytes = text_dtype, nbytes + math.prod(shape) * text_dtype.itemsize
        decoding.declare(each.name, dtype, shape, nbytes)
    decoding.check_complete()
    await body.cover(decoding.nbytes + size)

    async def read(records: RecordStream) -> Tensors:
        tensors, offset = {}, 0
        for each in request.inputs:
            name, (dtype, shape, nbytes, _) = each.name, each.layout
            if each.runs is not None:
                array = await _compute(proactor, size, from_json, name, each.runs, dtype, shape)
                each.runs = None
                if dtype != BYTES and destination.backend is not HOST:
                    [array] = await place(records.transfer, destination, [array])
            elif dtype == BYTES:
                stored = StoredTensor.at(name, checked_layout(DTYPES["UINT8"], [each.size]), offset)
                [packed] = await records.read([stored], ON_HOST)
                array = await _compute(proactor, each.size, unpack_bytes, name, packed, shape)
            else:
                stored = StoredTensor.at(name, each.layout, offset)
                [array] = await records.read([stored], destination)
            if dtype == BYTES and (text_dtype := decoding.text_dtype(name)) is not None:
                array = await _compute(proactor, nbytes, as_text, name, array, text_dtype)
            tensors[name] = array
            offset += each.size
        return tensors

    return request, await decoding.from_stream(None, read)


def _encode(request: Request, model: object, arrays: Tensors) -> tuple[bytes, list[Buffer]]:
    """The response's JSON, and the binary tensors that follow it."""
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
            view = view_of(pack_bytes(array))
        else:
            view = view_of(np.ascontiguousarray(array, DTYPES[code]).reshape(-1).view(np.uint8))
        parts.append(view)
        entry["parameters"] = {"binary_data_size": len(view)}
        entries.append(json.dumps(entry).encode())
    top: dict[str, object] = {"model_name": model, "model_version": VERSION}
    top |= {} if request.id is None else {"id": request.id}
    return b'%b, "outputs": [%b]}' % (json.dumps(top)[:-1].encode(), b", ".join(entries)), parts


async def respond(
    response: Response, pool: ProactorPool | None, request: Request, model: object, result: Tensors
) -> None:
    """Send the outputs that were asked for."""
    if missing := [name for name in request.outputs if name not in result]:
        raise MismatchError(f"there is no output {listing(missing)}; there is {listing(result)}")
    arrays = {name: result[name] for name in request.outputs or result}
    for name, array in arrays.items():
        if isinstance(array, Ragged):
            raise TypeError(f"KServe has no rows of varying length; pad output {quote(name)}")
        if type(array) is not np.ndarray:
            arrays[name] = await to_device(array, None, pool=pool)
    proactor, nbytes = inner_pool(pool).choose(), sum(array.nbytes for array in arrays.values())
    text, parts = await _compute(proactor, nbytes, _encode, request, model, arrays)
    response.headers = {"content-type": BINARY if parts else JSON}
    if parts:
        response.headers[HEADER_LENGTH.lower()] = len(text)
    await response.send_whole([text, *parts])


def describe(model: str, specs: Mapping[str, TensorSpec], *, config: bool) -> dict[str, object]:
    """A model's metadata, or its configuration as Triton spells it. Outputs are not known."""
    inputs = [
        (name, datatype(spec.dtype), [-1, *(-1 if n is None else n for n in spec.shape)])
        for name, spec in specs.items()
    ]
    common = {"name": model, "platform": "asyncio_tensors"}
    if not config:
        listed = [{"name": n, "datatype": code, "shape": shape} for n, code, shape in inputs]
        return {**common, "versions": [VERSION], "inputs": listed, "outputs": []}
    listed = [
        {
            "name": n,
            "data_type": f"TYPE_{code or 'INVALID'}".replace("BYTES", "STRING"),
            "dims": dims,
        }
        for n, code, dims in inputs
    ]
    return {**common, "max_batch_size": 0, "input": listed, "output": []}
