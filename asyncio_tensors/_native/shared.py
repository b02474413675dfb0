"""Memory that two processes share, on Linux. shared.c says how."""

import ctypes
import os
import sys
from array import array
from collections.abc import Callable
from functools import partial

from .library import INT, POINTER, SIZE, declare

if sys.platform == "linux":
    _create = declare("at_shared_create", INT, POINTER, SIZE, blocks=True)
    _open = declare("at_shared_open", INT, POINTER, INT, SIZE)
    _mark = declare("at_shared_mark", None, POINTER, INT)
    _make_private = declare("at_shared_make_private", None, POINTER)
    _set_aside = declare("at_shared_set_aside", ctypes.c_bool, POINTER)
    _unmap_aside = declare("at_shared_unmap", None, POINTER, SIZE, blocks=True)
    _close = declare("at_shared_close", None, POINTER, blocks=True)


def _unmap(table: "array[int]") -> None:
    _close(table.buffer_info()[0])


class SharedMemory:
    """One memfd's mappings. Either `create` or `open` it, and in the end call `unmap`.

    Attributes:
        nbytes: The room for values.
        state: The word that both processes read. Only `mark` changes it.
        unmap: It may block, and does not refer to this object.
    """

    def __init__(self) -> None:
        self._table = array("Q", bytes(40))
        self._handle, self.nbytes = self._table.buffer_info()[0], 0
        self.unmap: Callable[[], None] = partial(_unmap, self._table)

    def _mapped(self, error: int) -> None:
        if error:
            raise OSError(error, os.strerror(error))
        self.state, self.nbytes = ctypes.c_int.from_address(self._table[0]), self._table[2]

    def create(self, nbytes: int) -> int:
        """Give the descriptor of a new one, for the caller to close. This blocks."""
        fd: int = _create(self._handle, nbytes)
        self._mapped(max(0, -fd))
        return fd

    def open(self, fd: int, most: int) -> None:
        """Map a peer's, with room for up to `most` bytes. One that is not safe gives EINVAL."""
        self._mapped(_open(self._handle, fd, most))

    @property
    def address(self) -> int:
        return self._table[1]

    def mark(self, state: int) -> None:
        _mark(self._handle, state)

    def make_private(self) -> None:
        """From now on, this process's writes to the values are its own."""
        _make_private(self._handle)

    def set_aside(self) -> bool:
        """Make `address` private until `take_aside`, and share the values at a new one."""
        done: bool = _set_aside(self._handle)
        return done

    def take_aside(self) -> Callable[[], None] | None:
        """The function that unmaps what was set aside, if anything was. That may block."""
        aside, self._table[4] = self._table[4], 0
        return partial(_unmap_aside, aside, self.nbytes) if aside else None
