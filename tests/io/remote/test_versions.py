"""Servers as they really answer: validators, labels, signed redirects and proxies."""

import re
import socketserver
import ssl
import threading
from email.utils import formatdate

import anyio
import httpx
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io.remote import connections, opening
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour

from .support import MIB, noise, npy
from .test_credentials import certificate, tls_server  # noqa: F401
from .test_hub import hub  # noqa: F401

OLD, NEW = noise(MIB, 1), noise(MIB, 2)
THEN = formatdate(1e9, usegmt=True)


def replacing(server, headers, after=1):
    def script(request):
        if request.index == after:
            server.put("a", npy(NEW))
        return Behaviour(headers=headers(request.index))

    server.script = script
    return server.put("a", npy(OLD))


@pytest.mark.parametrize("tag", ['W/"x"', '"x"'])
def test_a_new_date_under_the_same_tag_is_a_change(server, tag):
    with pytest.raises(at.SourceChangedError):
        at.sync.load(replacing(server, lambda _: {"ETag": tag}))


def test_a_weak_tag_that_turns_strong_is_no_change(server):
    headers = lambda n: {"ETag": '"x"' if n else 'W/"x"', "Last-Modified": THEN}  # noqa: E731
    assert_close(at.sync.load(replacing(server, headers, after=None)), OLD)
    assert all("range" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    "headers",
    [
        {"ETag": '"x"', "Last-Modified": THEN, "Date": THEN},
        {"ETag": 'W/"x"', "Last-Modified": None},
    ],
    ids=["changed within its second", "only a weak tag"],
)
def test_validators_that_cannot_tell_mean_one_request(server, headers):
    assert_close(at.sync.load(replacing(server, lambda _: headers)), NEW)
    assert "range" not in server.requests[-1].headers


def test_a_large_object_that_has_just_changed_is_left_to_age(server, monkeypatch):
    monkeypatch.setattr(opening, "_WORTH_WAITING_BYTES", 1000)
    monkeypatch.setattr(opening, "_SETTLE_SECONDS", 0)
    dates = lambda n: {"Last-Modified": THEN, "Date": formatdate(1e9 + 2 * n, usegmt=True)}  # noqa: E731
    assert_close(at.sync.load(replacing(server, dates)), NEW)
    assert all("range" in request.headers for request in server.requests)


@pytest.mark.parametrize("label", ["aws-chunked", "utf-8", "identity, aws-chunked"])
def test_an_encoding_that_is_only_a_label_is_ignored(server, label):
    server.behaviour = Behaviour(headers={"Content-Encoding": label})
    assert_close(at.sync.load(server.put("a", npy(OLD))), OLD)


@pytest.fixture
def raw_server():
    """Gives a function that starts it, with a function from a request's head to the reply."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
            listener.asked += 1
            self.wfile.write(listener.answer(head))

    def start(answer):
        listener.answer, listener.asked = answer, 0
        return listener

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.url = f"http://127.0.0.1:{listener.server_address[1]}"
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
        thread.start()
        yield start
        listener.shutdown()
        thread.join()


@pytest.mark.parametrize("most", [1000, MIB])
@pytest.mark.parametrize("apart", [False, True])
def test_a_body_that_runs_past_its_range_is_refused(raw_server, most, apart):
    data = npy(OLD[:5000])

    def answer(head):
        start = int(re.search(r"bytes=(\d+)", head)[1])
        body = data[start : start + most]
        chunks = [body, b"junk", b""] if apart else [body + b"junk", b""]
        return (
            b"HTTP/1.1 206 x\r\netag: x\r\nconnection: close\r\ntransfer-encoding: chunked\r\n"
            b"content-range: bytes %d-%d/%d\r\n\r\n" % (start, start + len(body) - 1, len(data))
        ) + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)

    with pytest.raises(OSError, match="but sent more"):
        at.sync.load(raw_server(answer).url)


def test_a_proxy_that_wants_a_password_is_asked_once(raw_server, server, monkeypatch):
    proxy = raw_server(lambda _: b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
    monkeypatch.setenv("https_proxy", proxy.url)
    with pytest.raises(PermissionError, match="the proxy answered 407"):
        at.sync.load(f"https://127.0.0.1:{server.port}/a")
    assert proxy.asked == 1


@pytest.mark.parametrize("exempt", ["localhost,*", "a, 127.0.0.1", "http://127.0.0.1", "localhost"])
def test_no_proxy_means_what_it_does_to_httpx(server, other_server, monkeypatch, exempt):
    other_server.put(url := server.put("a", npy(OLD)), npy(NEW))
    monkeypatch.setenv("http_proxy", other_server.url())
    monkeypatch.setenv("no_proxy", exempt)
    assert npy(at.sync.load(url)) == httpx.get(url).content


def test_the_systems_authorities_are_trusted(tls_server, certificate, monkeypatch):  # noqa: F811
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(connections, "_tls_context", connections._tls_context.__wrapped__)
    load = lambda context, *_: context.load_verify_locations(certificate)  # noqa: E731
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", load)
    assert_close(at.sync.load(tls_server.put("a", npy(OLD))), OLD)


@pytest.mark.parametrize(("scheme", "resolves"), [("hf", 1), ("http", 2)])
def test_a_redirect_that_is_signed_for_its_range(server, other_server, hub, scheme, resolves):  # noqa: F811
    table = noise(20 * MIB).reshape(20, -1)
    url = other_server.put("blob", npy(table))
    server.script = lambda r: Behaviour(302, {"Location": f"{url}?{r.headers.get('range', '')}"})
    other_server.script = lambda r: (
        None if r.target.partition("?")[2] in ("", r.headers.get("range")) else Behaviour(403)
    )
    source, options = ("hf://me/repo/a", hub) if scheme == "hf" else (server.url("a"), {})
    assert_close(at.sync.load(source, region=np.s_[:, :9], storage_options=options), table[:, :9])
    assert len(server.requests) == resolves


def test_a_hub_that_has_the_file_itself_is_read_by_ranges(server, hub):  # noqa: F811
    server.put("buckets/me/box/resolve/x/a b", npy(OLD))
    assert_close(at.sync.load("hf://buckets/me/box/x/a b", storage_options=hub), OLD)
    assert ["range" in request.headers for request in server.requests] == [False, True, True]


def test_the_hubs_rate_limit_is_waited_out(server, hub, monkeypatch):  # noqa: F811
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(anyio, "sleep", sleep)
    server.put("me/repo/resolve/main/a", npy(OLD))
    limited = Behaviour(429, {"RateLimit": '"resolvers";r=0;t=80'})
    server.script = lambda request: None if request.index else limited
    assert_close(at.sync.load("hf://me/repo/a", storage_options=hub), OLD)
    assert pauses == [81]


@pytest.mark.parametrize("url", ["hf://me/gated", "hf://me/gated/", "hf://me/gated@v1/folder/"])
def test_a_gated_repository_is_not_called_a_folder(server, hub, url):  # noqa: F811
    server.behaviour = Behaviour(401)
    with pytest.raises(PermissionError, match="401"):
        at.sync.load_dict(url, storage_options=hub)


def put_shards(server, folder, tmp_path, seed):
    tensors = {"a": noise(9, seed), "b": noise(8, seed)}
    at.sync.save(f"{tmp_path}/{seed}/", tensors, max_shard_bytes=9)
    for path in (tmp_path / str(seed)).iterdir():
        server.put(f"{folder}/{path.name}", path.read_bytes())
    return tensors


INDEX = "model.safetensors.index.json"


def test_the_shards_of_a_branch_come_from_one_commit(server, hub, tmp_path):  # noqa: F811
    old = put_shards(server, f"me/repo/resolve/{'a' * 40}", tmp_path, 0)
    put_shards(server, "me/repo/resolve/main", tmp_path, 1)  # where the branch is after the index
    server.behaviour = Behaviour(headers={"X-Repo-Commit": "a" * 40})
    loaded = at.sync.load_dict(f"hf://me/repo/{INDEX}", storage_options=hub)
    assert all(np.array_equal(loaded[name], old[name]) for name in "ab")


def test_a_checkpoint_that_is_replaced_while_its_shards_are_opened(server, tmp_path):
    put_shards(server, "model", tmp_path, 0)

    def script(request):
        if "00002-of" in request.name:
            put_shards(server, "model", tmp_path, 1)

    server.script = script
    with pytest.raises(at.SourceChangedError):
        at.sync.load_dict(server.url(f"model/{INDEX}"))


def test_a_redirect_that_expires_and_moves_to_a_lookalike(server, other_server):
    urls = [other_server.put(f"v{seed}", file := npy(noise(MIB, seed))) for seed in range(2)]
    nginx = Behaviour(headers={"ETag": f'"1-{len(file):x}"', "Last-Modified": None})
    server.script = lambda request: Behaviour(302, {"Location": urls[request.index > 0]})
    other_server.script = lambda r: Behaviour(403) if r.index and r.name == "v0" else nginx
    with pytest.raises(at.SourceChangedError, match="at the place"):
        at.sync.load(server.url("latest"))
