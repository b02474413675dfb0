"""The pytest plugin of asyncio_tensors.

pytest loads it in every run, so it stands outside the package and imports that only when a test
asks for a fixture. The fixtures are plain functions, which suits every async plugin.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from .golden import GoldenFiles
from .leaks import DefaultPoolLeaks
from .names import DEVICE, marked_parameters, name_of

if TYPE_CHECKING:
    import numpy as np

    import asyncio_tensors as at
    from asyncio_tensors.testing import TcpProxy
    from asyncio_tensors.testing._server import TensorServer
    from asyncio_tensors.testing._snapshots import Snapshots

_GOLDEN = pytest.StashKey[GoldenFiles]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("asyncio_tensors").addoption(
        "--update-tensors",
        action="store_true",
        help="write the files of tensor_golden instead of comparing with them",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_GOLDEN] = GoldenFiles(config)
    config.pluginmanager.register(config.stash[_GOLDEN])
    config.pluginmanager.register(DefaultPoolLeaks())


@cache
def _device_names() -> list[str]:
    from asyncio_tensors import DeviceError
    from asyncio_tensors._devices.cuda import device_count

    try:
        gpus = [f"cuda:{index}" for index in range(device_count())]
    except DeviceError:
        gpus = []
    return ["cpu", "cpu:0", *(["pinned", *gpus] if gpus else [])]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if DEVICE in metafunc.fixturenames and not any(
        "tensor_device" in group for group in marked_parameters(metafunc.definition)
    ):
        metafunc.parametrize(DEVICE, _device_names())


@pytest.fixture
def _tensor_device_name() -> None:
    """Parametrized in place of `tensor_device`, so that a suite may override that."""


@pytest.fixture
def tensor_device(request: pytest.FixtureRequest, _tensor_device_name: str | None) -> at.Device:
    """Each device present: "cpu", "cpu:0", and with CUDA, "pinned" and every GPU."""
    from asyncio_tensors import get_device

    if _tensor_device_name is None and not hasattr(request, "param"):
        pytest.fail("tensor_device must be an argument of the test or of a fixture", pytrace=False)
    return get_device(getattr(request, "param", _tensor_device_name))


def _watched_pool(request: pytest.FixtureRequest, **options: Any) -> Iterator[at.ProactorPool]:
    from asyncio_tensors import ProactorPool
    from asyncio_tensors.testing._leaks import LeakWatch

    pool = ProactorPool(**options)
    watch = LeakWatch(pool)
    with pytest.MonkeyPatch.context() as patch:
        if inspect.iscoroutinefunction(test := getattr(request.node, "obj", None)):
            patch.setattr(request.node, "obj", watch.watched(test))
        yield pool
    if leaks := watch.finish():
        pytest.fail(f"the test left work in tensor_pool ({leaks})", pytrace=False)


@pytest.fixture
def tensor_pool(request: pytest.FixtureRequest) -> Iterator[at.ProactorPool]:
    """A new ProactorPool. A test that leaks a slot, or leaves work running or a handle open, fails.

    So does one that leaves a handle open on the default pool. Parametrize it indirectly with a
    dict to give the pool's arguments.
    """
    yield from _watched_pool(request, **getattr(request, "param", {}))


@pytest.fixture
def tensor_rng(request: pytest.FixtureRequest) -> np.random.Generator:
    """A NumPy generator seeded by the test's name: the same on every worker, loop and device."""
    import hashlib

    import numpy as np

    name = f"{request.path.stem}::{name_of(request.node)}"
    return np.random.default_rng(list(hashlib.sha256(name.encode()).digest()))


@pytest.fixture
def tensor_server() -> Iterator[TensorServer]:
    """An HTTP server on loopback, which can refuse, cut, stall or swap what is `put` on it."""
    from asyncio_tensors.testing._http import HttpServer
    from asyncio_tensors.testing._server import TensorServer

    with HttpServer() as server:
        yield TensorServer(server)


@pytest.fixture
def tensor_proxy() -> Iterator[TcpProxy]:
    """A proxy whose links, from `await tensor_proxy.to(host, port)`, can be cut and stalled."""
    from asyncio_tensors.testing import TcpProxy

    with TcpProxy() as proxy:
        yield proxy


@pytest.fixture
def tensor_golden(request: pytest.FixtureRequest) -> Snapshots:
    """Call it with tensors to compare them with a stored file, which --update-tensors writes."""
    from asyncio_tensors.testing._snapshots import Snapshots

    updates = None
    if request.config.getoption("update_tensors"):
        run = request.getfixturevalue("tmp_path_factory").getbasetemp()
        updates = (run.parent if hasattr(request.config, "workerinput") else run) / "tensor_golden"
        updates.mkdir(exist_ok=True)
    return Snapshots(partial(request.config.stash[_GOLDEN].use, request.node), updates=updates)
