"""Objects of one bucket share a client, if they are reached in the same way."""

from datetime import UTC, datetime, timedelta

import pytest

import asyncio_tensors as at
from asyncio_tensors._io.remote import clients
from asyncio_tensors.testing._http import Behaviour

from .support import noise, npy

URL = "s3://box/a"


class Provider:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        keys = {"access_key_id": f"key{self.calls}", "secret_access_key": "dummy", "token": None}
        return keys | {"expires_at": datetime.now(UTC) + timedelta(hours=1)}


@pytest.fixture
def where(server):
    server.put("box/a", npy(noise(9)))
    return {"endpoint": server.url().rstrip("/"), "region": "us-east-1"}


def last_key(server):
    return server.requests[-1].headers["authorization"].partition("Credential=")[2].split("/")[0]


def test_credentials_are_fetched_once_and_a_pool_closes_its_connections(server, where):
    options = {**where, "credential_provider": (provider := Provider())}
    with at.ProactorPool(1) as pool:
        for _ in range(5):
            at.sync.load(URL, storage_options=dict(options), pool=pool)
        at.sync.load_many([URL] * 40, storage_options=options, pool=pool)
        assert provider.calls == 1
    assert server.wait_idle(10)
    at.sync.load(URL, storage_options=options)
    assert provider.calls == 2


def test_other_credentials_get_another_client(server, where, monkeypatch):
    config = {"secret_access_key": "dummy"}
    for key in "one", "two", "one":
        config["access_key_id"] = key
        at.sync.load(URL, storage_options={**where, "config": config})
        assert last_key(server) == key
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    for key in "three", "four":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        at.sync.load(URL, storage_options=where)
        assert last_key(server) == key


def test_credentials_that_were_refused_are_fetched_again(server, where, pool):
    options = {**where, "credential_provider": Provider()}
    server.script = lambda request: Behaviour(403) if last_key(server) == "key1" else None
    with pytest.raises(PermissionError):
        at.sync.load(URL, storage_options=options, pool=pool)
    at.sync.load(URL, storage_options=options, pool=pool)


def test_clients_are_kept_neither_for_long_nor_in_numbers(server, where, monkeypatch):
    monkeypatch.setattr(clients, "_MOST_SHARED", 2)
    for _ in range(4):
        at.sync.load(URL, storage_options={**where, "credential_provider": Provider()})
    assert len(clients._shared) == 2
    clients._shared.clear()
    monkeypatch.setattr(clients, "_SHARED_SECONDS", 0)
    at.sync.load(URL, storage_options={**where, "credential_provider": Provider()})
    assert server.wait_idle(10)
