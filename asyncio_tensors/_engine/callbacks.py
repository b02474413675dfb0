"""A driver whose functions are Python's: for what only a device's `Stream` can copy."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .._devices import Copies, Fence, Stream
from .._native import Driver
from .._runtime import release_frames


class Callbacks:
    """Lets one seat of an upload use a stream, until `close`.

    `describe` gives the copies for a target, an address in a slot, and a number of bytes.

    Attributes:
        handles: Of the stream and of two events.
        error: What a callback raised.
    """

    def __init__(self, stream: Stream, describe: Callable[[int, int, int], Copies]) -> None:
        self.handles = id(self), id(self), id(self) + 1
        self.error: BaseException | None = None
        self._stream, self._describe = stream, describe
        self._parts: list[tuple[int, int, int]] = []
        self._fences: dict[int, Fence] = {}
        _open[id(self)] = self

    def copy(self, target: int, source: int, nbytes: int, _: int) -> None:
        self._parts.append((target, source, nbytes))

    def record(self, event: int, _: int) -> None:
        parts, self._parts = self._parts, []
        self._stream.copy([copy for part in parts for copy in self._describe(*part)])
        self._fences[event] = self._stream.record()

    def wait(self, event: int) -> None:
        self._fences.pop(event)()

    def abandon(self) -> None:
        self._stream.abandon()

    def close(self) -> None:
        del _open[id(self)]


_open: dict[int, Callbacks] = {}


def _entry(method: Callable[..., None], *parameters: Any) -> Any:
    def call(*arguments: int) -> int:
        own = _open[arguments[-1] & ~1]
        try:
            method(own, *arguments)
        except BaseException as error:
            release_frames(error)
            own.error = error
            return 1
        return 0

    return CFUNCTYPE(c_int, *parameters)(call)


CALLBACK_DRIVER = Driver(
    _entry(Callbacks.copy, c_uint64, c_void_p, c_size_t, c_void_p),
    _entry(Callbacks.record, c_void_p, c_void_p),
    _entry(Callbacks.wait, c_void_p),
    in_python=True,
)
