import os

import pytest

from asyncio_tensors._io.remote import clients, download
from asyncio_tensors.testing._http import HttpServer


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No proxy or credential of this machine's takes part, and retries do not dawdle."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def server():
    with HttpServer() as server:
        yield server
        server.release()
        clients._shared.clear()
        assert server.wait_idle(10), "a connection was left open"


@pytest.fixture
def other_server():
    with HttpServer() as server:
        yield server
