import socket
import threading

import numpy as np
import pytest

import asyncio_tensors as at

from .children import python
from .detector import watch

pytestmark = pytest.mark.anyio

FAULTS = [
    "os.stat(path)",
    "pathlib.Path(path).exists()",
    "io.FileIO(path).close()",
    "np.load(path)",
    "file.read(1)",
    "os.read(file.fileno(), 1)",
    "time.sleep(0)",
    "thread.join()",
    "event.wait()",
    "threading.Lock().acquire()",
    "peer.send(b'x')",
]
IMPORTS = "import io, os, pathlib, threading, time\nimport numpy as np\n"


@pytest.fixture
def things(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(3))
    event = threading.Event()
    thread = threading.Thread(target=event.set)
    thread.start()
    thread.join()
    peer, other = socket.socketpair()
    with open(path, "rb") as file, peer, other:
        yield {"path": path, "file": file, "thread": thread, "event": event, "peer": peer}


def faults_of(statement, module, things):
    with watch() as faults:
        exec(IMPORTS + statement, {"__name__": module, **things})
    return faults


@pytest.mark.parametrize("statement", FAULTS)
async def test_a_blocking_call_is_a_fault_only_if_the_library_makes_it(statement, things):
    assert faults_of(statement, "asyncio_tensors.imaginary", things)
    assert not faults_of(statement, __name__, things)


def test_without_a_loop_nothing_is_a_fault(things):
    assert not faults_of("; ".join(FAULTS), "asyncio_tensors.imaginary", things)


async def test_the_pool_and_the_blocking_calls_are_exempt(things):
    with watch() as faults:
        await at.load(things["path"])
        at.sync.load(things["path"])
    assert not faults


def test_a_fault_fails_the_test(tmp_path):
    (tmp_path / "test_inline.py").write_text(
        """
import asyncio
import numpy as np
import asyncio_tensors as at
from asyncio_tensors._runtime.workers import Job, Workers

def run_inline(self, function, *args):
    job = Job(function, args)
    job.run()
    return job

def test_inline(tmp_path, monkeypatch):
    monkeypatch.setattr(Workers, "submit", run_inline)
    np.save(tmp_path / "a.npy", np.arange(3))
    asyncio.run(at.load_dict(tmp_path / "a.npy"))
"""
    )
    options = ["-p", "tests.conftest", "--disable-plugin-autoload", "--tb=line", "test_inline.py"]
    result = python("-m", "pytest", *options, cwd=tmp_path, text=True)
    assert result.returncode == 1
    assert "the library blocked the caller's loop" in result.stdout
