"""`Tensor-Producer` and `Tensor-Sequence` are honoured or refused; and `GET /producers/NAME`."""

from urllib.parse import quote

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from .test_asgi import assert_refused, identity
from .tools import http_client, npy, on_asyncio

pytestmark = [pytest.mark.anyio, on_asyncio]
SPECS = [at.TensorSpec("x", "i8", ())]
BODY = npy(np.arange(2))
NUMBERED = {"Tensor-Producer": "p", "Tensor-Sequence": "0"}


@pytest.fixture
async def sink(tmp_path):
    async with ingest.ShardWriter(tmp_path / "log") as sink:
        yield sink


@pytest.mark.parametrize(
    "way",
    [
        "batcher",
        "wrapped batcher",
        "batcher, after a look at the headers",
        "no storage",
        "wrapped log",
        "batcher of a wrapped log",
    ],
)
async def test_a_handler_that_cannot_honour_them_stores_nothing(sink, way):
    async def looking(message):
        assert dict(message.request.headers)
        await batcher.submit(message)

    behind = (lambda batch: sink(batch)) if "wrapped log" in way else sink
    async with ingest.Batcher(behind, SPECS, max_rows=4, max_delay=0.01) as batcher:
        handler = {
            "batcher": batcher.submit,
            "batcher, after a look at the headers": looking,
            "no storage": identity,
            "wrapped log": behind,
        }.get(way, lambda message: batcher.submit(message))

        async def post(headers):
            replies[bool(headers)] = await client.post("/", content=BODY, headers=headers)

        app, replies = ingest.asgi_app(handler, specs=SPECS), {}
        async with http_client(app) as client, anyio.create_task_group() as tasks:
            tasks.start_soon(post, NUMBERED)
            tasks.start_soon(post, {})
    assert_refused(replies[True], 400, "does not honour Tensor-Producer")
    assert replies[False].status_code == 200
    assert (sink.offset, batcher.stats().failures) == (2 * (way != "no storage"), 0)


@pytest.mark.parametrize("way", ["store", "model, then store", "store, then log", "append"])
async def test_a_handler_that_honours_them_stores_once(sink, tmp_path, way):
    async def handler(message):
        if way == "append":
            headers = message.request.headers
            number = int(headers["tensor-sequence"])
            await sink.append(message, producer=headers["tensor-producer"], sequence=number)
            return
        await store(await model.submit(message) if "model" in way else message)
        if way == "store, then log":
            await audit(message)

    store = ingest.store(sink)
    async with (
        ingest.Batcher(identity, SPECS, max_rows=4, max_delay=0) as model,
        ingest.ShardWriter(tmp_path / "audit") as audit,
        http_client(ingest.asgi_app(handler, specs=SPECS)) as client,
    ):
        for _ in range(2):
            (await client.post("/", content=BODY, headers=NUMBERED)).raise_for_status()
    assert sink.offset == 2


async def test_a_conflict_is_409(sink):
    async with http_client(ingest.asgi_app(sink)) as client:
        (await client.post("/", content=BODY, headers=NUMBERED)).raise_for_status()
        other = await client.post("/", content=npy(np.arange(3)), headers=NUMBERED)
    assert_refused(other, 409, "other rows")


@pytest.mark.parametrize(
    "name", ["p", "kafka/topic/0", "a/", "/", "50%2F ?#", "名é", "producers/x"]
)
async def test_a_producers_last_number(sink, name):
    path = f"/producers/{quote(name, safe='')}"
    async with http_client(ingest.asgi_app(sink)) as client:
        assert (await client.get(path)).json() == {"sequence": None}
        headers = {"Tensor-Producer": name.encode(), "Tensor-Sequence": "7"}
        (await client.post("/", content=BODY, headers=headers)).raise_for_status()
        reply = await client.get(path)
    assert reply.json() == {"sequence": 7, "missing": [[0, 6]]}
    assert reply.headers["cache-control"] == "no-store"
    assert await sink.last_sequence(name) == 7


async def test_which_log_a_number_is_asked_of(sink, tmp_path):
    async def get(path, handler, bearer="t", **options):
        async with http_client(ingest.asgi_app(handler, **options)) as client:
            reply = await client.get(path, headers={"Authorization": f"Bearer {bearer}"})
        return reply.json().get("sequence", reply.status_code)

    store = ingest.store(sink, "t")
    await sink.append({"x": np.ones(1)}, producer="p", sequence=3)
    assert await get("/producers/p", store, "wrong") == 401
    assert await get("/producers/", store) == 400
    assert await get("/producers/p", identity) == 404
    assert await get("/producers/p", identity, store=store) == 3
    assert await get("/producers/p", identity, "wrong", store=store) == 401
    assert await get("/producers/p", {"a": identity, "b": store}) == 3
    assert await get("/producers/p", {"a": identity, "b": store}, "wrong") == 401
    async with ingest.ShardWriter(tmp_path / "other") as other:
        models, options = {"a": identity, "b": other}, {"store": {"a": store}}
        found = [await get(f"{to}/producers/p", models, **options) for to in ("/a", "/b", "")]
    assert found == [3, None, 404]
