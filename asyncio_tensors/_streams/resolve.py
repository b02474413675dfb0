"""Decides what kind of source or target the caller has given, without touching it."""

import asyncio
import inspect
import io
import os
import re
import socket
import sys
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import anyio

from .._core.buffers import byte_view
from .._core.text import quote
from .._runtime.proactor import Proactor
from . import remote
from .base import INLINE_BYTES, Sink, Source
from .channels import ChannelSink, ChannelSource, SocketChannel
from .file_objects import ForeignSink, ForeignSource, file_sink, file_source
from .file_sinks import SyncedSink, Writing
from .file_store import FileStore
from .named import FOLDER_ENTRIES, path_sink, path_source
from .opener import Opener, at_once, on_worker
from .remote import Access
from .seekable import SeekableStream
from .sinks import PieceSink, StoreSink, WritableSink
from .sources import PieceSource, RangeReadableSource, ReadableSource, StoreSource
from .stores import MemoryStore

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_NO_ACCESS = Access()
_REPLACE = Writing()
_FILE_SUFFIX = re.compile(r"\.(np[yz]|safetensors|json|h5|hdf5?|bin)$", re.IGNORECASE)
_PULL_BYTES = 4 * INLINE_BYTES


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
    return quote(name, 4096) if name else f"<{type(given).__name__}>"


def _is_async(given: object, method: str) -> bool:
    return inspect.iscoroutinefunction(getattr(given, method, None))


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


def _puller(given: Any) -> Callable[[int], Awaitable[Any]] | None:
    for method in ("receive", "receive_some", "read", "recv"):
        if _is_async(given, method) and _takes_a_size(call := getattr(given, method)):
            return partial(_pull, call)
    if isinstance(given, AsyncIterable):
        return partial(_next_piece, aiter(given))
    return None


def _takes_a_size(method: Callable[..., object]) -> bool:
    return bool(inspect.signature(method).parameters)


async def _pull(call: Callable[[int], Awaitable[Any]], size: int) -> Any:
    try:
        return await call(min(size, _PULL_BYTES)) or None
    except anyio.EndOfStream:
        return None


async def _next_piece(pieces: Any, size: int) -> Any:
    try:
        piece = await anext(pieces)
    except StopAsyncIteration:
        return None
    if piece is None:
        raise TypeError(f"{_label(pieces)} gave None, not bytes")
    return piece


async def _open_url(url: str, access: Access, proactor: Proactor) -> Source:
    try:
        source = await remote.open_url(url, access, proactor)
    except (IsADirectoryError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and _FILE_SUFFIX.search(remote.file_name(url)):
            raise
        for name in FOLDER_ENTRIES:  # it may be a checkpoint's folder
            inside = remote.child(url, name)
            with suppress(FileNotFoundError, PermissionError):
                return _located(await remote.open_url(inside, access, proactor), inside, access)
        raise
    return _located(source, url, access)


def _located(source: Source, url: str, access: Access) -> Source:
    source.beside = lambda name, proactor: remote.open_url(
        remote.sibling(url, name), access, proactor
    )
    return source


def resolve_source(given: Any, access: Access = _NO_ACCESS) -> Opener[Source]:
    if isinstance(given, Opener):
        return given
    path = local_path(given)
    if path is not None:
        name = os.fsdecode(path)
        return on_worker(partial(path_source, path, quote(name, 4096)), name=name)
    if isinstance(given, str):
        return Opener(partial(_open_url, given, access), name=remote.file_name(given))
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "source")
    label = _label(given)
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
            return at_once(lambda: ChannelSource(SocketChannel(given), label))
        return at_once(partial(ForeignSource, given.recv, label))
    # An async file fills a buffer on a thread that outlives cancellation, so it is never lent one.
    if _is_async(given, "readinto") and not (_is_async(given, "read") and hasattr(given, "fileno")):
        return at_once(partial(ReadableSource, given, label), tied=True)
    if _is_async(given, "read_ranges"):
        return at_once(partial(RangeReadableSource, given, label), tied=True)
    if (pull := _puller(given)) is not None:
        return at_once(partial(PieceSource, pull, label), tied=True)
    if hasattr(given, "read") or hasattr(given, "readinto"):
        return on_worker(partial(file_source, given, label))
    raise _refuse(given, "source")


async def _write_and_drain(writer: asyncio.StreamWriter, piece: bytes) -> None:
    writer.write(piece)
    await writer.drain()


def _takes_many(method: Callable[..., object]) -> bool:
    """True for `write(*buffers)`, and false for a wrapper's `write(*args, **kwargs)`."""
    kinds = {parameter.kind for parameter in inspect.signature(method).parameters.values()}
    return inspect.Parameter.VAR_POSITIONAL in kinds and inspect.Parameter.VAR_KEYWORD not in kinds


def resolve_target(
    given: Any, access: Access = _NO_ACCESS, writing: Writing = _REPLACE
) -> Opener[Sink]:
    if isinstance(given, Opener):
        return given
    path = local_path(given)
    if path is not None:
        name = os.fsdecode(path)
        make = partial(path_sink, path, quote(name, 4096), writing)
        return on_worker(make, name=name)
    if writing.append:
        raise io.UnsupportedOperation(
            "append=True needs a local path; a stream is written where it is"
        )
    if isinstance(given, str):
        return Opener(partial(remote.create_url, given, access), name=remote.file_name(given))
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "target")
    label = _label(given)
    if _is_ours(given, "write"):
        leave_at = partial(setattr, given, "_position")
        store = given._usable()
        kind = SyncedSink if writing.durable and isinstance(store, FileStore) else StoreSink
        return at_once(partial(kind, store, given.tell(), leave_at), name=store.name)
    if (view := _buffer(given)) is not None:
        return at_once(partial(StoreSink, MemoryStore(view, label), owned=True))
    if isinstance(given, socket.socket):
        if _is_plain_socket(given):
            return at_once(lambda: ChannelSink(SocketChannel(given), label))
        return at_once(partial(ForeignSink, SimpleNamespace(write=given.send), label))
    if isinstance(given, asyncio.StreamWriter):
        return at_once(partial(PieceSink, partial(_write_and_drain, given), label), tied=True)
    if _is_async(given, "write") and _takes_many(given.write):
        return at_once(partial(WritableSink, given, label), tied=True)
    for method in ("send_all", "send", "write"):
        if _is_async(given, method):
            push = getattr(given, method)
            flush = given.flush if _is_async(given, "flush") else None
            return at_once(
                partial(PieceSink, push, label, flush), tied=True, name=_file_name(given)
            )
    if hasattr(given, "write"):
        return on_worker(
            partial(file_sink, given, label, durable=writing.durable), name=_file_name(given)
        )
    raise _refuse(given, "target")
