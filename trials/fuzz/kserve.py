"""KServe v2 requests to an app that echoes them, beside `json`.

An input is the request's JSON, then a zero byte and its binary tensors if it has any.
"""

import asyncio
import json
import re
from functools import cache

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest._http import kserve

from . import common

TOKENS = [
    *b'"inputs" "outputs" "id" "name" "datatype" "shape" "data" "parameters" [0] [1] [[1]]'.split(),
    *b'"binary_data" "binary_data_size" "binary_data_output" "classification"'.split(),
    *(b'"%b"' % name.encode() for name in kserve.DTYPES),
    *common.JSON_TOKENS,
]
_SHORT_RUNS = {"_RUN_CHARS": 16, "_PLAIN": re.compile(r'[^][{"]{0,16}')}


def seeds():
    def entry(name, datatype, shape, **rest):
        return {"name": name, "datatype": datatype, "shape": shape, **rest}

    def request(*inputs, binary=b"", **rest):
        return json.dumps({"inputs": inputs, **rest}).encode() + (binary and b"\0" + binary)

    numbers = entry("x", "FP32", [2, 3], data=[[1, 2.5, -3e2], [4, 5, 6]])
    words = entry("w", "BYTES", [2], data=["a", "é]"])
    packed = entry("p", "BYTES", [2], parameters={"binary_data_size": 10})
    raw = entry("r", "INT16", [2], parameters={"binary_data_size": 4})
    asked = [{"name": "x", "parameters": {"binary_data": True}}, {"name": "w"}]
    return [
        request(numbers),
        request(entry("f", "FP16", [2, 1, 2], data=[[65504, 6e4], [-1e-9, 7]])),
        request(words, parameters={"binary_data_output": True}),
        request(entry("n", "INT8", [2, 2, 1], data=[[[1], [2]], [[3], [4]]])),
        request(numbers, words, id="7", outputs=asked),
        request(entry("b", "BOOL", [], data=[True]), entry("h", "BF16", [1], data=[0.5])),
        request(
            entry("i", "UINT8", [12], data=[*range(12)]), parameters={"binary_data_output": True}
        ),
        request(raw, packed, binary=b"\1\0\2\0" + b"\2\0\0\0ab\0\0\0\0"),
    ]


def mutate(data, bytewise, choice):
    text, zero, binary = data.partition(b"\0")
    return common.mutate_text(text, bytewise, choice, TOKENS) + zero + binary


@cache
def _service():
    seen = {}

    async def echo(tensors):
        seen.update(tensors)
        return tensors

    return ingest.asgi_app(echo, max_request_bytes=1 << 20, limits=common.LIMITS), seen


async def _post(app, body, headers):
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v2/models/m/infer", "headers": headers}
    await app(scope, receive, send)
    return sent[0]["status"], dict(sent[0]["headers"]), b"".join(m["body"] for m in sent[1:])


def _flat(values):
    return [x for each in values for x in _flat(each)] if isinstance(values, list) else [values]


def _zeros(values):
    return list(map(_zeros, values)) if isinstance(values, list) else 0


def _compare(tensors, request, binary, *, spells_out):
    assert list(tensors) == [entry["name"] for entry in request["inputs"]]
    for entry in request["inputs"]:
        array = tensors[entry["name"]]
        assert list(array.shape) == entry["shape"]
        if "data" in entry:  # NumPy refuses lists that are uneven
            nesting = np.shape(_zeros(entry["data"]))
            assert nesting[:-1] == array.shape[: len(nesting) - 1]
        if "data" not in entry:
            size = entry["parameters"]["binary_data_size"]
            expected, binary = binary[:size], binary[size:]
            if array.dtype == object:
                assert b"".join(len(v).to_bytes(4, "little") + v for v in array.flat) == expected
            else:
                assert array.tobytes() == expected
        elif array.dtype == object:
            assert [value.decode() for value in array.flat] == _flat(entry["data"])
        else:
            with np.errstate(all="ignore"):
                assert array.tobytes() == np.array(_flat(entry["data"]), array.dtype).tobytes()
            assert np.isfinite(array).all() or spells_out


def check(data):
    text, zero, binary = data.partition(b"\0")
    name = kserve.HEADER_LENGTH.lower().encode()
    app, seen = _service()
    seen.clear()
    runs = _SHORT_RUNS if len(data) % 2 else {}
    with common.narrow_window(data), common.patched(kserve, **runs):
        try:
            kserve._parse(bytearray(text), common.LIMITS)  # most inputs end here, with no loop
        except at.TensorIOError:
            return False
        headers = [(name, b"%d" % len(text))] if zero else []
        status, replied, body = asyncio.run(_post(app, text + binary, headers))
    assert status == 200 or 400 <= status < 500, body
    assert app.stats().buffered_bytes == 0
    json.loads(body[: int(replied.get(name, len(body)))])
    if seen and (request := common.opinion(json.loads, text)) is not None:
        _compare(seen, request, binary, spells_out=b"NaN" in text or b"Infinity" in text)
    return status == 200
