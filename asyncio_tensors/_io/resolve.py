"""Decides what kind of source or target the caller has given, and how to open it.

The functions that open a path block, but never on a peer.
"""

import errno
import io
import operator
import os
import re
import socket
import stat
import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from .._core import byte_view, quote_path, view_of
from .._runtime import Place, Proactor, wait_detached
from .async_objects import async_sink, async_source
from .base import (
    INLINE_BYTES,
    Endpoint,
    NoReaderYet,
    Opener,
    Sink,
    Source,
    at_once,
    on_worker,
    refuse_durable,
)
from .channels import Channel, ChannelSink, ChannelSource, PipeChannel, SocketChannel
from .file_objects import (
    ForeignSource,
    LocalFileSink,
    blocking_form,
    file_sink,
    file_source,
    foreign_sink,
)
from .file_sinks import AppendSink, InPlaceSink, ReplacementSink, SyncedSink, Writing
from .files import FileSource, expand, open_without_waiting, refuse_url
from .local import LocalSource, MemorySource
from .remote import create_url, open_url
from .remote.hub import cached_path
from .remote.urls import (
    HUB,
    Access,
    RemoteOptions,
    sibling_url,
    url_file_name,
    url_label,
    url_scheme,
)
from .seekable import SeekableStream
from .sinks import LocalSink

_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(?:dev|proc/self)/fd/(\d+)")


_VERSION = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns")


class _PathSource(FileSource):
    status: os.stat_result
    path: str

    def __init__(self, file: io.FileIO, label: str, path: str, proactor: Proactor) -> None:
        super().__init__(file, label, guard=True)
        self.on(proactor)
        self.path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self.name = os.path.basename(path)
        self.status = os.fstat(file.fileno())
        # The folder is that of the path as given: in a model cache, every file is a link.
        self.beside = partial(_open_in, os.path.dirname(self.path), proactor)

    def is_same(self, other: Source) -> bool:
        return other.status is not None and _VERSION(other.status) == _VERSION(self.status)

    async def replaced(self) -> bool:
        try:
            status = await self.proactor.offload(os.stat, self.path)
        except FileNotFoundError:
            return True
        return not os.path.samestat(status, self.status)


async def _open_in(folder: str, proactor: Proactor, name: str) -> Source:
    path = os.path.join(folder, name)
    return await on_worker(partial(_file_source, path, quote_path(path))).open(proactor)


async def open_hub_copy(url: str, access: Access, proactor: Proactor) -> Source | None:
    """For an hf:// URL, the file in Hugging Face's own cache, if that has it."""
    if url_scheme(url) != HUB:
        return None
    path = await wait_detached(proactor.waiters.submit(cached_path, url, RemoteOptions.of(access)))
    if path is None:
        return None
    source = await on_worker(partial(_file_source, path, url_label(url))).open(proactor)
    source.beside = lambda name: open_remote(sibling_url(url, name), access, proactor)
    return source


async def open_remote(url: str, access: Access, proactor: Proactor) -> Source:
    """As `open_url`, but a local copy will do."""
    source = await open_hub_copy(url, access, proactor) or await open_url(url, access, proactor)
    source.beside = lambda name: open_remote(sibling_url(url, name), access, proactor)
    return source


def _own_descriptor(path: str) -> int | None:
    match = _DESCRIPTOR.fullmatch(path)
    if match is None:
        return None
    return ("in", "out", "err").index(match[1]) if match[1] else int(match[2])


def _socket_channel(fd: int) -> SocketChannel:
    with socket.socket(fileno=os.dup(fd)) as borrowed:
        return SocketChannel.duplicate(borrowed)


def path_source(path: str | bytes, label: str, proactor: Proactor) -> Source:
    path = expand(path)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(os.fstat(fd).st_mode):
        return ChannelSource(_socket_channel(fd), label, proactor)
    return _file_source(path, label, proactor)


def _file_source(path: str, label: str, proactor: Proactor) -> Source:
    file = io.FileIO(path, opener=open_without_waiting)
    try:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode):
            return _PathSource(file, label, path, proactor)
    except BaseException:
        file.close()
        raise
    return ChannelSource(PipeChannel(file, eager=not stat.S_ISFIFO(mode)), label, proactor)


def _regular_sink(path: str, label: str, writing: Writing, proactor: Proactor) -> Sink:
    kind = AppendSink if writing.append else ReplacementSink if writing.atomic else InPlaceSink
    return kind(path, label, proactor, writing)


def path_sink(path: str | bytes, label: str, writing: Writing, proactor: Proactor) -> Sink:
    path = expand(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return _regular_sink(path, label, writing, proactor)
    if stat.S_IFMT(old.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFCHR):
        refuse_durable(label, writing.durable)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(old.st_mode):
        return ChannelSink(_socket_channel(fd), label, proactor)
    if stat.S_ISREG(old.st_mode):
        if fd is None:
            return _regular_sink(path, label, writing, proactor)
        # Output was redirected to a file: keep its position and its append mode.
        return LocalFileSink(
            io.FileIO(os.dup(fd), "w"), label, proactor, owned=True, durable=bool(writing.durable)
        )
    try:
        file = io.FileIO(path, "w", opener=open_without_waiting)
    except OSError as error:
        if error.errno == errno.ENXIO and stat.S_ISFIFO(old.st_mode):
            raise NoReaderYet from None
        raise
    if stat.S_ISBLK(old.st_mode):
        return LocalFileSink(file, label, proactor, owned=True, durable=bool(writing.durable))
    return ChannelSink(PipeChannel(file), label, proactor)


E = TypeVar("E", bound=Endpoint)

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_FILE_URL = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE | re.DOTALL)
_NO_ACCESS = Access()
_REPLACE = Writing()


def local_path(given: object) -> str | bytes | None:
    """The path that `given` is, or that its `file://` URL names, or None."""
    if isinstance(given, str) and "://" in given and _URL.match(given):
        local = _FILE_URL.fullmatch(given)
        return local and os.fsdecode(unquote_to_bytes(os.fsencode(local[1])))
    if not isinstance(given, str) and not hasattr(given, "__fspath__"):
        return None
    path: str | bytes = os.fspath(given)
    refuse_url(path)
    return path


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
        view_of(given)
    except TypeError:
        return None
    return byte_view(given)


def _is_plain_socket(given: socket.socket) -> bool:
    """False where only the socket's own blocking methods will do, as with TLS."""
    if given.type != socket.SOCK_STREAM:
        raise TypeError(f"expected a stream socket, not {given.type!r}")
    return not ("ssl" in sys.modules and isinstance(given, sys.modules["ssl"].SSLSocket))


def _over_socket(
    kind: Callable[[Channel, str, Proactor], E], given: socket.socket, label: str
) -> Opener[E]:
    return at_once(lambda near: kind(SocketChannel.duplicate(given), label, near), Place.POOL_LOOP)


def _refuse(given: object, role: str) -> Exception:
    if isinstance(given, io.TextIOBase):
        return TypeError(f"{_label(given)} is open in text mode; tensors need a binary file")
    return TypeError(
        f"a {role} is a path, a URL, a buffer, a binary file, a socket or a byte stream, "
        f"not {type(given).__name__}"
    )


def resolve_source(given: Any) -> Opener[Source]:
    """The opener of any source but a path or a URL."""
    label, given = _label(given), blocking_form(given)
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "source")
    if _is_ours(given, "readinto"):
        content, start = given._usable(reading=True), given.tell()

        def lend(proactor: Proactor) -> Source:
            source: LocalSource = copy(content)
            source.borrowed = True
            if isinstance(source, FileSource):
                source.guard(os.fstat(source.file.fileno()))
            return source.on(proactor, start, partial(setattr, given, "_position"))

        if isinstance(content, FileSource):
            return on_worker(lend)
        return at_once(lend, Place.LANE, small=content.is_quick(content.size - start, 1))
    if (view := _buffer(given)) is not None:
        return at_once(MemorySource(view, label).on, Place.LANE, small=len(view) <= INLINE_BYTES)
    if isinstance(given, socket.socket):
        if _is_plain_socket(given):
            return _over_socket(ChannelSource, given, label)
        return at_once(partial(ForeignSource, given.recv, label), Place.POOL_LOOP)
    if (make := async_source(given, label)) is not None:
        return at_once(make, Place.CALLER_LOOP)
    if hasattr(given, "read") or hasattr(given, "readinto"):
        return on_worker(partial(file_source, given, label))
    raise _refuse(given, "source")


def _diskless_target(given: Any, label: str, name: str) -> Opener[Sink] | None:
    if (view := _buffer(given)) is not None:
        return at_once(partial(LocalSink, MemorySource(view, label)), Place.LANE)
    if isinstance(given, socket.socket):
        if _is_plain_socket(given):
            return _over_socket(ChannelSink, given, label)
        return at_once(
            partial(foreign_sink, SimpleNamespace(write=given.send), label), Place.POOL_LOOP
        )
    make = async_sink(given, label)
    return None if make is None else at_once(make, Place.CALLER_LOOP, name=name)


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
        return Opener(
            partial(create_url, given, access), Place.POOL_LOOP, name=url_file_name(given)
        )
    label, name, given = _label(given), _file_name(given), blocking_form(given)
    if isinstance(given, io.TextIOBase):
        raise _refuse(given, "target")
    if _is_ours(given, "write"):
        target, leave_at = given._usable(), partial(setattr, given, "_position")
        refuse_durable(label, writing.durable and not isinstance(target, FileSource))
        kind = SyncedSink if writing.durable else LocalSink
        return at_once(
            partial(kind, target, start=given.tell(), leave_at=leave_at),
            Place.LANE,
            name=given._name,
        )
    if (opener := _diskless_target(given, label, name)) is not None:
        refuse_durable(label, writing.durable)
        return opener
    if hasattr(given, "write"):
        return on_worker(partial(file_sink, given, label, durable=bool(writing.durable)), name=name)
    raise _refuse(given, "target")
