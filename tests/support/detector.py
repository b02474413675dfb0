"""Finds calls that may block, made by the library on a thread that runs the caller's loop.

It goes by the kind of call, never by how long the call took. The innermost frame that belongs to
the library or to the tests decides whose call it is, so a test's own `np.save` is no fault.
"""

import _thread
import asyncio
import concurrent.futures
import ctypes
import functools
import gc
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

from asyncio_tensors._core.gil import this_thread
from asyncio_tensors._native import Chain, MoveJob, ReadFiles, WriteJob

_MAY_BLOCK = {"block_on", "get_device", "pinned_empty", "Device.empty", "to_torch"}
_MAY_BLOCK |= {"_pause"}  # to hand over the GIL
_OS_NAMES = """
    access chmod fchmod fchown fdatasync fstat fsync ftruncate link listdir lstat mkdir open
    posix_fadvise posix_fallocate pread preadv pwrite pwritev readlink remove rename replace rmdir
    scandir sendfile stat truncate unlink waitpid
"""
_HARMLESS = {threading.Thread.start.__code__, linecache.checkcache.__code__}
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_FILE_METHODS = "read read1 readinto readall peek write flush close"
_SOCKET_METHODS = "recv recv_into recvmsg send sendall sendmsg connect"

_fstat = os.fstat
_watchers = []


def _on_callers_loop():
    if this_thread.library:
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
    if _is_librarys(frame):
        stack = traceback.StackSummary.extract(
            traceback.walk_stack(frame), limit=16, lookup_lines=False
        )
        where = "".join(f"\n    {each.filename}:{each.lineno} in {each.name}" for each in stack)
        _watchers[-1].append(what + where)


def _always(frame, *_):
    return True


def _descriptor_is_on_disk(frame, fd, *_):
    with suppress(OSError):
        return stat.S_ISREG(_fstat(fd).st_mode)
    return False


def _file_is_on_disk(frame, file, *_):
    with suppress(ValueError):  # closed, or over memory
        return _descriptor_is_on_disk(frame, file.fileno())
    return False


def _socket_blocks(frame, sock, *_):
    return sock.getblocking()


def _touches_a_file(frame, job):
    rows, count = job._pieces.rows, job._pieces.count  # each row starts with a descriptor, or -1
    return count and max(rows[:: len(rows) // count]) >= 0


def _is_bare_acquire(frame, *_):
    # `with lock:` guards a few statements; a bare acquire is how a thread waits for another.
    return _package(frame) == "asyncio_tensors"


_SUSPECTS = [
    (os, _OS_NAMES, _always),
    (os, "read readv write writev", _descriptor_is_on_disk),
    (time, "sleep", _always),
    (select, "select", _always),
    (socket, "getaddrinfo", _always),
    (threading.Event, "wait", _always),
    (threading.Condition, "wait", _always),
    (threading.Thread, "join", _always),
    (concurrent.futures.Future, "result", _always),
    *((kind, _FILE_METHODS, _file_is_on_disk) for kind in _FILES),
    (socket.socket, _SOCKET_METHODS, _socket_blocks),
    (MoveJob, "run", _touches_a_file),
    *((kind, "run", _always) for kind in (Chain, ReadFiles, WriteJob)),
    (_thread.LockType, "acquire", _is_bare_acquire),
]


def _checked(function, blocks):
    @functools.wraps(function)
    def call(*args, **options):
        if _watchers and _on_callers_loop():
            frame = sys._getframe().f_back
            if frame is not None and blocks(frame, *args):
                _note(function.__qualname__, frame)
            del frame
        return function(*args, **options)

    return call


def _replace(owner, name, function):
    try:
        setattr(owner, name, function)
    except TypeError:  # a type of C's; a profile hook would see its calls, but slows all others
        gc.get_referents(vars(owner))[0][name] = function
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _audit(event, args):
    if event == "open" and _watchers and not isinstance(args[0], int) and _on_callers_loop():
        _note(f"open({args[0]!r})", sys._getframe().f_back)


@functools.cache
def _install():
    sys.addaudithook(_audit)
    for owner, names, blocks in _SUSPECTS:
        for name in names.split():
            if hasattr(owner, name):
                _replace(owner, name, _checked(getattr(owner, name), blocks))


@contextmanager
def watch():
    """Give a list, to which each fault is added with its stack. An inner watch hides its own."""
    _install()
    _watchers.append(faults := [])
    try:
        yield faults
    finally:
        _watchers.pop()
