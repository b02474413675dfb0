"""Finds calls that may block, made by the library on a thread that runs the caller's loop.

It goes by the kind of call, never by how long the call took. The innermost frame that belongs to
the library or to the tests decides whose call it is, so a test's own `np.save` is no fault.
"""

import _thread
import asyncio
import concurrent.futures
import io
import linecache
import os
import select
import socket
import stat
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress

from asyncio_tensors._runtime.homes import on_library_thread

_MAY_BLOCK = {"block_on", "get_device", "pinned_empty", "Device.empty", "to_torch"}
_OS_NAMES = """
    access chmod fchmod fchown fdatasync fstat fsync ftruncate link listdir lstat mkdir open
    posix_fadvise posix_fallocate pread preadv pwrite pwritev readlink remove rename replace rmdir
    scandir sendfile stat truncate unlink waitpid
"""
_FUNCTIONS = {id(getattr(os, name)) for name in _OS_NAMES.split() if hasattr(os, name)}
_FUNCTIONS |= {id(time.sleep), id(select.select), id(socket._socket.getaddrinfo)}
_WAITS = {
    function.__code__
    for function in (
        threading.Event.wait,
        threading.Condition.wait,
        threading.Thread.join,
        concurrent.futures.Future.result,
    )
}
_HARMLESS = {threading.Thread.start.__code__, linecache.checkcache.__code__}
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_FILE_METHODS = {"read", "read1", "readinto", "readall", "peek", "write", "flush", "close"}
_SOCKET_METHODS = {"recv", "recv_into", "recvmsg", "send", "sendall", "sendmsg", "connect"}
_METHODS = _FILE_METHODS | _SOCKET_METHODS | {"acquire"}
_DESCRIPTOR_CALLS = [name for name in ("read", "readv", "write", "writev") if hasattr(os, name)]

_watchers = []


def _on_callers_loop():
    if on_library_thread():
        return False
    with suppress(KeyError, AttributeError, RuntimeError):
        return bool(sys.modules["trio.lowlevel"].current_trio_token())
    return asyncio._get_running_loop() is not None


def _package(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_librarys(frame):
    found = False
    while frame is not None and _package(frame) != "tests":
        code = frame.f_code
        if _package(frame) == "asyncio_tensors":
            if code.co_qualname in _MAY_BLOCK:
                return False
            found = True
        elif code in _HARMLESS or code.co_name == "__del__":
            break
        frame = frame.f_back
    return found


def _note(what, frame):
    if _watchers and _on_callers_loop() and _is_librarys(frame):
        stack = traceback.StackSummary.extract(
            traceback.walk_stack(frame), limit=16, lookup_lines=False
        )
        where = "".join(f"\n    {each.filename}:{each.lineno} in {each.name}" for each in stack)
        _watchers[-1].append(what + where)


def _is_on_disk(fd):
    with suppress(OSError):
        return stat.S_ISREG(os.fstat(fd).st_mode)
    return False


def _method_blocks(owner, name, frame):
    if isinstance(owner, _FILES):
        with suppress(ValueError):  # closed, or over memory
            return _is_on_disk(owner.fileno())
    if isinstance(owner, socket.socket):
        return name in _SOCKET_METHODS and owner.getblocking()
    # `with lock:` guards a few statements; a bare acquire is how a thread waits for another.
    return isinstance(owner, _thread.LockType) and _package(frame) == "asyncio_tensors"


def _profile(frame, event, function):
    if event == "c_call":
        name = function.__name__
        if id(function) in _FUNCTIONS or (
            name in _METHODS and _method_blocks(getattr(function, "__self__", None), name, frame)
        ):
            _note(function.__qualname__, frame)
    elif event == "call" and frame.f_code in _WAITS:
        _note(frame.f_code.co_qualname, frame)


def _audit(event, args):
    if event == "open" and _watchers and not isinstance(args[0], int):
        _note(f"open({args[0]!r})", sys._getframe().f_back)


def _checked(function):
    def call(fd, *args):
        if _on_callers_loop() and _is_on_disk(fd):
            _note(function.__name__, sys._getframe(1))
        return function(fd, *args)

    return call


sys.addaudithook(_audit)


@contextmanager
def watch():
    """Give a list, to which each fault is added with its stack. An inner watch hides its own."""
    faults = []
    profile = sys.getprofile()
    originals = {} if _watchers else {name: getattr(os, name) for name in _DESCRIPTOR_CALLS}
    for name, function in originals.items():
        setattr(os, name, _checked(function))
    _watchers.append(faults)
    sys.setprofile(_profile)
    try:
        yield faults
    finally:
        sys.setprofile(profile)
        _watchers.pop()
        for name, function in originals.items():
            setattr(os, name, function)
