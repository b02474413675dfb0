"""The guard against SIGBUS, beside the handlers that others install."""

import signal
import textwrap

import pytest

from ..support.children import PRELUDE, python

SETUP = """
import ctypes, faulthandler, mmap, resource, signal
from asyncio_tensors._native import Gather, RowColumn, RowFile, RowFiles, RowOrder, RowTarget
from tests.support.system import replaced

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file = open(sys.argv[1], "w+b")

def gather(files, mmap):
    targets = [RowTarget(RowColumn(8, [(0, 1, 0, 1 << 17, 8)]), [np.empty((1, 8), "u1")])]
    Gather(files, RowOrder(1, 1, [0]), targets, lambda: None, mmap=mmap).run()

def whole():
    file.truncate(1 << 18)
    return RowFiles([RowFile(file.fileno(), 1 << 18)], lambda _, how: EOFError(how))

def guarded_fault():
    gather(files := whole(), True)
    file.truncate(0)
    try:
        gather(files, True)
    except EOFError:
        print("survived", flush=True)

def foreign_fault():
    file.truncate(1 << 18)
    memory = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    memory[1 << 17]

def kill():
    os.kill(os.getpid(), signal.SIGBUS)

def inside_a_guard(action):
    with replaced("preadv", lambda real, *arguments: action() or real(*arguments)):
        gather(whole(), False)
"""
GO_ON = "print('went on')"
ORDERS = {
    "alone": "guarded_fault()",
    "faulthandler first": "faulthandler.enable(); guarded_fault()",
    "faulthandler last": "guarded_fault(); faulthandler.enable()",
    "faulthandler between": "guarded_fault(); faulthandler.enable(); guarded_fault()",
    "faulthandler gone": "faulthandler.enable(); guarded_fault(); faulthandler.disable()",
    "faulthandler between, and gone": (
        "guarded_fault(); faulthandler.enable(); guarded_fault(); faulthandler.disable()"
    ),
}


def run(tmp_path, *lines):
    script = PRELUDE + SETUP + "\n".join(map(textwrap.dedent, lines))
    return python("-c", script, tmp_path / "file", text=True)


def test_a_guarded_fault_is_an_error_whatever_was_installed_since(tmp_path):
    steps = [*ORDERS.values(), "signal.signal(signal.SIGBUS, signal.SIG_DFL)"]
    result = run(tmp_path, *(f"{step}; guarded_fault(); faulthandler.disable()" for step in steps))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == ["survived"] * 15


@pytest.mark.parametrize("end", ["foreign_fault()", "kill()"])
@pytest.mark.parametrize("order", ORDERS)
def test_any_other_sigbus_ends_the_process(tmp_path, order, end):
    result = run(tmp_path, ORDERS[order], end, GO_ON)
    assert result.returncode == -signal.SIGBUS
    assert set(result.stdout.splitlines()) == {"survived"}
    enabled = "enable" in ORDERS[order] and "disable" not in ORDERS[order]
    assert result.stderr.count("Fatal Python error: Bus error") == enabled


def test_a_signal_that_is_sent_to_a_guarded_thread_is_no_fault(tmp_path):
    result = run(tmp_path, "inside_a_guard(kill)", GO_ON)
    assert (result.returncode, result.stdout) == (-signal.SIGBUS, "")


def test_a_programs_own_handler_still_gets_its_signals(tmp_path):
    handle = "signal.signal(signal.SIGBUS, lambda *_: print('handled'))"
    result = run(tmp_path, handle, "guarded_fault(); kill(); kill(); guarded_fault()")
    assert result.stdout.split() == ["survived", "handled", "handled", "survived"]
