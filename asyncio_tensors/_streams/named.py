"""Opens whatever a path names. These functions block, but never on a peer."""

import errno
import io
import os
import re
import socket
import stat
from functools import partial

from .._core.text import listing, quote_path
from .._runtime.proactor import Proactor
from .._runtime.tasks import join
from .base import Sink, Source, refuse_durable
from .channels import ChannelSink, ChannelSource, PipeChannel, SocketChannel
from .file_sinks import AppendSink, InPlaceSink, ReplacementSink, Writing
from .file_store import FileStore
from .object_sinks import LocalFileSink
from .opener import NoReaderYet, on_worker
from .paths import expand, open_without_waiting
from .sources import StoreSource

_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(?:dev|proc/self)/fd/(\d+)")
_SHARD = re.compile(r"-of-\d+")
_INDEX_BYTES = 100_000_000

FOLDER_ENTRIES = ("model.safetensors.index.json", "model.safetensors")
"""What a checkpoint's folder is read through, in order of preference."""


class _PathSource(StoreSource):
    def __init__(self, store: FileStore, path: str) -> None:
        super().__init__(store, owned=True)
        self._path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self._status = os.fstat(store.file.fileno())
        # The folder is that of the path as given: in a model cache, every file is a link.
        self.beside = partial(_open_in, os.path.dirname(self._path))

    async def replaced(self) -> bool:
        status = await join(self.proactor.workers.submit(os.stat, self._path))
        return not os.path.samestat(status, self._status)


async def _open_in(folder: str, name: str, proactor: Proactor) -> Source:
    path = os.path.join(folder, name)
    return await on_worker(partial(_file_source, path, quote_path(path))).open(proactor)


def _lists(index: str, name: str) -> bool:
    with open(index, "rb", opener=open_without_waiting) as file:
        return (
            re.search(rb'["/]%b"' % re.escape(name.encode()), file.read(_INDEX_BYTES)) is not None
        )


def _entry_of(folder: str) -> str:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    index, single = FOLDER_ENTRIES
    # Saving one file leaves an earlier checkpoint's index in place.
    if index in names and single in names and not _lists(os.path.join(folder, index), single):
        return os.path.join(folder, single)
    for usual in FOLDER_ENTRIES:
        found = [name for name in names if name.lower().endswith(usual.removeprefix("model"))]
        if usual in found or (len(found) == 1 and not _SHARD.search(found[0])):
            return os.path.join(folder, usual if usual in found else found[0])
        if found:
            break
    what = "it has no safetensors checkpoint"
    if found and all(_SHARD.search(name) for name in found):
        what = f"it has the shards {listing(found)}, but not their index"
    elif found:
        what = f"give one of {listing(found)}"
    raise IsADirectoryError(errno.EISDIR, f"Is a directory; {what}", folder)


def _own_descriptor(path: str) -> int | None:
    match = _DESCRIPTOR.fullmatch(path)
    if match is None:
        return None
    return ("in", "out", "err").index(match[1]) if match[1] else int(match[2])


def _socket_channel(fd: int) -> SocketChannel:
    with socket.socket(fileno=os.dup(fd)) as borrowed:
        return SocketChannel.duplicate(borrowed)


def path_source(path: str | bytes, label: str) -> Source:
    path = expand(path)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(os.fstat(fd).st_mode):
        return ChannelSource(_socket_channel(fd), label)
    try:
        return _file_source(path, label)
    except (IsADirectoryError, PermissionError):  # the second is what Windows says
        if not os.path.isdir(path):
            raise
    path = _entry_of(path)
    return _file_source(path, quote_path(path))


def _file_source(path: str, label: str) -> Source:
    file = io.FileIO(path, opener=open_without_waiting)
    try:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode):
            return _PathSource(FileStore(file, label, guard=True), path)
    except BaseException:
        file.close()
        raise
    return ChannelSource(PipeChannel(file, eager=not stat.S_ISFIFO(mode)), label)


def _regular_sink(path: str, old: os.stat_result | None, label: str, writing: Writing) -> Sink:
    if writing.append or not writing.atomic:
        return (AppendSink if writing.append else InPlaceSink)(path, label, durable=writing.durable)
    return ReplacementSink(path, old, label, durable=writing.durable)


def path_sink(path: str | bytes, label: str, writing: Writing) -> Sink:
    path = expand(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return _regular_sink(path, None, label, writing)
    if stat.S_IFMT(old.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFCHR):
        refuse_durable(label, writing.durable)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(old.st_mode):
        return ChannelSink(_socket_channel(fd), label)
    if stat.S_ISREG(old.st_mode):
        if fd is None:
            return _regular_sink(path, old, label, writing)
        # Output was redirected to a file: keep its position and its append mode.
        return LocalFileSink(io.FileIO(os.dup(fd), "w"), label, owned=True, durable=writing.durable)
    try:
        file = io.FileIO(path, "w", opener=open_without_waiting)
    except OSError as error:
        if error.errno == errno.ENXIO and stat.S_ISFIFO(old.st_mode):
            raise NoReaderYet from None
        raise
    if stat.S_ISBLK(old.st_mode):
        return LocalFileSink(file, label, owned=True, durable=writing.durable)
    return ChannelSink(PipeChannel(file), label)
