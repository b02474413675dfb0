import io
import sys

import pytest
from huggingface_hub import constants

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour

from .support import MIB, SECRET, everything_in, noise, npy

ARRAY = noise(MIB)


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    return {"endpoint": server.url()}


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("me/repo/a.npy", "/me/repo/resolve/main/a.npy"),
        ("models/me/repo@v1.0/x/a b@c?.npy", "/me/repo/resolve/v1.0/x/a%20b%40c%3F.npy"),
        ("me/repo@refs/pr/3/a.npy", "/me/repo/resolve/refs%2Fpr%2F3/a.npy"),
        ("datasets/me/repo@fix%2F1/a.npy", "/datasets/me/repo/resolve/fix%2F1/a.npy"),
        ("spaces/me/repo/a.npy", "/spaces/me/repo/resolve/main/a.npy"),
    ],
)
def test_the_token_goes_to_the_hub_and_not_to_its_storage(server, other_server, hub, url, target):
    server.behaviour = Behaviour(302, {"Location": other_server.put("blob", npy(ARRAY))})
    assert_close(at.sync.load(f"hf://{url}", storage_options=hub), ARRAY)
    [request] = server.requests
    assert (request.target, request.headers["authorization"]) == (target, f"Bearer {SECRET}")
    assert SECRET not in repr(other_server.requests)


@pytest.mark.parametrize(("token", "sent"), [("mine", "Bearer mine"), (False, None)])
def test_the_token_can_be_chosen(server, hub, token, sent):
    server.put("me/repo/resolve/main/a", npy(ARRAY))
    at.sync.load("hf://me/repo/a", storage_options={**hub, "token": token})
    assert {request.headers.get("authorization") for request in server.requests} == {sent}


def test_errors_name_the_url_that_was_given(server, hub):
    server.behaviour = Behaviour(401)
    with pytest.raises(PermissionError, match="'hf://me/gated/a'") as caught:
        at.sync.load("hf://me/gated/a", storage_options=hub)
    assert SECRET not in everything_in(caught.value)


@pytest.mark.parametrize("url", ["hf://gpt2", "hf://datasets/me", "hf://me/repo/../../other/a"])
def test_a_malformed_url_shows_the_form(hub, url):
    with pytest.raises(ValueError, match=r"owner/repo\[@revision\]/file"):
        at.sync.load(url, storage_options=hub)


def test_offline_means_no_request(server, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        at.sync.load("hf://me/repo/a", storage_options=hub)
    assert not server.requests


def test_only_buckets_are_written(server, hub):
    for url in "hf://me/repo/a.npy", server.url("a.npy"):
        with pytest.raises(io.UnsupportedOperation, match="only to s3"):
            at.sync.save(url, ARRAY, storage_options=hub)


@pytest.mark.parametrize("module", ["huggingface_hub", "httpx"])
def test_a_missing_extra_is_named(hub, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[hf\]"):
        at.sync.load("hf://me/repo/a", storage_options=hub)
