"""Listening and connected sockets, TCP or Unix."""

import os
import socket
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from ..._core import quote_path, whole_number
from ..._runtime import Proactor, wait_detached
from .connection import not_inherited
from .local import announce

_BACKLOG = 4096
_SPARE_DESCRIPTORS = 64


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    path: str | None

    @classmethod
    def checked(cls, host: str, port: int, path: str | os.PathLike[str] | None) -> "Address":
        if not isinstance(host, str):
            raise TypeError(f"host must be a str, not {type(host).__name__}; use path= for a path")
        if not host:
            raise ValueError('host is empty; for every interface, pass "0.0.0.0" or "::"')
        if (port := whole_number("port", port, least=0)) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}")
        if path is not None and port:
            raise ValueError("give a port or a path, not both")
        return cls(host, port, None if path is None else os.fspath(path))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.path is None else quote_path(self.path)

    def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        """The addresses to try. This blocks."""
        if self.path is not None:
            return [(socket.AF_UNIX, self.path)]
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return [(each[0], each[4]) for each in found]


def _remove_if_stale(path: str) -> None:
    """A server that was killed leaves its socket's name behind."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


def spare_descriptors(accepted: socket.socket) -> bool:
    """Whether files can still be opened. A new descriptor is the lowest that was free."""
    limit = os.sysconf("SC_OPEN_MAX")
    return limit < 0 or accepted.fileno() < limit - min(_SPARE_DESCRIPTORS, limit // 4)


def plenty_of_descriptors(accepted: socket.socket) -> bool:
    """Whether a connection may take some more, with no fear of shutting out others."""
    limit = os.sysconf("SC_OPEN_MAX")
    return limit < 0 or accepted.fileno() < limit // 2


class Listener:
    """A listening socket. Making one and closing it both block."""

    def __init__(self, address: Address, given: socket.socket | None) -> None:
        """A socket that is `given` is used through a duplicate, and stays non-blocking.

        Other processes may share it and its mode, and their loops would block in `accept`.
        """
        self._file: tuple[str, os.stat_result] | None = None
        self._ours = given is None
        if given is None:
            self._bind(address)
        else:
            given.setblocking(False)
            given.listen(_BACKLOG)
            self.socket = given.dup()
        not_inherited(self.socket).setblocking(False)
        name = self.socket.getsockname()
        self.port: int = name[1] if isinstance(name, tuple) else 0

    def _bind(self, address: Address) -> None:
        family, place = min(address.resolve(), key=lambda each: each[0] != socket.AF_INET)
        named = address.path is not None and not address.path.startswith("\0")
        if named:
            _remove_if_stale(place)
        self.socket = socket.create_server(place, family=family, backlog=_BACKLOG)
        self._file = (os.path.abspath(place), os.lstat(place)) if named else None

    def close(self) -> None:
        with suppress(OSError):
            if self._ours:  # a child that C code has forked may have a copy
                self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        with suppress(OSError):
            if self._file and os.path.samestat(os.lstat(self._file[0]), self._file[1]):
                os.unlink(self._file[0])


async def dial(
    address: Address, proactor: Proactor, opened: list[socket.socket], *, announced: bool
) -> None:
    """Connect to the first of the host's addresses that answers; the socket goes in `opened`."""
    failure: OSError | None = None
    for family, place in await wait_detached(proactor.waiters.submit(address.resolve)):
        try:
            opened.append(sock := socket.socket(family))
            sock.setblocking(False)
            if announced:
                announce(sock)
            try:
                sock.connect(place)
            except BlockingIOError:
                if address.path is not None:  # its backlog is full, and nothing is in progress
                    raise
                await anyio.wait_writable(sock.fileno())
                if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(code, os.strerror(code)) from None
        except OSError as error:
            failure = failure or error
            while opened:
                opened.pop().close()
        else:
            return
    assert failure is not None
    raise OSError(failure.errno, f"cannot connect to {address}: {failure.strerror or failure}")
