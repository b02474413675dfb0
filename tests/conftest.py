import gc
import importlib.util
import signal

import pytest

import _asyncio_tensors_pytest

from .support.cancelling import Canceller
from .support.certificates import tls  # noqa: F401
from .support.detector import watch
from .support.system import replace_call, replaced, writes_through_os  # noqa: F401

pytest_plugins = ["pytester"]

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(pluginmanager):
    if not pluginmanager.is_registered(_asyncio_tensors_pytest):  # the package is not installed
        pluginmanager.register(_asyncio_tensors_pytest)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Many tests collect garbage, and would each walk all the modules, tests and reports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def loop_is_never_blocked():
    with watch() as faults:
        yield
    if faults:
        report = "\n".join(dict.fromkeys(faults))
        pytest.fail(f"the library blocked the caller's loop:\n{report}", pytrace=False)


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return LOOPS[request.param]


@pytest.fixture
def pool(request):
    """`tensor_pool`, with a small ring."""
    yield from _asyncio_tensors_pytest._watched_pool(request, staging_bytes=4 << 20)


@pytest.fixture
def canceller(request, monkeypatch):
    """For tests marked with `support.cancelling.every_way`."""
    canceller = Canceller(request.param, monkeypatch)
    with replaced("preadv", canceller.system_call), replaced("pwritev", canceller.system_call):
        yield canceller


@pytest.fixture
def patchable_writes():
    """The core writes through `os.pwritev`."""
    with writes_through_os():
        yield
