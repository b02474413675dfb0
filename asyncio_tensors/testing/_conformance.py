"""Checks that a stream keeps its protocol's contract.

A buffer that a stream has given back is overwritten and watched, which shows a stream that still
writes to it, and spoils the output of one that still reads from it.
"""

import inspect
import io
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import anyio
import anyio.lowlevel
import numpy as np

from .._api import load, save
from .._core import view_of
from .._runtime import together

_SMALL, _LARGE = 300, (1 << 20) + 4321
_FILLER = b"\xa5"
_STRAGGLER_SECONDS = 0.02
_STRAGGLER_STEPS = 32
_CANCEL_AFTER_STEPS = (0, 1, 3)


class _Breach(AssertionError):  # noqa: N818
    pass


def _demand(holds: object, breach: str) -> None:
    if not holds:
        raise _Breach(breach)


def _same(actual: Any, expected: bytes, what: str) -> None:
    actual = bytes(actual)
    _demand(len(actual) == len(expected), f"{what}: {len(actual):,} bytes, not {len(expected):,}")
    wrong = np.frombuffer(actual, np.uint8) != np.frombuffer(expected, np.uint8)
    if wrong.any():
        raise _Breach(f"{what}: byte {wrong.argmax():,} is wrong")


def _noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def _record() -> tuple[Any, bytes]:
    array, file = np.frombuffer(_noise(400_000), np.int32).reshape(100, -1), io.BytesIO()
    np.save(file, array)
    return array, file.getvalue()


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def _rule(name: str, make: Callable[[Any], object], argument: object) -> AsyncIterator[Any]:
    """Gives a new stream from `make`. Any failure is an `AssertionError` that names the rule."""
    try:
        stream, failure = await _resolved(make(argument)), None
        entered = isinstance(stream, AbstractAsyncContextManager)
        async with stream if entered else nullcontext(stream) as own:
            try:
                yield own
            except Exception as error:  # a task group in there would wrap it
                failure = error
        if failure is not None:
            raise failure
    except _Breach as breach:
        raise AssertionError(f"{name}: {breach}") from None
    except Exception as error:
        raise AssertionError(f"{name}: it raised {error!r}") from error


class _Lender:
    def __init__(self) -> None:
        self._returned: list[bytearray] = []

    @contextmanager
    def lend(self, size: int) -> Iterator[memoryview]:
        buffer = bytearray(_FILLER * size)
        try:
            yield view_of(buffer)
        finally:
            buffer[:] = _FILLER * size
            self._returned.append(buffer)

    async def check(self) -> None:
        await anyio.sleep(_STRAGGLER_SECONDS)
        for _ in range(_STRAGGLER_STEPS):  # on a busy machine, the time may have passed in one
            await anyio.lowlevel.checkpoint()
        for buffer in self._returned:
            _demand(buffer == _FILLER * len(buffer), "it wrote to a buffer after the call ended")


async def _check_cancelling(
    make: Callable[[bytes], object], read: Callable[[Any, memoryview], Awaitable[object]]
) -> None:
    async def cancel(scope: anyio.CancelScope, steps: int) -> None:
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    async def attempt(scope: anyio.CancelScope, stream: object) -> None:
        with lender.lend(_LARGE) as view, scope:
            await read(stream, view)

    for steps in _CANCEL_AFTER_STEPS:
        lender, scope = _Lender(), anyio.CancelScope()
        async with _rule("a cancelled read", make, _noise(_LARGE)) as stream:
            await together([partial(attempt, scope, stream), partial(cancel, scope, steps)])
            await lender.check()


async def _check_reading(stream: Any, data: bytes, sizes: tuple[int, ...]) -> None:
    lender, offset, ends = _Lender(), 0, 0
    for size in cycle(sizes):
        with lender.lend(size) as view:
            count = await stream.readinto(view)
            counted = hasattr(count, "__index__") and 0 <= count <= size
            _demand(counted, f"readinto returned {count!r} for a buffer of {size:,} bytes")
            _demand(offset + count <= len(data), "it gave bytes after the end")
            _same(view[:count], data[offset : offset + count], f"the read at offset {offset:,}")
        offset += count
        if size and not count:
            _demand(offset == len(data), f"it returned 0 at offset {offset:,} of {len(data):,}")
            if (ends := ends + 1) == 2:
                break
    await lender.check()


async def check_readable(make: Callable[[bytes], object]) -> None:
    """Raise `AssertionError` unless the streams from `make` keep the contract of `Readable`.

    `make(data)` gives a new stream of those bytes. It may be async. An async context manager that
    it gives is entered and left.

    It tries short, empty and large buffers, the end of the data, cancelled reads, buffers that are
    used after the call has ended, and a real `load`.
    """
    __tracebackhide__ = True
    for name, size, sizes in (
        ("an empty stream", 0, (16,)),
        ("small and empty buffers", _SMALL, (1, 0, 7, 64)),
        ("a buffer larger than the stream", _SMALL, (4096,)),
        ("large buffers", _LARGE, (4097, 300_000)),
    ):
        async with _rule(name, make, _noise(size)) as stream:
            await _check_reading(stream, _noise(size), sizes)
    await _check_cancelling(make, lambda stream, view: stream.readinto(view))
    array, record = _record()
    async with _rule("loading two records", make, record * 2) as stream:
        for _ in range(2):
            _same((await load(stream)).tobytes(), array.tobytes(), "the tensor")


async def _check_ranges(
    stream: Any, data: bytes, lender: _Lender, spans: list[tuple[int, int]]
) -> None:
    edges = [0, *np.cumsum([size for _, size in spans], dtype=int).tolist()]
    with lender.lend(edges[-1]) as whole:
        views = [whole[start:stop] for start, stop in pairwise(edges)]
        ranges = [(offset, view) for (offset, _), view in zip(spans, views, strict=True)]
        await stream.read_ranges(list(ranges))
        for offset, view in ranges:
            _same(view, data[offset : offset + len(view)], f"the range at offset {offset:,}")


async def check_range_readable(make: Callable[[bytes], object]) -> None:
    """As `check_readable(make)`, for the contract of `RangeReadable`."""
    __tracebackhide__ = True
    data, lender = _noise(_LARGE), _Lender()
    for size in (0, _LARGE):
        async with _rule("size", make, data[:size]) as stream:
            _demand(stream.size == size, f"it is {stream.size!r} for {size:,} bytes")
    for name, calls in {
        "all of it, twice": [[(0, _LARGE)], [(0, _LARGE)]],
        "no range, and empty ranges": [[], [(0, 0), (5, 3), (_LARGE, 0)]],
        "ranges out of order": [[(_LARGE - 1, 1), (70_000, 5000), (0, 1), (1, 9)]],
        "ranges that overlap": [[(10, 100), (50, 100), (10, 100), (60, 5)]],
    }.items():
        async with _rule(name, make, data) as stream:
            for spans in calls:
                await _check_ranges(stream, data, lender, spans)
            await lender.check()
    async with _rule("several calls at once", make, data) as stream:
        calls = [[(k * 100_000, 40_000), (k * 13, 11)] for k in range(8)]
        await together([partial(_check_ranges, stream, data, lender, each) for each in calls])
    for offset in (_SMALL - 5, _SMALL, _SMALL + 5):
        async with _rule("a range past the end", make, data[:_SMALL]) as stream:
            try:
                await stream.read_ranges([(offset, view_of(bytearray(10)))])
            except Exception:
                continue
            raise _Breach(f"it raised nothing for 10 bytes at offset {offset} of {_SMALL}")
    await _check_cancelling(make, lambda stream, view: stream.read_ranges([(0, view)]))
    array, record = _record()
    async with _rule("loading a record", make, record) as stream:
        _same((await load(stream)).tobytes(), array.tobytes(), "the tensor")


async def check_writable(make: Callable[[int], object], written: Callable[[Any], object]) -> None:
    """As `check_readable`, for the contract of `Writable`.

    `make(size)` gives a new, empty stream, which will be written that many bytes.
    `written(stream)` gives the bytes that arrived. Both may be async.
    """
    __tracebackhide__ = True
    for name, calls in {
        "one buffer a call": [[1], [_SMALL], [7]],
        "several buffers a call": [[3, 1, _SMALL], [5, 5]],
        "no buffer, and empty buffers": [[], [0], [4, 0, 4], [0, 0]],
        "large buffers": [[_LARGE, 1, 70_000]],
        "more buffers than one system call takes": [[3] * 1500],
    }.items():
        data, offset = _noise(sum(map(sum, calls))), 0
        async with _rule(name, make, len(data)) as stream:
            for sizes in calls:
                buffers = []
                for size in sizes:
                    buffers.append(bytearray(data[offset : offset + size]))
                    offset += size
                await stream.write(*(view_of(each).toreadonly() for each in buffers))
                for buffer in buffers:
                    buffer[:] = _FILLER * len(buffer)
            arrived = await _resolved(written(stream))
            _same(arrived, data, "what arrived (each buffer is reused after its call)")
    array, record = _record()
    async with _rule("saving a record", make, len(record)) as stream:
        await save(stream, array, format="npy")
        _same(await _resolved(written(stream)), record, "what arrived")
