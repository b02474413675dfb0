import base64
import datetime
import ipaddress
import logging
import pickle
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import asyncio_tensors as at
from asyncio_tensors._io.remote.http import HttpOrigin
from asyncio_tensors._io.remote.urls import Access, RemoteOptions
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour, HttpServer

from .support import MIB, SECRET, checkpoint, everything_in, noise, npy

ARRAY = noise(MIB)
HEADERS = {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET, "Cookie": f"id={SECRET}"}


def redirect(to, status=302):
    return Behaviour(status, {"Location": to})


def with_password(url):
    return url.replace("://", f"://me:{SECRET}%2F@") + f"?sig={SECRET}"


def test_headers_go_with_every_request_to_their_own_server(server):
    server.put("b", npy(ARRAY))
    server.script = lambda request: redirect("b", 307) if request.name == "a" else None
    assert_close(at.sync.load(server.url("a"), headers=HEADERS), ARRAY)
    assert [request.name for request in server.requests] == ["a", "b", "b"]
    for request in server.requests:
        assert {name: request.headers[name.lower()] for name in HEADERS} == HEADERS


def test_a_password_in_the_url_becomes_basic_authentication(server):
    at.sync.load(with_password(server.put("a", npy(ARRAY))))
    expected = "Basic " + base64.b64encode(f"me:{SECRET}/".encode()).decode()
    assert [request.headers["authorization"] for request in server.requests] == [expected] * 2
    assert server.requests[0].target == f"/a?sig={SECRET}"


@pytest.mark.parametrize("headers", [HEADERS, None])
def test_nothing_secret_follows_a_redirect_elsewhere(server, other_server, headers):
    tensors, file = checkpoint()
    server.behaviour = redirect(other_server.put("b", file))
    assert_close(at.sync.load_dict(with_password(server.url("a")), headers=headers), tensors)
    assert len(server.requests) == 1
    assert SECRET not in repr(other_server.requests)
    assert not any("authorization" in request.headers for request in other_server.requests)


def test_an_expired_redirect_is_renewed(server, other_server):
    target = other_server.put("b", npy(ARRAY))
    server.script = lambda request: redirect(f"{target}?ticket={request.index}")
    other_server.script = lambda request: (
        Behaviour(403) if request.index and request.target.endswith("=0") else None
    )
    assert_close(at.sync.load(server.url("a")), ARRAY)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("to", "words"), [("/a", "more than 10 times"), ("file:///a", r"not an http\(s\) URL")]
)
def test_redirects_that_lead_nowhere(server, to, words):
    server.behaviour = redirect(to)
    with pytest.raises(OSError, match=words):
        at.sync.load(server.url("a"))


@pytest.mark.parametrize(
    "behaviour",
    [
        Behaviour(403),
        Behaviour(404),
        Behaviour(503),
        Behaviour(cut_after=5),
        Behaviour(stall_after=5),
        Behaviour(headers={f"not a name {SECRET}": ""}),
        redirect(f"/a?again={SECRET}"),
        redirect(f"http://127.0.0.1:{SECRET}/"),
        Behaviour(),
    ],
    ids=range(9),
)
def test_no_error_or_log_has_a_secret(server, caplog, behaviour):
    caplog.set_level(logging.DEBUG)
    server.behaviour = behaviour
    url = with_password(server.put("a", b"these are not tensors"))
    stalls = behaviour.stall_after is not None
    options = {"timeout": 0.1 if stalls else 60, "retries": 0}
    with pytest.raises((OSError, at.FormatError), match="/a'") as caught:
        at.sync.load(url, headers=HEADERS, storage_options=options)
    assert isinstance(caught.value, TimeoutError) == stalls
    assert SECRET not in everything_in(caught.value) + caplog.text
    assert SECRET.encode() not in pickle.dumps(caught.value)


def test_the_environments_proxy_is_used_unless_excepted(server, other_server, monkeypatch):
    url = server.put("a", npy(ARRAY))
    other_server.put(url, npy(ARRAY + 1))  # a proxy is asked for the whole URL
    monkeypatch.setenv("http_proxy", other_server.url())
    assert_close(at.sync.load(url), ARRAY + 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_close(at.sync.load(url), ARRAY)


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([address]), False).sign(
        key, hashes.SHA256()
    )
    pem, path = serialization.Encoding.PEM, tmp_path / "server.pem"
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


@pytest.fixture
def tls_server(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with HttpServer(tls=context) as server:
        yield server


def test_https_is_verified_and_resumed(tls_server, certificate, monkeypatch):
    tensors, file = checkpoint()
    url = tls_server.put("a", file)
    with pytest.raises(ConnectionError, match="cannot trust the server"):
        at.sync.load_dict(url)
    assert (tls_server.connections, tls_server.requests) == (1, [])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls_server.behaviour = Behaviour(cut_after=MIB)
    assert_close(at.sync.load_dict(url), tensors)
    assert tls_server.wait_idle(30)


def test_https_is_not_left_for_http(tls_server, server, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls_server.behaviour = redirect(server.put("b", npy(ARRAY)))
    with pytest.raises(OSError, match="from https to plain http"):
        at.sync.load(tls_server.url("a"))
    assert not server.requests


@pytest.mark.parametrize(
    ("given", "target", "trusted"),
    [
        ("http://host/a", "http://HOST:80/b", True),
        ("http://host/a", "https://host/b", True),
        ("http://host:8/a", "https://host:8/b", False),
        ("http://host:8/a", "https://host/b", False),
        ("https://host/a", "http://host/b", False),
        ("https://host/a", "https://host:8/b", False),
        ("https://host/a", "https://cdn.host/b", False),
    ],
)
def test_which_redirects_keep_the_headers(given, target, trusted):
    assert HttpOrigin(given, RemoteOptions.of(Access()))._trusts(httpx.URL(target)) is trusted
