"""Opens whatever a path names. These functions block, but never on a peer."""

import errno
import io
import os
import re
import socket
import stat
from functools import partial

from .._core import quote_path
from .._runtime import Proactor
from .base import NoReaderYet, Sink, Source, on_worker, refuse_durable
from .channels import ChannelSink, ChannelSource, PipeChannel, SocketChannel
from .file_objects import LocalFileSink
from .file_sinks import AppendSink, InPlaceSink, ReplacementSink, Writing
from .files import FileStore, expand, open_without_waiting
from .sources import StoreSource

_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(?:dev|proc/self)/fd/(\d+)")


class _PathSource(StoreSource):
    def __init__(self, store: FileStore, path: str, proactor: Proactor) -> None:
        super().__init__(store, proactor, owned=True)
        self._path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self._status = os.fstat(store.file.fileno())
        # The folder is that of the path as given: in a model cache, every file is a link.
        self.beside = partial(_open_in, os.path.dirname(self._path), proactor)

    async def replaced(self) -> bool:
        status = await self.proactor.offload(os.stat, self._path)
        return not os.path.samestat(status, self._status)


async def _open_in(folder: str, proactor: Proactor, name: str) -> Source:
    path = os.path.join(folder, name)
    return await on_worker(partial(_file_source, path, quote_path(path))).open(proactor)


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
            return _PathSource(FileStore(file, label, guard=True), path, proactor)
    except BaseException:
        file.close()
        raise
    return ChannelSource(PipeChannel(file, eager=not stat.S_ISFIFO(mode)), label, proactor)


def _regular_sink(
    path: str, old: os.stat_result | None, label: str, writing: Writing, proactor: Proactor
) -> Sink:
    if writing.append or not writing.atomic:
        return (AppendSink if writing.append else InPlaceSink)(
            path, label, proactor, durable=writing.durable
        )
    return ReplacementSink(path, old, label, proactor, durable=writing.durable)


def path_sink(path: str | bytes, label: str, writing: Writing, proactor: Proactor) -> Sink:
    path = expand(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return _regular_sink(path, None, label, writing, proactor)
    if stat.S_IFMT(old.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFCHR):
        refuse_durable(label, writing.durable)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(old.st_mode):
        return ChannelSink(_socket_channel(fd), label, proactor)
    if stat.S_ISREG(old.st_mode):
        if fd is None:
            return _regular_sink(path, old, label, writing, proactor)
        # Output was redirected to a file: keep its position and its append mode.
        return LocalFileSink(
            io.FileIO(os.dup(fd), "w"), label, proactor, owned=True, durable=writing.durable
        )
    try:
        file = io.FileIO(path, "w", opener=open_without_waiting)
    except OSError as error:
        if error.errno == errno.ENXIO and stat.S_ISFIFO(old.st_mode):
            raise NoReaderYet from None
        raise
    if stat.S_ISBLK(old.st_mode):
        return LocalFileSink(file, label, proactor, owned=True, durable=writing.durable)
    return ChannelSink(PipeChannel(file), label, proactor)
