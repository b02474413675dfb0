"""These tests need torch. Those of test_transformers.py also download three small models."""

from importlib.util import find_spec

import pytest

if find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def anyio_backend():
    return "asyncio"
