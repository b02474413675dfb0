import errno
import gzip
import io
import json
import socket
import zlib
from contextlib import aclosing

import anyio
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._runtime import Workers

from .tools import LOOPBACK, header_of, npy, under_uvicorn, until

httpx = pytest.importorskip("httpx")
safetensors = pytest.importorskip("safetensors.numpy")
pytestmark = pytest.mark.anyio
MIB = 1 << 20
SPECS = [at.TensorSpec("x", "f4", (3,)), at.TensorSpec("id", "i8", ())]
INFER = "/v2/models/m/infer"


def rows(count):
    return {"x": np.arange(3 * count, dtype="f4").reshape(count, 3), "id": np.arange(count)}


def npz(tensors, save=np.savez):
    file = io.BytesIO()
    save(file, **tensors)
    return file.getvalue()


def read_records(data):
    file = io.BytesIO(data)
    return {name: np.load(file) for name in ("x", "id")}


CODECS = {
    "npy": (lambda tensors: npy(*tensors.values()), read_records),
    "npz": (npz, lambda data: dict(np.load(io.BytesIO(data)))),
    "deflated npz": (lambda t: npz(t, np.savez_compressed), lambda d: dict(np.load(io.BytesIO(d)))),
    "safetensors": (safetensors.save, safetensors.load),
}
ENCODINGS = {
    "identity": bytes,
    "gzip": lambda data: gzip.compress(data, 1),
    "deflate": zlib.compress,
}


async def identity(tensors):
    return tensors


async def post(app, content, path="/", method="POST", **headers):
    """Call the application on the test's own loop, which the detector watches."""
    if isinstance(content, bytes):
        headers.setdefault("content_length", str(len(content)))
        content = pieces(content, len(content) or 1)
    fields = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    sent = []

    async def receive():
        piece = await anext(content, None)
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    async def send(message):
        sent.append(message)

    async with aclosing(content):
        await app(
            {"type": "http", "method": method, "path": path, "headers": fields}, receive, send
        )
    start, *rest = sent
    assert not rest[-1]["more_body"]
    body = b"".join(message["body"] for message in rest)
    return httpx.Response(start["status"], headers=start["headers"], content=body)


async def pieces(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def then_silence(data):
    yield data
    await anyio.sleep_forever()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(found[name], array, strict=True)


def assert_refused(response, status, reason):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert reason in response.json()["error"]


def kserve(inputs, tail=b"", **fields):
    text = json.dumps({"inputs": inputs, **fields}).encode()
    return {
        "content": text + tail,
        "path": INFER,
        "inference_header_content_length": str(len(text)),
    }


def entry(datatype="FP32", shape=(2,), size=None, **fields):
    binary = {} if size is None else {"parameters": {"binary_data_size": size}}
    return {"name": "a", **fields, "datatype": datatype, "shape": shape, **binary}


@pytest.fixture(scope="module")
def client():
    fastapi = pytest.importorskip("fastapi")
    api = fastapi.FastAPI()
    api.mount("/mounted", ingest.asgi_app(identity, specs=SPECS, max_request_bytes=8 * MIB))
    api.mount("/hasty", ingest.asgi_app(identity, idle_timeout=0.05))
    with under_uvicorn(api) as port:
        with httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=60
        ) as client:
            yield client


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("count", [2, 120_000])
def test_httpx_against_fastapi_under_uvicorn(client, codec, encoding, count):
    encode, decode = CODECS[codec]
    content = ENCODINGS[encoding](encode(rows(count)))
    response = client.post("/mounted/", content=content, headers={"content-encoding": encoding})
    assert response.status_code == 200, response.text
    assert_same(decode(response.content), rows(count))


def test_a_real_client_gets_the_refusal_of_a_body_that_it_is_still_sending(client):
    assert_refused(client.post("/mounted/", content=bytes(20 * MIB)), 413, "max_request_bytes")
    assert_refused(client.post("/mounted/", content=npy(np.ones(MIB // 2))), 400, "float64")
    assert client.get("/mounted/v2/models/m").json()["inputs"][0]["shape"] == [-1, 3]


def test_a_real_client_that_stalls_is_answered_and_cut_off(client):
    with socket.create_connection((LOOPBACK, client.base_url.port)) as sock:
        sock.sendall(b"POST /hasty/ HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n\x93NUMPY")
        with sock.makefile("rb") as file:
            assert file.read().startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("codec", CODECS)
async def test_bodies_in_pieces_of_any_size(codec, device, pool):
    encode, decode = CODECS[codec]
    app = ingest.asgi_app(identity, specs=SPECS, device=device, pool=pool)
    for count, size in [(2, 3), (100_000, 70_001)]:
        response = await post(app, pieces(encode(rows(count)), size))
        assert_same(decode(response.content), rows(count))
    response = await post(app, pieces(gzip.compress(encode(rows(2))), 7), content_encoding="gzip")
    assert_same(decode(response.content), rows(2))
    assert app.stats() == ingest.Stats(tensors=6, bytes=20 * 100_004)


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [
        ({"content": header_of((9, 4), "<f4")}, 400, "'x' is float32 (9, 4)"),
        ({"content": header_of((1 << 40, 3), "<f4")}, 413, "max_request_bytes=268,435,456"),
        ({"content": npy(rows(2)["x"]) + header_of((3,), "<i8")}, 400, "number of rows"),
        ({"content": safetensors.save({"x": rows(9)["x"]})[:-100]}, 400, "found 'x'"),
        ({"content": safetensors.save({**rows(9), "y": np.ones(1)})[:-100]}, 400, "found 'y'"),
        ({"content": b"", "content_length": str(1 << 30)}, 413, "max_request_bytes"),
        (kserve([entry("FP32", [1 << 30, 3], 12 << 30, name="x")]), 413, "max_request_bytes"),
        (kserve([entry("FP64", [1, 3], 24, name="x")]), 400, "'x' is float64"),
    ],
)
async def test_specs_and_limits_are_checked_from_the_header(request_, status, reason):
    app = ingest.asgi_app(identity, specs=SPECS, idle_timeout=None)
    response = await post(app, **{**request_, "content": then_silence(request_["content"])})
    assert_refused(response, status, reason)
    assert app.stats() == ingest.Stats(refusals=1)


BOMB = npy(np.zeros(4 * MIB, "u1"))
BAD = {
    "empty": ({"content": b""}, 400, "no body"),
    "rubbish": ({"content": b"<html>" * 9}, 400, "not a tensor file"),
    "hdf5": ({"content": b"\x89HDF\r\n\x1a\n" + bytes(99)}, 400, "found hdf5"),
    "pickle": ({"content": npy(np.array([None]))}, 400, "pickled"),
    "cut": ({"content": npy(np.ones(9))[:-1]}, 400, "the data ends"),
    "cut npz": ({"content": npz(rows(2))[:-30]}, 400, "the request"),
    "trailing": ({"content": safetensors.save(rows(1)) + b"x"}, 400, "bytes after"),
    "npz bomb": ({"content": npz({"a": np.zeros(MIB)}, np.savez_compressed)}, 413, "limit"),
    "gzip bomb": ({"content": gzip.compress(BOMB), "content_encoding": "gzip"}, 413, "limit"),
    "json bomb": (
        {"content": gzip.compress(b" " * 4 * MIB), "content_encoding": "gzip", "path": INFER},
        413,
        "limit",
    ),
    "bad crc": (
        {"content": gzip.compress(npy(1))[:-8] + bytes(8), "content_encoding": "gzip"},
        400,
        "cannot be inflated",
    ),
    "cut gzip": ({"content": gzip.compress(npy(1))[:-4], "content_encoding": "gzip"}, 400, "ends"),
    "after gzip": (
        {"content": gzip.compress(npy(1)) + b"x", "content_encoding": "gzip"},
        400,
        "after",
    ),
    "members": ({"content": gzip.compress(b"") * 300, "content_encoding": "gzip"}, 400, "members"),
    "form": ({"content": b"--a", "content_type": "multipart/form-data; boundary=a"}, 400, "form"),
    "brotli": ({"content": b"x", "content_encoding": "br"}, 400, "Content-Encoding"),
    "get": ({"content": b"", "method": "GET"}, 405, "POST"),
    "route": ({"content": b"", "path": "/v2/nothing"}, 404, "route"),
    "not json": ({"content": b"{]", "path": INFER}, 400, "JSON"),
    "no inputs": (kserve([]), 400, "no inputs"),
    "twice": (kserve([entry(data=[1, 2])] * 2), 400, "twice"),
    "datatype": (kserve([entry("FP9", data=[])]), 400, "datatype"),
    "shape": (kserve([entry(shape=[-1], data=[])]), 400, "shape"),
    "no data": (kserve([entry()]), 400, "either data or"),
    "size": (kserve([entry(size=7)], bytes(7)), 400, "does not fit"),
    "short": (kserve([entry(size=8)], bytes(7)), 400, "the data ends"),
    "long": (kserve([entry(size=8)], bytes(9)), 400, "bytes after"),
    "few": (kserve([entry(data=[1])]), 400, "but 1 values"),
    "many": (kserve([entry(data=[1, 2, 3])]), 400, "but more values"),
    "cast": (kserve([entry("INT8", data=[1, 2.5])]), 400, "not all INT8"),
    "range": (kserve([entry("INT8", data=[1, 300])]), 400, "not all INT8"),
    "strings": (kserve([entry("BYTES", size=8)], b"\xff" * 8), 400, "not 2 strings"),
    "not text": (kserve([entry("BYTES", [1], 5)], b"\1\0\0\0\xff"), 400, "binary_data"),
    "output": (kserve([entry(data=[1, 2])], outputs=[{"name": "z"}]), 400, "no output 'z'"),
    "length": ({**kserve([]), "inference_header_content_length": "-1"}, 400, "not a size"),
    "past the end": ({**kserve([]), "inference_header_content_length": "99"}, 400, "there are"),
}


@pytest.mark.parametrize("case", BAD)
async def test_bad_requests_get_a_json_reason(case):
    request, status, reason = BAD[case]
    app = ingest.asgi_app(identity, max_request_bytes=2 * MIB)
    assert_refused(await post(app, **request), status, reason)
    assert (app.stats().buffered_bytes, app.stats().failures) == (0, 0)


VALID = [
    kserve(
        [entry(shape=[2, 1], data=[[1], [2]]), entry("BYTES", [1], 5, name="b")],
        b"\1\0\0\0z",
        id="7",
    )
]
VALID += [{"content": encode(rows(2))} for encode, _ in CODECS.values()]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(VALID), st.integers(0, 999), st.sampled_from(b'\0\xff[]{}",-09e '))
def test_a_damaged_request_is_never_the_servers_failure(request_, index, byte):
    content = bytearray(request_["content"])
    content[index % len(content)] = byte
    app = ingest.asgi_app(identity)
    response = anyio.run(lambda: post(app, **{**request_, "content": bytes(content)}))
    assert response.status_code in (200, 400, 413), response.text


@pytest.mark.parametrize("size", [11, MIB])
async def test_a_gzip_body_may_have_several_members(size):
    data = npy(*rows(2).values()) if size < MIB else npy(*rows(200_000).values())
    body = b"".join(gzip.compress(part, 1) for part in (data[:5], b"", data[5:-9], data[-9:], b""))
    response = await post(ingest.asgi_app(identity), pieces(body, size), content_encoding="gzip")
    assert response.content == data


async def test_json_data_of_any_length_and_nesting():
    values = np.random.default_rng(0).integers(0, 2**64, (300, 100), np.uint64)
    inputs = [
        entry("UINT64", values.shape, data=values.ravel().tolist(), name="flat"),
        entry("UINT64", values.shape, data=values.tolist(), name="nested"),
        entry("BYTES", [2], data=["a,]", "é"], name="text"),
        entry("BF16", [], data=[1.5], name="half"),
        entry("BOOL", [0], data=[], name="none"),
    ]
    response = await post(ingest.asgi_app(identity), json.dumps({"inputs": inputs}).encode(), INFER)
    flat = values.ravel().tolist()
    found = [output["data"] for output in response.json()["outputs"]]
    assert found == [flat, flat, ["a,]", "é"], [1.5], []]


async def test_the_bearer_token_guards_all_but_health():
    app = ingest.asgi_app(identity, token="sesame")
    for given_ in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame"):
        response = await post(app, then_silence(b""), authorization=given_)
        assert_refused(response, 401, "bearer token")
        assert response.headers["www-authenticate"] == "Bearer"
    assert (await post(app, b"", "/v2/models/m", "GET")).status_code == 401
    assert (await post(app, b"", "/v2/health/live", "GET")).status_code == 200
    assert (await post(app, npy(1), authorization="bearer sesame")).status_code == 200
    with pytest.raises(ValueError, match="empty"):
        ingest.asgi_app(identity, token="")


async def test_a_trickling_body_times_out():
    async def trickle():
        for byte in npy(np.ones(300)):
            yield bytes([byte])
            await anyio.sleep(0.01)

    app = ingest.asgi_app(identity, idle_timeout=0.1)
    assert_refused(await post(app, trickle()), 408, "too slowly")


@pytest.mark.parametrize("patient", [True, False])
async def test_requests_wait_for_memory_and_then_get_503(patient):
    go, statuses = anyio.Event(), []

    async def handler(tensors):
        await go.wait()

    async def request():
        statuses.append((await post(app, npy(np.ones(2 * MIB, "u1")))).status_code)

    app = ingest.asgi_app(handler, max_buffered_bytes=3 * MIB, idle_timeout=60 if patient else 0.2)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(request)
        tasks.start_soon(request)
        await until(lambda: app.stats().queue_depth if patient else statuses)
        go.set()
    assert statuses == ([200, 200] if patient else [503, 200])
    assert app.stats().buffered_bytes == 0


@pytest.mark.parametrize(
    ("outcome", "status", "reason"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "/secret"), 503, "No space left"),
        (ValueError("secret"), 503, "ValueError"),
        (at.FormatError("a label is out of range"), 400, "a label is out of range"),
        (np.ones(1, ml_dtypes.bfloat16), 503, "the server failed"),
    ],
)
async def test_what_a_client_learns_of_a_handlers_failure(outcome, status, reason):
    async def handler(tensors):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    response = await post(ingest.asgi_app(handler), npy(1))
    assert_refused(response, status, reason)
    assert "secret" not in response.text


async def test_a_batcher_and_a_shard_writer_behind_it(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        async with ingest.Batcher(sink, SPECS, max_rows=4, max_delay=0) as batcher:
            app = ingest.asgi_app(batcher.submit, specs=SPECS)
            assert (await post(app, safetensors.save(rows(3)))).json() == {}
            assert_refused(await post(app, safetensors.save(rows(5))), 400, "max_rows=4")
    assert len(np.load(tmp_path / "00000000.rows.npy")) == 3


async def saved(tensors, **options):
    await at.save(body := at.VectoredStream(), tensors, **options)
    return body.getvalue()


@pytest.mark.parametrize("kind", ["npy", "safetensors", "checksums", "ragged", "gzip", "kserve"])
async def test_a_small_whole_body_needs_no_other_thread(kind, monkeypatch):
    async def handler(message):
        seen.append(message)

    request, seen = (
        {
            "npy": {"content": npy(np.asfortranarray(rows(2)["x"]), np.arange(2))},
            "safetensors": {"content": await saved(rows(2), metadata={"a": "b"})},
            "checksums": {"content": await saved(rows(2), checksum=True)},
            "ragged": {"content": await saved({"x": [np.arange(3)], "text": ["é"]})},
            "gzip": {"content": gzip.compress(await saved(rows(2))), "content_encoding": "gzip"},
            "kserve": kserve([entry(size=8), entry(name="b", data=[1, 2])], bytes(8)),
        }[kind],
        [],
    )
    app = ingest.asgi_app(handler)
    await post(app, **request)  # which may import something
    monkeypatch.setattr(Workers, "start", None)
    assert (await post(app, **request)).status_code == 200
    first, second = seen
    assert first.metadata == second.metadata
    assert first.metadata is not second.metadata
    for name, array in first.items():
        if kind != "ragged":
            assert_array_equal(array, rows(2)["x"] if name in ("x", "arr_0") else second[name])
            assert (array.flags.writeable, array.flags.aligned) == (True, True)
            assert not np.shares_memory(array, second[name])


async def test_a_known_header_is_still_checked():
    body, app = await saved(rows(2), checksum=True), ingest.asgi_app(identity)
    assert (await post(app, body)).status_code == 200
    assert_refused(await post(app, body[:-1] + b"\xff"), 400, "CRC-32")
    assert_refused(await post(app, body[:-1]), 400, "the data ends")
    assert_refused(await post(app, body + b"x"), 400, "bytes after")
    strict = ingest.asgi_app(identity, limits=at.Limits(max_header_bytes=9))
    assert_refused(await post(strict, body), 413, "max_header_bytes")


@pytest.mark.parametrize("stalls", ["receive", "send"])
async def test_a_deadline_reaches_into_the_scopes_of_a_middleware(stalls):
    async def wait(step):
        async with anyio.create_task_group():
            await (anyio.sleep_forever() if step == stalls else anyio.lowlevel.checkpoint())

    async def receive():
        await wait("receive")
        return {"type": "http.request", "body": npy(1)}

    app = ingest.asgi_app(identity, idle_timeout=0.05, min_bytes_per_second=0)
    scope = {"type": "http", "method": "POST", "path": "/", "headers": []}
    await app(scope, receive, lambda _: wait("send"))
    assert (app.stats().refusals, app.stats().failures, app.stats().active) == (1, 0, 0)
