"""Who may use a server: tokens, web pages, and addresses off loopback."""

import copy
import dataclasses
import json
import logging
import pickle
import socket
import ssl

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from starlette.middleware.cors import CORSMiddleware

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest._tcp import server as tcp

from .test_asgi import identity
from .tools import LOOPBACK, echo, http_client, npy, on_asyncio, rest_of

pytestmark = [pytest.mark.anyio, on_asyncio]
TOKEN = "open-sesame"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
BODY = npy(np.arange(2))


@pytest.fixture
async def sink(tmp_path):
    async with ingest.ShardWriter(tmp_path / "log") as sink:
        yield sink


@pytest.mark.parametrize(
    "passed_on",
    [lambda m: m, dict, at.Message, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["itself", "a dict", "a new message", "pickled"],
)
@pytest.mark.parametrize("named", [False, True])
async def test_a_stores_token_guards_it_inside_a_handler(sink, passed_on, named):
    async def handler(message):
        await store(passed_on(message))

    store = ingest.store(sink, TOKEN)
    async with http_client(ingest.asgi_app({"m": handler} if named else handler)) as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            reply = await client.post("/m", content=BODY, headers=headers)
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert sink.offset == 0
        numbered = {**BEARER, "Tensor-Producer": "p", "Tensor-Sequence": "0"}
        reply = await client.post("/m", content=BODY, headers=numbered)
    assert (reply.headers["tensor-offset"], sink.offset) == ("0", 2)


async def test_a_store_with_a_token_takes_no_rows_from_outside_a_request(sink):
    with pytest.raises(ingest.RefusedError, match="token"):
        await ingest.store(sink, TOKEN)(at.Message({"x": np.ones(1)}))


@pytest.mark.parametrize("way", ["handler", "model", "wrapped", "wrapped, with a registry"])
async def test_a_stores_token_guards_the_logs_metrics(sink, way):
    store, metrics = ingest.store(sink, TOKEN), ingest.Metrics({"log": sink})
    if "registry" in way:
        (registry := CollectorRegistry()).register(metrics)
        metrics = registry
    handler = {"handler": store, "model": {"a": identity, "b": store}}.get(way, lambda m: store(m))
    async with http_client(ingest.asgi_app(handler, metrics=metrics)) as client:
        assert (await client.get("/metrics")).status_code == 401
        assert (await client.get("/metrics", headers=BEARER)).status_code == 200


async def test_each_model_keeps_its_own_token(sink, tmp_path):
    async with ingest.ShardWriter(tmp_path / "other") as other:
        models = {"a": ingest.store(sink, TOKEN), "b": ingest.store(other, "b"), "free": identity}
        async with http_client(ingest.asgi_app(models)) as client:
            for name, status in [("a", 200), ("b", 401)]:
                replies = [
                    await client.post(f"/{name}", content=BODY, headers=BEARER),
                    await client.get(f"/{name}/producers/p", headers=BEARER),
                    await client.get(f"/v2/models/{name}", headers=BEARER),
                ]
                assert [each.status_code for each in replies] == [status] * 3
            assert (await client.post("/free", content=BODY)).status_code == 200
            assert (await client.post("/c")).json()["error"].endswith("only 'free'")


async def test_no_copy_of_a_request_has_the_token(caplog):
    async def handler(message):
        seen.append(message)

    seen = []
    caplog.set_level(logging.DEBUG, "asyncio_tensors")
    async with http_client(ingest.asgi_app(handler, token=TOKEN)) as client:
        await client.post("/", content=BODY, headers={**BEARER, "Cookie": TOKEN, "X-Trace": "7"})
        await client.post("/", content=BODY, headers={"Authorization": f"Bearer {TOKEN}2"})
    [message] = seen
    request, headers = message.request, message.request.headers
    copies = [dict(headers), copy.deepcopy(headers), dataclasses.asdict(request), caplog.text]
    for each in (message, request, headers, *copies):
        assert TOKEN not in repr(each)
        assert TOKEN.encode() not in pickle.dumps(each)
    assert pickle.loads(pickle.dumps(message)).request.headers["x-trace"] == "7"
    assert headers["authorization"] == BEARER["Authorization"]  # for a check of the handler's own


async def test_what_holds_a_token_does_not_show_it(sink):
    holders = [ingest.store(sink, TOKEN), ingest.asgi_app(identity, token=TOKEN)]
    for kind in (ingest.Producer, ingest.BlockingProducer):
        holders.append(kind(port=1, name="p", token=TOKEN))
    for each in holders:
        assert TOKEN not in repr(each)
        with pytest.raises((TypeError, pickle.PicklingError)):
            pickle.dumps(each)
    with pytest.raises(ValueError, match="Unicode") as caught:
        ingest.store(sink, f"{TOKEN}\udc80")
    assert TOKEN not in repr(caught.value)


async def test_a_malformed_greeting_is_not_quoted(sink, caplog):
    caplog.set_level(logging.DEBUG, "asyncio_tensors")
    header = json.dumps({"token": TOKEN}).encode()  # it belongs in the metadata
    async with ingest.serve(ingest.store(sink, TOKEN)) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send(len(header).to_bytes(8, "little") + header)
            answer = await rest_of(stream)
    assert b"refused" in answer
    assert "refused" in caplog.text
    assert TOKEN not in caplog.text + repr(answer)


@pytest.mark.parametrize(
    ("origin", "headers", "options", "status"),
    [
        ("https://other.example", {}, {}, 403),
        ("https://other.example", BEARER, {"token": TOKEN}, 403),
        ("null", {}, {}, 403),
        ("http://127.0.0.1:3000", {}, {}, 403),
        ("http://127.0.0.1:8000", {}, {}, 200),
        ("http://localhost:8000", {"Host": "localhost:8000"}, {}, 200),
        ("http://[::1]:8000", {"Host": "[::1]:8000"}, {}, 200),
        # A page whose own name has come to resolve to this server
        ("http://page.example:8000", {"Host": "page.example:8000"}, {}, 403),
        ("http://localhost.example", {"Host": "localhost.example"}, {}, 403),
        ("http://intranet", {"Host": "intranet", **BEARER}, {"token": TOKEN}, 200),
        # The server's own page, behind a proxy
        ("https://site.example", {"Host": "site.example"}, {}, 200),
        ("https://site.example", {"Sec-Fetch-Site": "same-origin"}, {}, 200),
        ("https://app.example", {}, {"origins": ["https://App.example/"]}, 200),
        ("https://app.example.org", {}, {"origins": ["https://app.example"]}, 403),
        ("https://other.example", {}, {"origins": ["*"]}, 200),
    ],
)
async def test_which_pages_may_post(sink, origin, headers, options, status):
    async with http_client(ingest.asgi_app(sink, **options)) as client:
        reply = await client.post("/", content=BODY, headers={"Origin": origin, **headers})
    assert (reply.status_code, sink.offset) == (status, 2 * (status == 200))


@pytest.mark.parametrize("route", ["/metrics", "/producers/p"])
async def test_a_rebound_name_reads_nothing_from_a_server_on_loopback(sink, route):
    async def status(host, **options):
        app = ingest.asgi_app(sink, metrics=ingest.Metrics({"log": sink}), **options)
        async with http_client(app) as client:
            return (await client.get(route, headers={"Host": host, **BEARER})).status_code

    assert await status("page.example:8000") == 403
    assert await status("localhost:8000") == 200
    assert await status("site.example", token=TOKEN) == 200
    assert await status("site.example", origins=["https://site.example"]) == 200


async def test_a_browser_app_behind_cors_middleware():
    pages = ["https://app.example"]
    app = CORSMiddleware(ingest.asgi_app(identity, origins=pages), pages, allow_methods=["POST"])
    async with http_client(app) as client:
        asking = {"Origin": pages[0], "Access-Control-Request-Method": "POST"}
        assert (await client.options("/", headers=asking)).status_code == 200
        reply = await client.post("/", content=BODY, headers={"Origin": pages[0]})
    assert (reply.content, reply.headers["access-control-allow-origin"]) == (BODY, pages[0])
    for wrong in (pages[0], ["app.example"], ["https://*.example"]):
        with pytest.raises((TypeError, ValueError), match="example"):
            ingest.asgi_app(identity, origins=wrong)


@pytest.mark.parametrize("token", [None, TOKEN])
@pytest.mark.parametrize("context", [None, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)])
async def test_off_loopback_a_token_and_tls_are_needed(sink, token, context):
    """Nothing here is entered, so no name is looked up and no socket is made."""

    def refusal(make, *args, **options):
        try:
            make(*args, ssl=context, **options)
        except ValueError as error:
            return str(error)
        return ""

    def producer(kind):
        return lambda host, **options: kind(host, 1, name="p", token=token, **options)

    def server(host, **options):
        return ingest.serve(ingest.store(sink, token), host, **options)

    for make in (server, producer(ingest.Producer), producer(ingest.BlockingProducer)):
        for host in ("127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "localhost"):
            assert not refusal(make, host)
        for host in ("0.0.0.0", "::", "0", "192.0.2.1", "::ffff:192.0.2.1", "localhost.example"):
            why = refusal(make, host)
            assert ("no token" in why, "no TLS" in why) == (not token, not context)
            assert not refusal(make, host, insecure=True)
    assert bool(refusal(ingest.serve, echo, "0.0.0.0")) == (not context)
    assert not refusal(ingest.serve, echo, "0.0.0.0", path="socket")
    with socket.socket() as unbound:  # which would listen on every interface
        assert bool(refusal(ingest.serve, echo, sock=unbound)) == (not context)


async def test_off_loopback_a_store_inside_a_handler_needs_its_token(sink, tls, monkeypatch):
    async def enter(token, **options):
        store = ingest.store(sink, token)
        async with ingest.serve(lambda *ends: store(*ends), ssl=tls.server, **options) as server:
            async with ingest.Producer(port=server.port, name="p", token=token, ssl=tls.client):
                pass

    monkeypatch.setattr(tcp, "is_loopback", lambda _: False)
    with pytest.raises(ingest.RefusedError, match="needs a token"):
        await enter(None)
    await enter(None, insecure=True)
    await enter(TOKEN)
