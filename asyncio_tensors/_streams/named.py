"""Opens whatever a path names. These functions block, but never on a peer."""

import errno
import io
import os
import re
import socket
import stat

from .base import Sink, Source
from .channels import ChannelSink, ChannelSource, PipeChannel, SocketChannel
from .file_objects import LocalFileSink
from .file_store import FileStore
from .paths import expand, open_without_waiting
from .replacement import ReplacementSink
from .sources import StoreSource

_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(?:dev|proc/self)/fd/(\d+)")


class NoReaderYet(Exception):  # noqa: N818
    """The path is a FIFO that nobody has opened for reading."""


def _own_descriptor(path: str) -> int | None:
    match = _DESCRIPTOR.fullmatch(path)
    if match is None:
        return None
    return ("in", "out", "err").index(match[1]) if match[1] else int(match[2])


def _socket_channel(fd: int) -> SocketChannel:
    with socket.socket(fileno=os.dup(fd)) as borrowed:
        return SocketChannel(borrowed)


def path_source(path: str | bytes, label: str) -> Source:
    path = expand(path)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(os.fstat(fd).st_mode):
        return ChannelSource(_socket_channel(fd), label)
    file = io.FileIO(path, opener=open_without_waiting)
    try:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode):
            return StoreSource(FileStore(file, label, guard=True), owned=True)
    except BaseException:
        file.close()
        raise
    return ChannelSource(PipeChannel(file, eager=not stat.S_ISFIFO(mode)), label)


def path_sink(path: str | bytes, label: str, *, durable: bool) -> Sink:
    path = expand(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return ReplacementSink(path, None, label, durable=durable)
    fd = _own_descriptor(path)
    if fd is not None and stat.S_ISSOCK(old.st_mode):
        return ChannelSink(_socket_channel(fd), label)
    if stat.S_ISREG(old.st_mode):
        if fd is None:
            return ReplacementSink(path, old, label, durable=durable)
        # Output was redirected to a file: keep its position and its append mode.
        return LocalFileSink(io.FileIO(os.dup(fd), "w"), label, owned=True)
    try:
        file = io.FileIO(path, "w", opener=open_without_waiting)
    except OSError as error:
        if error.errno == errno.ENXIO and stat.S_ISFIFO(old.st_mode):
            raise NoReaderYet from None
        raise
    if stat.S_ISBLK(old.st_mode):
        return LocalFileSink(file, label, owned=True)
    return ChannelSink(PipeChannel(file), label)
