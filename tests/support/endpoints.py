"""Every kind of source and target, behind one interface."""

# ruff: noqa: SIM115  (an exit stack or a thread closes each file)

import asyncio
import gzip
import io
import mmap
import os
import socket
import tempfile
import threading
from collections import deque
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from itertools import pairwise

import anyio
import anyio.abc
import numpy as np

import asyncio_tensors as at

from .peers import Drain, Ranged

WHOLE = ["path", "str", "bytes", "bytearray", "ndarray", "mmap", "RangeReadable"]
SEEKABLE = ["BytesIO", "file", "raw file", "MemoryStream", "VectoredStream", "FileStream"]
SEQUENTIAL = [
    *("gzip", "foreign", "pipe", "raw pipe", "socket", "makefile"),
    *("anyio stream", "anyio file", "Readable"),
]
SOURCES = [*WHOLE, *SEEKABLE, *SEQUENTIAL, "fifo", "iterable", "channel"]
TARGETS = [
    *("path", "bytearray", "BytesIO", "file", "raw file", "temporary file", "gzip", "foreign"),
    *("pipe", "fifo", "socket", "makefile", "anyio stream", "anyio file", "Writable"),
    *("MemoryStream", "VectoredStream", "FileStream"),
]


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def cut_anywhere(data, rng):
    """Half of the cuts fall near the start, where a header is."""
    near = rng.integers(min(len(data), 200) + 1, size=rng.integers(12))
    edges = sorted({0, len(data), *near, *rng.integers(len(data) + 1, size=rng.integers(12))})
    return [data[start:stop] for start, stop in pairwise(edges)]


async def _generate(pieces):
    for piece in pieces:
        yield piece


class iterate:  # noqa: N801
    """Unlike a generator, which trio warns of, it may be left half read."""

    def __init__(self, pieces):
        self._pieces = deque(pieces)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._pieces:
            raise StopAsyncIteration
        return self._pieces.popleft()


class _Pieces:
    def __init__(self, pieces):
        self._pieces = deque(pieces)

    def _next(self, size):
        piece = self._pieces.popleft() if self._pieces else b""
        if len(piece) > size:
            self._pieces.appendleft(piece[size:])
        return piece[:size]


class ForeignReader(_Pieces):
    def read(self, size):
        return self._next(size)


class PieceReadable(_Pieces):
    async def readinto(self, buffer):
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)


class PieceStream(_Pieces, anyio.abc.ByteReceiveStream):
    async def receive(self, max_bytes=65536):
        if piece := self._next(max_bytes):
            return piece
        raise anyio.EndOfStream

    async def aclose(self):
        raise AssertionError("the caller's stream was closed")


class ShortWriter(io.RawIOBase):
    def __init__(self, step):
        self.data = bytearray()
        self._step = step

    def write(self, data):
        self.data += data[: self._step]
        return min(len(data), self._step)


def _beside(stack, function):
    """Run `function` on a thread that is joined after what `stack` is given later is closed."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    stack.callback(thread.join)


def _send(open_file, pieces):
    with suppress(ConnectionError), open_file() as file:
        for piece in pieces:
            file.write(piece)
            file.flush()


def _file_of(sock, mode):
    with sock:
        return sock.makefile(mode)


@asynccontextmanager
async def source_of(kind, pieces, folder):
    """A source that gives `pieces`, one at a time if it is of a kind that can."""
    data = b"".join(pieces)
    path = folder / f"source-{os.urandom(4).hex()}"
    async with AsyncExitStack() as stack:
        keep = stack.enter_context
        if kind == "fifo":
            os.mkfifo(path)
        else:
            path.write_bytes(gzip.compress(data, 0) if kind == "gzip" else data)
        stack.callback(path.unlink)
        match kind:
            case "path" | "str":
                yield path if kind == "path" else str(path)
            case "bytes":
                yield data
            case "bytearray":
                yield bytearray(data)
            case "ndarray":
                yield np.frombuffer(data, np.uint8)
            case "mmap":
                yield (
                    mmap.mmap(keep(open(path)).fileno(), 0, access=mmap.ACCESS_READ)
                    if data
                    else b""
                )
            case "RangeReadable":
                yield Ranged(data)
            case "BytesIO":
                yield io.BytesIO(data)
            case "file" | "raw file":
                yield keep(open(path, "rb", buffering=-1 if kind == "file" else 0))
            case "MemoryStream":
                yield at.MemoryStream(data)
            case "VectoredStream":
                yield at.VectoredStream(pieces)
            case "FileStream":
                yield await stack.enter_async_context(await at.FileStream.open(path))
            case "gzip":
                yield keep(gzip.open(path))
            case "foreign":
                yield ForeignReader(pieces)
            case "pipe" | "raw pipe":
                ours, theirs = os.pipe()
                _beside(stack, lambda: _send(lambda: open(theirs, "wb"), pieces))
                yield keep(open(ours, "rb", buffering=-1 if kind == "pipe" else 0))
            case "fifo":
                _beside(stack, lambda: _send(lambda: open(path, "wb"), pieces))
                yield path
            case "socket" | "makefile" | "StreamReader":
                ours, theirs = socket.socketpair()
                _beside(stack, lambda: _send(lambda: _file_of(theirs, "wb"), pieces))
                if kind == "StreamReader":
                    reader, writer = await asyncio.open_connection(sock=ours)
                    stack.push_async_callback(writer.wait_closed)
                    stack.callback(writer.close)
                    yield reader
                else:
                    yield keep(ours if kind == "socket" else _file_of(ours, "rb"))
            case "anyio stream":
                yield PieceStream(pieces)
            case "anyio file":
                yield anyio.wrap_file(keep(open(path, "rb")))
            case "Readable":
                yield PieceReadable(pieces)
            case "iterable":
                yield await stack.enter_async_context(aclosing(_generate([b"", *pieces, b""])))
            case "channel":
                send, receive = anyio.create_memory_object_stream(len(pieces))
                with send:
                    for piece in pieces:
                        send.send_nowait(piece)
                yield keep(receive)
            case _:
                raise AssertionError(kind)


class _SendStream(anyio.abc.ByteSendStream):
    def __init__(self):
        self.kept = []

    async def send(self, item):
        self.kept.append(item)

    async def aclose(self):
        raise AssertionError("the caller's stream was closed")


async def written_to(kind, write, size, folder):
    """The bytes that `await write(target)` gives a target with room for `size`."""
    path = folder / f"target-{os.urandom(4).hex()}"

    def receive(open_file):
        with open_file() as file:
            received.append(file.read())

    received = []
    async with AsyncExitStack() as stack:
        keep = stack.enter_context
        match kind:
            case "path":
                await write(path)
            case "bytearray" | "MemoryStream":
                buffer = bytearray(size)
                await write(buffer if kind == "bytearray" else at.MemoryStream(buffer))
                return buffer
            case "BytesIO" | "VectoredStream":
                stream = io.BytesIO() if kind == "BytesIO" else at.VectoredStream(block_size=1000)
                await write(stream)
                return stream.getvalue()
            case "file" | "raw file":
                await write(keep(open(path, "wb", buffering=-1 if kind == "file" else 0)))
                return path.read_bytes()
            case "temporary file":
                await write(file := keep(tempfile.NamedTemporaryFile(dir=folder)))
                file.seek(0)
                return file.read()
            case "gzip":
                with gzip.open(path, "wb", 0) as file:
                    await write(file)
                return gzip.decompress(path.read_bytes())
            case "foreign" | "Writable":
                await write(target := ShortWriter(5000) if kind == "foreign" else Drain())
                return target.data
            case "pipe":
                theirs, ours = os.pipe()
                _beside(stack, lambda: receive(lambda: open(theirs, "rb")))
                await write(keep(open(ours, "wb")))
            case "fifo":
                os.mkfifo(path)
                _beside(stack, lambda: receive(lambda: open(path, "rb")))
                await write(path)
            case "socket" | "makefile" | "StreamWriter":
                ours, theirs = socket.socketpair()
                _beside(stack, lambda: receive(lambda: _file_of(theirs, "rb")))
                if kind == "StreamWriter":
                    _, writer = await asyncio.open_connection(sock=ours)
                    stack.push_async_callback(writer.wait_closed)
                    stack.callback(writer.close)
                    await write(writer)
                else:
                    await write(keep(ours if kind == "socket" else _file_of(ours, "wb")))
            case "anyio stream":
                await write(stream := _SendStream())
                return b"".join(stream.kept)
            case "anyio file":
                await write(anyio.wrap_file(keep(open(path, "wb"))))
            case "FileStream":
                await write(await stack.enter_async_context(await at.FileStream.open(path, "w")))
            case _:
                raise AssertionError(kind)
    return received[0] if received else path.read_bytes()
