"""The blocking API: the async calls themselves, run on a thread whose waits block."""

import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar

from .._core import Array, TensorSpec
from .._runtime import block_on
from .archive import Archive as AsyncArchive
from .archive import open_archive as async_open_archive
from .devices import DeviceLike
from .handle import Handle
from .loading import load as async_load
from .loading import load_dict as async_load_dict
from .loading import load_many as async_load_many
from .reader import Reader as AsyncReader
from .reader import open_reader as async_open_reader
from .saving import Writer as AsyncWriter
from .saving import open_writer as async_open_writer
from .saving import save as async_save

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound=Handle)


def _blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(function(*args, **kwargs))

    return call


def _opening(function: Callable[P, H], wrap: Callable[[H], T]) -> Callable[P, T]:
    @wraps(function, assigned=("__name__", "__qualname__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return wrap(function(*args, **kwargs))

    call.__doc__ = (function.__doc__ or "").replace("async with", "with")
    vars(call)["__signature__"] = inspect.signature(function).replace(return_annotation=wrap)
    return call


class BlockingHandle(Generic[H]):
    def __init__(self, _handle: H) -> None:
        self._handle = _handle
        self._lock = threading.RLock()
        self._process = os.getpid()
        _handle._statement = "with"

    def __repr__(self) -> str:
        return self._handle._describe(type(self))

    def _in_turn(self, call: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
        """For a handle that skips its turns between two awaits, where only a thread can cut in."""
        if self._process != os.getpid():  # the lock may be held for ever
            return block_on(call(*args))
        with self._lock:
            return block_on(call(*args))

    def __enter__(self) -> Self:
        block_on(self._handle.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block_on(self._handle.__aexit__(kind, error, traceback))

    def close(self) -> None:
        """Close it, from any thread. A second call only waits for the first."""
        block_on(self._handle.aclose())


class Reader(BlockingHandle[AsyncReader]):
    """The blocking form of `asyncio_tensors.Reader`, from `sync.open_reader`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Array]:
        try:
            return self._in_turn(self._handle.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def read(self, out: Array | None = None) -> tuple[str, Array]:
        """The next tensor's name and values. Raises `EndOfTensors` at a clean end."""
        return self._in_turn(self._handle.read, out)

    def peek(self) -> TensorSpec:
        """The next tensor's spec. The tensor stays next."""
        return self._in_turn(self._handle.peek)

    def skip(self) -> None:
        """Pass over the next tensor."""
        self._in_turn(self._handle.skip)

    def read_stack(self, n: int) -> Array:
        """Up to `n` tensors of one dtype and shape, along a new first axis."""
        return self._in_turn(self._handle.read_stack, n)


class Writer(BlockingHandle[AsyncWriter]):
    """The blocking form of `asyncio_tensors.Writer`, from `sync.open_writer`."""

    def write(self, array: Array, name: str | None = None) -> None:
        """Write the next tensor. The array may be changed once this returns."""
        block_on(self._handle.write(array, name))

    def flush(self) -> None:
        """Pass on all that was written; with `durable=True`, wait until it is on the disk."""
        block_on(self._handle.flush())


class Archive(BlockingHandle[AsyncArchive]):
    """The blocking form of `asyncio_tensors.Archive`, from `sync.open_archive`."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The tensors that can be read, by name, in the file's order."""
        return self._handle.specs

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's own strings."""
        return self._handle.metadata

    def read(
        self,
        name: str,
        *,
        region: object = None,
        out: Array | None = None,
        device: DeviceLike = None,
    ) -> Array:
        """Read a tensor, or a `region` of it, as `load` does."""
        return block_on(self._handle.read(name, region=region, out=out, device=device))


open_archive = _opening(async_open_archive, Archive)
load = _blocking(async_load)
load_dict = _blocking(async_load_dict)
load_many = _blocking(async_load_many)
save = _blocking(async_save)
open_reader = _opening(async_open_reader, Reader)
open_writer = _opening(async_open_writer, Writer)
