"""What an operator sets up: models, requests, readiness, metrics, and batches of any rows."""

import errno
import json
from contextlib import asynccontextmanager

import anyio
import httpx
import numpy as np
import pytest
import safetensors.numpy
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import asyncio_tensors as at
from asyncio_tensors import ingest

from ..support.system import replaced
from .tools import LOOPBACK, stored

pytestmark = pytest.mark.anyio
TEXT = np.dtypes.StringDType()
BODY = safetensors.numpy.save({"id": np.arange(2)}, {"origin": "camera"})
VARIED = [at.TensorSpec("tokens", "int64", (None,)), at.TensorSpec("label", TEXT, ())]


@asynccontextmanager
async def client_of(handler, **options):
    transport = httpx.ASGITransport(ingest.asgi_app(handler, **options))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        yield client


async def test_each_model_has_its_handler_which_sees_the_request():
    async def keep(message):
        seen.append(message)

    async def double(message):
        return message["id"] * 2

    seen = []
    inputs = [{"name": "id", "shape": [1], "datatype": "INT64", "data": [4]}]
    async with client_of({"keep": keep, "double": double}) as client:
        reply = await client.post("/v2/models/double/infer", json={"inputs": inputs})
        assert reply.json()["outputs"][0]["data"] == [8]
        await client.post("/keep?a=b", content=BODY, headers={"X-Trace": "7"})
        request = {"inputs": inputs, "parameters": {"top": 3}}
        await client.post("/v2/models/keep/versions/1/infer", json=request)
        for path in ("/other", "/v2/models/other/infer"):
            assert (await client.post(path, content=BODY)).status_code == 404
        assert (await client.get("/v2/models/other/ready")).status_code == 404
    plain, kserve = (each.request for each in seen)
    assert (plain.model, plain.path, plain.parameters) == ("keep", "/keep", {"a": "b"})
    assert (plain.headers["x-trace"], seen[0].metadata) == ("7", {"origin": "camera"})
    assert (kserve.model, kserve.version, kserve.parameters) == ("keep", "1", {"top": 3})


async def test_headers_make_a_request_exactly_once(tmp_path):
    async def post(number, token="secret"):
        headers = {"Tensor-Producer": "p", "Tensor-Sequence": number}
        headers["Authorization"] = f"Bearer {token}"
        reply = await client.post("/", content=BODY, headers=headers)
        return reply.headers.get("tensor-offset", reply.status_code)

    async with (
        ingest.ShardWriter(tmp_path) as sink,
        client_of(ingest.store(sink, "secret")) as client,
    ):
        assert [await post(n) for n in ("0", "0", "5", "x")] == ["0", "duplicate", "2", 400]
        assert await post("6", "wrong") == 401
    assert len(stored(tmp_path)) == 4


async def test_readiness_fails_while_the_disk_does(tmp_path):
    async def statuses():
        return [(await client.get(f"/v2/health/{each}")).status_code for each in ("live", "ready")]

    async with client_of(sink := ingest.ShardWriter(tmp_path)) as client:
        assert await statuses() == [200, 503]
        async with sink:
            assert await statuses() == [200, 200]
            with replaced("pwritev", lambda *_: -errno.ENOSPC):
                assert (await client.post("/", content=BODY)).status_code == 503
                assert await statuses() == [200, 503]
            assert await statuses() == [200, 200]
    async with client_of(sink, ready=lambda: True) as client:
        assert await statuses() == [200, 200]


async def test_prometheus_reads_the_counters(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        (registry := CollectorRegistry()).register(ingest.Metrics({"log": sink}))
        async with client_of(sink, metrics=registry) as client:
            await client.post("/", content=BODY)
            families = text_string_to_metric_families((await client.get("/metrics")).text)
    found = {(s.name, s.labels["service"]): s.value for each in families for s in each.samples}
    assert found["asyncio_tensors_bytes_total", "log"] == 16
    assert found["asyncio_tensors_offset", "log"] == 2


async def test_ragged_rows_and_text_come_in_a_body_and_as_kserve_bytes(tmp_path):
    await at.save(body := at.VectoredStream(), {"tokens": [np.arange(3)], "label": ["名"]})
    inputs = [
        {"name": "tokens", "shape": [2, 1], "datatype": "INT64", "data": [8, 9]},
        {"name": "label", "shape": [2], "datatype": "BYTES", "data": ["é", ""]},
    ]
    async with (
        ingest.ShardWriter(tmp_path) as sink,
        ingest.Batcher(sink, VARIED, max_rows=8, max_delay=0) as batcher,
        client_of(batcher.submit, specs=VARIED) as client,
    ):
        (await client.post("/", content=body.getvalue())).raise_for_status()
        reply = await client.post("/v2/models/m/infer", content=json.dumps({"inputs": inputs}))
        reply.raise_for_status()
        about = (await client.get("/v2/models/m")).json()["inputs"]
    assert [each["datatype"] for each in about] == ["INT64", "BYTES"]
    found = await at.load_dict(tmp_path)
    assert [row.tolist() for row in found["tokens"]] == [[0, 1, 2], [8], [9]]
    assert found["label"].tolist() == ["名", "é", ""]


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_a_batcher_splits_a_large_submission_and_joins_its_results(device):
    async def sink(batch):
        sizes.append(len(batch["x"]))
        return {**batch, "x": batch["x"] * 2}

    sizes, specs = [], [*VARIED, at.TensorSpec("x", "int64", (5000,))]
    tokens, labels = [np.arange(n) for n in range(10)], list("abcdefghij")
    x = np.arange(50_000).reshape(10, -1)
    async with ingest.Batcher(
        sink, specs, max_rows=4, max_delay=0, split=True, device=device
    ) as batcher:
        result = await batcher.submit({"tokens": tokens, "label": labels, "x": x})
        one = await batcher.submit({"tokens": tokens[3], "label": "z", "x": x[0]})
        with pytest.raises(ValueError, match="'tokens'"):
            await batcher.submit({"tokens": np.ones(3), "label": "z", "x": x[0]})
    assert sizes == [4, 4, 2, 1]
    assert np.array_equal(result["x"], 2 * x)
    assert ([*map(len, result["tokens"])], result["label"].tolist()) == ([*range(10)], labels)
    assert (one["tokens"].tolist(), one["label"].item()) == ([0, 1, 2], "z")


async def test_drain_timeout_bounds_how_long_leaving_waits_for_a_handler():
    async def stuck(reader, writer):
        await writer.write(np.ones(1))
        await anyio.sleep_forever()

    with anyio.fail_after(30):
        async with ingest.serve(stuck, idle_timeout=None, drain_timeout=0.01) as server:
            async with ingest.connect(LOOPBACK, server.port) as (reader, _):
                await reader.read()
            assert server.stats().active == 1
    assert server.stats().active == 0
