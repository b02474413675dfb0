import gzip
import json

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest._http.kserve import DTYPES, RequestScanner, check_nesting, from_json

from .test_asgi import INFER, SPECS, assert_refused, entry, identity, kserve, pieces, post
from .tools import on_asyncio


def decoded(text, shape):
    scanner = RequestScanner(memoryview(text.encode()), at.Limits())
    runs, nesting = scanner.data()
    scanner.end()
    check_nesting("x", nesting, shape)
    return runs, from_json("x", runs, np.dtype("i4"), shape)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(20_000, 1), (3000, 2, 3), (3, 0), (2, 20_000)])
def test_rows_of_any_length_are_kept_as_few_runs(shape, indent):
    array = np.arange(np.prod(shape)).reshape(shape)
    runs, found = decoded(text := json.dumps(array.tolist(), indent=indent), shape)
    assert np.array_equal(found, array)
    assert len(runs) <= 1 + len(text) // 30_000


@pytest.mark.parametrize("text", ["[[1],[2],]", "[[1,],[2]]", "[[1][2]]", "[[1],,[2]]", "[[,1],2]"])
def test_rows_that_are_not_json_are_refused(text):
    with pytest.raises(at.FormatError):
        decoded(text, (2,))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("[[1,2,3],[4,5,6]]", (3, 2)),
        ("[[1,2],[3,4,5,6]]", (2, 3)),
        ("[[1,2],[3,4,5,6],[7,8,9]]", (3, 3)),
        ("[[1,2],[3,4]]", (4,)),
        ("[1,[2]]", (2,)),
        ("[[1],2]", (2, 1)),
        ("[[[1],[2]],[3,4]]", (2, 2, 1)),
        ("[[],[1,2]]", (2, 1)),
        ("[[1]]", ()),
    ],
)
def test_nesting_against_the_shape_is_refused(text, shape):
    with pytest.raises(at.FormatError, match=r"input 'x' has the shape .* is nested"):
        decoded(text, shape)


@pytest.mark.parametrize("text", ["[0,1,2,3]", "[[0,1],[2,3]]", "[[[0,1]],[[2,3]]]"])
def test_the_last_axes_may_be_flat(text):
    assert decoded(text, (2, 1, 2))[1].tolist() == [[[0, 1]], [[2, 3]]]


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("FP16", "70000"),
        ("FP16", "-65520.0"),
        ("BF16", "1e39"),
        ("FP32", "1e39"),
        ("FP64", "1e999"),
    ],
)
@pytest.mark.parametrize("before", ["1", "Infinity", "NaN"])
def test_a_number_that_its_datatype_cannot_hold_is_refused(datatype, value, before):
    with pytest.raises(at.FormatError, match=f"'{value}' is outside its range"):
        from_json("x", [f"{before}, {value}".encode()], DTYPES[datatype], (2,))


def test_rounding_is_no_overflow():
    found = from_json("x", [b"65519,1e-30,-Infinity"], DTYPES["FP16"], (3,))
    assert found.tolist() == [65504, 0, -np.inf]


@pytest.mark.anyio
@on_asyncio
async def test_only_the_listed_version_is_served():
    app = ingest.asgi_app(identity)
    request = kserve([entry(data=[1, 2])])
    for version, status in [("1", 200), ("99", 404)]:
        path = f"/v2/models/m/versions/{version}"
        assert (await post(app, **{**request, "path": f"{path}/infer"})).status_code == status
        for route in ("", "/ready", "/config"):
            assert (await post(app, b"", path + route, "GET")).status_code == status


VALUES = np.arange(6, dtype="<f4")


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize("sent", ["whole", "in pieces", "compressed"])
@pytest.mark.parametrize(
    ("spec", "body", "expected"),
    [
        (("f4", (3,)), VALUES.tobytes(), [[0, 1, 2], [3, 4, 5]]),
        (("f4", ()), VALUES.tobytes(), [0, 1, 2, 3, 4, 5]),
        (("f4", (None, 2)), VALUES.tobytes(), [[[0, 1], [2, 3], [4, 5]]]),
        ((np.dtypes.StringDType(), ()), "a né".encode(), ["a né"]),
    ],
    ids=["rows", "scalars", "ragged", "text"],
)
async def test_a_raw_binary_request(spec, body, expected, sent):
    async def handler(message):
        assert [np.asarray(row).tolist() for row in message["x"]] == expected
        return VALUES

    app = ingest.asgi_app(handler, specs=[at.TensorSpec("x", *spec)])
    headers = {"inference_header_content_length": "0"}
    if sent == "compressed":
        body, headers["content_encoding"] = gzip.compress(body), "gzip"
    reply = await post(app, pieces(body, 5) if sent == "in pieces" else body, INFER, **headers)
    assert reply.status_code == 200, reply.text
    assert (
        reply.content[int(reply.headers["inference-header-content-length"]) :] == VALUES.tobytes()
    )


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize(
    ("specs", "reason"),
    [(None, "one tensor"), (SPECS, "one tensor"), (SPECS[:1], "multiple of 12")],
)
async def test_a_raw_binary_request_that_has_no_one_meaning(specs, reason):
    app = ingest.asgi_app(identity, specs=specs)
    assert_refused(
        await post(app, bytes(20), INFER, inference_header_content_length="0"), 400, reason
    )
