"""Decides what kind of source or target the caller has given, without touching it."""

import io
import os
import re
import socket
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

from .._core.buffers import byte_view
from .._core.text import quote_path
from . import remote
from .async_objects import async_sink, async_source
from .base import INLINE_BYTES, Sink, Source, refuse_durable
from .channels import ChannelSink, ChannelSource, SocketChannel
from .file_objects import blocking_form
from .file_sinks import SyncedSink, Writing
from .file_store import FileStore
from .located import url_source
from .named import path_sink, path_source
from .object_sinks import ForeignSink, file_sink
from .object_sources import ForeignSource, file_source
from .opener import Opener, at_once, on_worker
from .remote import Access
from .seekable import SeekableStream
from .sinks import StoreSink
from .sources import StoreSource
from .stores import MemoryStore

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_NO_ACCESS = Access()
_REPLACE = Writing()


def local_path(given: object) -> str | bytes | None:
    """The path that `given` is, or None."""
    if isinstance(given, str):
        return None if "://" in given and _URL.match(given) else given
    return os.fspath(given) if hasattr(given, "__fspath__") else None


def _file_name(given: object) -> str:
    name = getattr(given, "name", None)
    return os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ""


def _label(given: object) -> str:
    name = _file_name(given)
    return quote_path(name) if name else f"<{type(given).__name__}>"


def _is_ours(given: object, method: str) -> bool:
    return getattr(type(given), method, None) is getattr(SeekableStream, method)


def _buffer(given: Any) -> memoryview | None:
    try:
        memoryview(given)
    except TypeError:
        return None
    return byte_view(given)


def _is_plain_socket(given: socket.socket) -> bool:
    """False where only the socket's own blocking methods will do, as with TLS."""
    if given.type != socket.SOCK_STREAM:
        raise TypeError(f"expected a stream socket, not {given.type!r}")
    tls = "ssl" in sys.modules and isinstance(given, sys.modules["ssl"].SSLSocket)
    return not tls and hasattr(socket, "MSG_DONTWAIT")


def _refuse(given: object, role: str) -> Exception:
    if isinstance(given, io.TextIOBase):
        return TypeError(f"{_label(given)} is open in text mode; tensors need a binary file")
    return TypeError(
        f"a {role} is a path, a URL, a buffer, a binary file, a socket or a byte stream, "
        f"not {type(given).__name__}"
    )


def resolve_source(given: Any, access: Access = _NO_ACCESS) -> Opener[Source]:
    if isinstance(given, Opener):
        return given
    path = local_path(given)
    if path is not None:
        name = os.fsdecode(path)
        return on_worker(partial(path_source, path, quote_path(name)), name=name)
    if isinstance(given, str):
        return Opener(partial(url_source, given, access), name=remote.file_name(given))
    label, given = _label(given), blocking_form(given)
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "source")
    if _is_ours(given, "readinto"):
        store, start = given._usable(reading=True), given.tell()
        small = store.is_quick(store.size - start, 1)
        leave_at = partial(setattr, given, "_position")
        return at_once(partial(StoreSource, store, start, leave_at), small=small)
    if (view := _buffer(given)) is not None:
        small = len(view) <= INLINE_BYTES
        return at_once(partial(StoreSource, MemoryStore(view, label), owned=True), small=small)
    if isinstance(given, socket.socket):
        if _is_plain_socket(given):
            return at_once(lambda: ChannelSource(SocketChannel.duplicate(given), label))
        return at_once(partial(ForeignSource, given.recv, label))
    if (make := async_source(given, label)) is not None:
        return at_once(make, tied=True)
    if hasattr(given, "read") or hasattr(given, "readinto"):
        return on_worker(partial(file_source, given, label))
    raise _refuse(given, "source")


def _diskless_target(given: Any, label: str, name: str) -> Opener[Sink] | None:
    if (view := _buffer(given)) is not None:
        return at_once(partial(StoreSink, MemoryStore(view, label), owned=True))
    if isinstance(given, socket.socket):
        if _is_plain_socket(given):
            return at_once(lambda: ChannelSink(SocketChannel.duplicate(given), label))
        return at_once(partial(ForeignSink, SimpleNamespace(write=given.send), label))
    make = async_sink(given, label)
    return None if make is None else at_once(make, tied=True, name=name)


def resolve_target(
    given: Any, access: Access = _NO_ACCESS, writing: Writing = _REPLACE
) -> Opener[Sink]:
    if isinstance(given, Opener):
        return given
    path = local_path(given)
    if path is not None:
        name = os.fsdecode(path)
        make = partial(path_sink, path, quote_path(name), writing)
        return on_worker(make, name=name)
    if writing.append:
        raise io.UnsupportedOperation(
            "append=True needs a local path; a stream is written where it is"
        )
    if isinstance(given, str):
        return Opener(partial(remote.create_url, given, access), name=remote.file_name(given))
    label, name, given = _label(given), _file_name(given), blocking_form(given)
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "target")
    if _is_ours(given, "write"):
        store, leave_at = given._usable(), partial(setattr, given, "_position")
        refuse_durable(label, writing.durable and not isinstance(store, FileStore))
        kind = SyncedSink if writing.durable else StoreSink
        return at_once(partial(kind, store, given.tell(), leave_at), name=store.name)
    if (opener := _diskless_target(given, label, name)) is not None:
        refuse_durable(label, writing.durable)
        return opener
    if hasattr(given, "write"):
        return on_worker(partial(file_sink, given, label, durable=writing.durable), name=name)
    raise _refuse(given, "target")
