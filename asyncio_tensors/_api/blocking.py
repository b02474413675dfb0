"""The blocking API: the async calls themselves, run on a thread whose waits block."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, TypeVarTuple

import numpy.typing as npt

from .._core import (
    Array,
    DType,
    EndOfTensors,
    HostArray,
    Shape,
    TensorSpec,
    this_thread,
    whole_number,
)
from .._devices import is_plain_array
from .._reading import Message
from .._runtime import FifoLock, block_on, host_empty, pace
from .archive import Archive as AsyncArchive
from .archive import open_archive as async_open_archive
from .handle import Handle
from .loading import load as async_load
from .loading import load_dict as async_load_dict
from .loading import load_many as async_load_many
from .reader import Offers, Undo, checked_delay
from .reader import Reader as AsyncReader
from .reader import open_reader as async_open_reader
from .saving import save as async_save
from .writer import Writer as AsyncWriter
from .writer import open_writer as async_open_writer

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")
H = TypeVar("H", bound=Handle)

_twin_of = partial(wraps, assigned=("__name__", "__qualname__", "__doc__"))


def blocking_twin(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an async function, with its signature and docstring."""

    @_twin_of(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(partial(function, *args, **kwargs))

    return call


def method_twin(
    method: Callable[Concatenate[H, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingHandle[H]", P], T]:
    """The same for a handle's method, as a method of the `BlockingHandle` that wraps it."""

    @_twin_of(method)
    def call(self: BlockingHandle[H], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(partial(method, self._handle, *args, **kwargs))

    return call


async def _made(make: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return make(*args, **kwargs)


def constructor_twin(
    kind: Callable[P, H],
) -> Callable[[Callable[[T, H], None]], Callable[Concatenate[T, P], None]]:
    """Decorates an `__init__` that takes a `kind`, so that it takes that class's arguments."""

    def decorate(init: Callable[[T, H], None]) -> Callable[Concatenate[T, P], None]:
        @wraps(vars(kind)["__init__"], assigned=("__name__",))
        def call(self: T, /, *args: P.args, **kwargs: P.kwargs) -> None:
            init(self, block_on(partial(_made, kind, *args, **kwargs)))

        return call

    return decorate


def _opening(function: Callable[P, H], wrap: Callable[[H], T]) -> Callable[P, T]:
    @_twin_of(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return wrap(block_on(partial(_made, function, *args, **kwargs)))

    call.__doc__ = (function.__doc__ or "").replace("async with", "with")
    vars(call)["__signature__"] = inspect.signature(function).replace(return_annotation=wrap)
    return call


class BlockingHandle(Generic[H]):
    """The base of the blocking readers and writers, each of which wraps an async one.

    A signal may interrupt its methods anywhere, so outside `block_on` each step is atomic.
    """

    def __init__(self, _handle: H) -> None:
        self._handle = _handle
        _handle._statement = "with"

    def __repr__(self) -> str:
        return self._handle._describe(type(self))

    def _in_callback(self) -> bool:
        reporter = self._handle._operation.reporter
        return reporter is not None and this_thread.caller in reporter.callers

    def _check_not_reentered(self) -> None:
        if self._in_callback():
            raise RuntimeError(
                f"the {self._handle._kind} is in its progress callback, and cannot be used until "
                "that has returned"
            )

    def _call(self, function: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts) -> T:
        self._check_not_reentered()
        return block_on(function, *args)

    async def _close(self, error: BaseException | None) -> None:
        await self._handle.__aexit__(None, error, None)

    def __enter__(self) -> Self:
        fresh = self._handle._scheduler is None
        try:
            block_on(self._handle.__aenter__)
            return self
        except BaseException as error:
            if fresh and self._handle._scheduler is not None:  # a signal, just as it had opened
                block_on(self._close, error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handle._left_to_exit(error):
            return
        self._check_not_reentered()
        try:
            block_on(self._close, error)
        except BaseException as failure:
            if self._handle._closed is None:  # a signal, before it had begun
                block_on(self._close, failure)
            raise

    def close(self) -> None:
        """Close it, from any thread. A second call only waits for the first."""
        self.__exit__(None, None, None)


class Reader(BlockingHandle[AsyncReader]):
    """The blocking form of `asyncio_tensors.Reader`, from `sync.open_reader`."""

    def __init__(self, _handle: AsyncReader) -> None:
        super().__init__(_handle)
        self._tensors: Offers = deque()
        self._closing = False

    def close(self) -> None:
        """Close it, from any thread. From its progress callback, the current call ends first."""
        self._closing = self._in_callback()
        if not self._closing:
            super().close()

    def _call(self, function: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts) -> T:
        try:
            return super()._call(function, *args)
        finally:
            if self._closing and not self._in_callback():
                block_on(self._handle._close_after_offer)

    def __iter__(self) -> Self:
        return self

    def _next(self, at_end: Callable[[], Exception]) -> tuple[str, Array]:
        while True:
            try:
                return self._tensors.popleft()[0]  # type: ignore[no-any-return]
            except IndexError:
                pass
            if not self._call(self._handle._offer_tensors, self._tensors):
                raise at_end()

    def _take(self, take: Callable[[], Awaitable[tuple[Any, Undo]]]) -> Any:
        offers: Offers = deque()
        while True:
            self._call(self._handle._offer, offers, take)
            try:
                return offers.popleft()[0]
            except IndexError:  # another thread's call has taken it back
                pass

    def __next__(self) -> tuple[str, Array]:
        return self._next(StopIteration)

    def read(self, out: Array | None = None, *, cast: bool = False) -> tuple[str, Array]:
        """The next tensor's name and values. Raises `EndOfTensors` at a clean end."""
        if out is None:
            return self._next(self._handle._no_more)
        return self._call(partial(self._handle.read, out, cast=cast))

    peek = method_twin(AsyncReader.peek)

    def skip(self) -> None:
        """Skip the next tensor."""
        self._take(self._handle._take_skipped)

    def read_stack(self, n: int, *, max_delay: float | None = None) -> Array:
        """Up to `n` tensors of one dtype and shape, along a new first axis."""
        count, delay = whole_number("n", n, least=1), checked_delay(max_delay)
        return self._take(partial(self._handle._take_stack, count, delay))

    def receive(self) -> Message:
        """The next message. Raises `EndOfTensors` at a clean end."""
        return self._take(self._handle._take_message)  # type: ignore[no-any-return]

    def messages(self) -> Iterator[Message]:
        """Every message from here on."""
        with suppress(EndOfTensors):
            while True:
                yield self.receive()


_HELD_BYTES, _HELD_RECORDS = 1 << 20, 1024


class Writer(BlockingHandle[AsyncWriter]):
    """The blocking form of `asyncio_tensors.Writer`, from `sync.open_writer`."""

    def __init__(self, _handle: AsyncWriter) -> None:
        super().__init__(_handle)
        # A call costs more than a small copy, so like records wait here for the next one.
        self._held: deque[HostArray] = deque()
        self._alike: tuple[DType, Shape] | None = None
        self._mutex = FifoLock()
        self._closing = False

    async def _write_held(self) -> None:
        async with self._mutex:
            while self._held:
                await self._handle.write(self._held[0])
                self._held.popleft()

    async def _after_held(self, call: Callable[[*Ts], Awaitable[None]], *args: *Ts) -> None:
        self._alike = None
        if self._held:
            block_on(self._write_held)  # a call of its own, which a signal does not cancel
        await call(*args)
        self._alike = self._handle._deferrable()
        if self._closing:  # another thread has begun to close, and would miss what is held later
            self._alike = None

    async def _close(self, error: BaseException | None) -> None:
        self._closing = True
        self._alike = None
        try:
            if self._held and error is None and self._handle._closed is None:
                await self._write_held()
        except BaseException as failure:
            await super()._close(failure)
            raise
        await super()._close(error)

    def write(self, array: Array, name: str | None = None) -> None:
        """Write the next tensor. The array may be changed once this returns."""
        alike, count = self._alike, len(self._held) + 2
        if (
            alike is not None
            and name is None
            and is_plain_array(array)
            and (array.dtype, array.shape) == alike
            and not array.dtype.metadata
            and count <= _HELD_RECORDS
            and count * array.nbytes <= _HELD_BYTES
        ):
            self._held.append(array.copy())
            if self._alike is None:  # another thread has begun a call, perhaps the last
                self._call(self._after_held, pace)
        else:
            self._call(self._after_held, self._handle.write, array, name)

    @contextmanager
    def reserve(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, name: str | None = None
    ) -> Iterator[HostArray]:
        """An array to fill in place, with `with`. Leaving writes it, and makes it read-only."""

        async def allocate() -> HostArray:
            layout = self._handle._reserved(shape, dtype, name)
            return host_empty(layout.shape, layout.dtype)

        array = self._call(allocate)
        try:
            yield array
        finally:
            array.flags.writeable = False
        self.write(array, name)

    def send(
        self, tensors: Mapping[str, Array], *, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a message. The arrays may be changed once this returns."""
        self._call(self._after_held, partial(self._handle.send, tensors, metadata=metadata))

    def flush(self) -> None:
        """Pass on all that was written; with `durable=True`, wait until it is on the disk.

        Raises:
            io.UnsupportedOperation: It is `durable`, and its file appears only when it closes.
        """
        if self._in_callback():
            block_on(self._handle._flush_within_call)
        else:
            self._call(self._after_held, self._handle.flush)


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

    @property
    def unreadable(self) -> Mapping[str, str]:
        """What the file holds and `specs` lacks, by the tensor's name, each with the reason."""
        return self._handle.unreadable

    @property
    def format(self) -> str:
        """Its format's name, such as "safetensors", "torch" or "gguf"."""
        return self._handle.format

    @property
    def packed(self) -> Mapping[str, str]:
        """The tensors that come as their bytes, in uint8, each with its type, such as "Q4_K"."""
        return self._handle.packed

    read = method_twin(AsyncArchive.read)


open_archive = _opening(async_open_archive, Archive)
load = blocking_twin(async_load)
load_dict = blocking_twin(async_load_dict)
load_many = blocking_twin(async_load_many)
save = blocking_twin(async_save)
open_reader = _opening(async_open_reader, Reader)
open_writer = _opening(async_open_writer, Writer)
