"""`Batcher`.

A batch is filled by its submitters, one at a time, and has a task that seals it, uploads it, and
calls the sink once the batch before it is done. So there are three at most: one fills, one uploads
or waits, and one is with the sink.

With `max_wait`, rows that have been copied could not be taken back if the sink then stalled. So
there is one batch at a time, and submitters wait in `_Seats` until the sink is free.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel
import numpy as np

from .._api import DeviceChoice, DeviceLike, Handle, Operation, ProactorPool
from .._core import (
    Array,
    Layout,
    MismatchError,
    TensorSpec,
    is_quick,
    is_text,
    is_variable_spec,
    join_rows,
    quote,
    whole_number,
)
from .._devices import Operand, operand
from .._engine import ON_HOST, Destination, part_of, place_columns
from .._io import INLINE_BYTES
from .._runtime import (
    FifoLock,
    Future,
    Task,
    WaitQueue,
    Wakeup,
    all_done,
    cancel_and_wait,
    current_loop,
    pace,
    wait_detached,
)
from ._bounds import seconds
from ._clients import Client, check_numbering, current_client
from ._columns import (
    SpecsLike,
    Tensors,
    by_name,
    check_names,
    common_count,
    count_rows,
    on_host,
    variable_rows,
)
from ._faults import (
    ColumnsError,
    Counters,
    NumberingError,
    OverloadedError,
    PeerGoneError,
    Stats,
    blame,
    log_failure,
)
from ._results import check_result, join_results, share
from ._shards import ShardWriter

BatchSink: TypeAlias = Callable[[Tensors], Awaitable[Any]]

_MOST_BATCHES = 3


class _Batch:
    """Arrays of `max_rows` rows, and who has filled them.

    Attributes:
        parts: For each column of varying length, the submissions' rows.
        shares: For each submission, its index into the rows, and where its result goes.
        due: It takes no more rows, other than those of a copy that has begun.
        deadline: When it is due, once the sink is free.
        numbered: Its rows are all of numbered requests, so its sink may not store them.
    """

    def __init__(self, arrays: Tensors, deadline: float, numbered: bool) -> None:
        self.arrays, self.deadline, self.numbered = arrays, deadline, numbered
        self.parts: defaultdict[str, list[Array]] = defaultdict(list)
        self.rows = 0
        self.shares: list[tuple[int | slice, Future[Any]]] = []
        self.due = self.copying = False
        self.signal = Wakeup()

    def close(self) -> None:
        self.due = True
        self.signal.fire()


class _Seats(WaitQueue[int, int]):
    """The line for `room()` rows. All who fit are woken at once, and not each by the one before.

    Attributes:
        taken: Rows that have been let in, and are yet to be copied.
    """

    def __init__(self, room: Callable[[], int], released: Callable[[], None]) -> None:
        super().__init__()
        self.taken = 0
        self._room, self._released = room, released

    def _take(self, request: int) -> int | None:
        if self.taken + request > self._room():
            return None
        self.taken += request
        return request

    def release(self, grant: int) -> None:
        self.taken -= grant
        self._serve()
        self._released()


def _layout(spec: TensorSpec, rows: int) -> Layout:
    return Layout(spec.dtype, (rows, *spec.shape), rows * spec.nbytes)


def _cut(sources: dict[str, Any], start: int, count: int) -> dict[str, Any]:
    """Some of their rows."""
    rows = slice(start, start + count)
    return {
        name: part_of(source, (rows,)) if isinstance(source, Operand) else source[rows]
        for name, source in sources.items()
    }


class Batcher(Handle):
    """Gathers rows from many tasks, and awaits `sink(batch)` for one batch at a time, in order.

    Use it with `async with`. Leaving it passes on the rows that it still has, unless the block was
    cancelled. A batch maps names to new arrays, which the sink may keep. The sink returns None, an
    array or list with an entry for each row, or a mapping or tuple of those.

    Args:
        specs: Those of one row. Rows of varying length come as a `Ragged`.
        max_rows: A batch goes as soon as it has this many rows.
        max_delay: Or this many seconds after its first row; while the sink is busy, it fills on.
        max_wait: Rows that have waited this many seconds for the sink are dropped, and their
            `submit` raises `OverloadedError`. Over HTTP, that is the status 429. A batch then waits
            at most half as long for more rows, and a split submission is shed whole or not at all.
        device: Where batches are. Each is built in pinned memory, and uploads as the next fills.
        split: A submission of over `max_rows` rows goes in several batches, instead of failing.
        pool: As for `load`.
    """

    _kind = "batcher"

    def __init__(
        self,
        sink: BatchSink,
        specs: SpecsLike,
        *,
        max_rows: int,
        max_delay: float,
        max_wait: float | None = None,
        device: DeviceLike = None,
        split: bool = False,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_copied", pool, None, None))
        if not callable(sink):
            raise TypeError(f"sink must be an async function, not {type(sink).__name__}")
        self._sink = sink
        self._specs = by_name(specs)
        self._variable = {n: spec for n, spec in self._specs.items() if is_variable_spec(spec)}
        self._fixed = {n: spec for n, spec in self._specs.items() if n not in self._variable}
        self._split, self._pool = split, pool
        for spec in self._specs.values():
            if spec.dtype.hasobject and not (is_text(spec.dtype) and not spec.shape):
                raise TypeError(f"tensor {quote(spec.name)} cannot hold Python objects")
        self._row_bytes = sum(spec.nbytes for spec in self._fixed.values())
        self._max_rows = whole_number("max_rows", max_rows, least=1)
        self._max_delay = seconds("max_delay", max_delay, zero=True)
        self._max_wait = None if max_wait is None else seconds("max_wait", max_wait)
        if self._max_wait is not None:  # rows must not expire while the sink is idle
            self._max_delay = min(self._max_delay, self._max_wait / 2)
        self._most_batches = _MOST_BATCHES if max_wait is None else 1
        self._seats, self._seated = _Seats(self._room, self._seats_changed), Wakeup()
        self._choice = DeviceChoice(device)
        self._mutex = FifoLock()
        self._filling: _Batch | None = None
        self._tasks: list[Task[None]] = []
        self._spare: list[Tensors] = []
        self._counters = Counters()
        self._queued = 0
        self._stopped = self._refusing = False
        self._sinking: int | None = None

    def stats(self) -> Stats:
        """Its `Stats`, as they are now. Any thread may call this."""
        batches = len(self._tasks)
        return self._counters.snapshot(
            active=batches,
            queue_depth=self._queued,
            buffered_bytes=batches * self._max_rows * self._row_bytes,
        )

    def _in_sink(self) -> bool:
        return self._sinking is not None and self._sinking == anyio.get_current_task().id

    async def aclose(self) -> None:
        """Close it, from any task of its loop.

        From the sink, this refuses new rows and returns at once. Those it has are still passed on.
        """
        if not self._in_sink():
            await super().aclose()
            return
        self._refusing = True
        if self._filling is not None:
            self._filling.close()

    async def ready(self) -> bool:
        """Whether it takes rows; if its sink is a `ShardWriter`, also whether that is `ready`."""
        running = self._scheduler is not None and self._closed is None and not self._refusing
        return running and (not isinstance(self._sink, ShardWriter) or await self._sink.ready())

    async def _open(self) -> None:
        operation = self._operation
        operation.pool.check_open()
        if isinstance(self._sink, ShardWriter):
            self._sink._schema.check(self._specs)
        self._context = copy_context()  # the sink must not see that of some submitter
        self._destination = self._gathering = await self._choice.open(operation)
        backend = self._destination.backend
        for spec in self._specs.values():
            if not is_text(spec.dtype) and backend.device_dtype(spec.dtype) != spec.dtype:
                raise ValueError(f"{backend.name} cannot hold the byte order of {spec.dtype}")
        if backend.gpu is not None:
            self._gathering = Destination(await operation.backend("pinned"))
        elif backend.staged:
            self._gathering = ON_HOST

    async def _close(self, error: BaseException | None) -> None:
        try:
            if error is None or isinstance(error, Exception):
                while self._seats.line or self._seats.taken:
                    await wait_detached(self._seated.arm())
                async with self._mutex:  # after those who were in line
                    if self._filling is not None:
                        self._filling.close()
                    await wait_detached(all_done(self._tasks))
        finally:
            self._spare.clear()
            self._stopped = True
            try:
                await cancel_and_wait(list(self._tasks))
            finally:
                await self._mutex.idle()

    async def _checked(self, tensors: Mapping[str, Array]) -> tuple[dict[str, Any], int | None]:
        check_names(self._specs, tensors)
        sources: dict[str, Any] = {}
        counts = {}
        for name, spec in self._fixed.items():
            source = tensors[name]
            if type(source) is not np.ndarray or source.nbytes > INLINE_BYTES:
                source = operand(source, f"tensors[{quote(name)}]")
            sources[name] = source
            counts[name] = count_rows(spec, source.dtype, source.shape)
        if self._variable:
            own = await on_host({name: tensors[name] for name in self._variable}, self._pool)
            for name, spec in self._variable.items():
                rows, counts[name] = variable_rows(spec, own[name])
                sources[name] = await self._joined([rows])  # a copy
            self._check_usable()
        count = common_count(counts)
        if count is not None and not 0 < count <= (count if self._split else self._max_rows):
            raise MismatchError(f"expected 1 to max_rows={self._max_rows} rows, found {count}")
        return sources, count

    async def _joined(self, parts: list[Array]) -> Array:
        if is_quick(parts) and sum(part.nbytes for part in parts) <= INLINE_BYTES:
            return join_rows(parts)
        return await self._operation.proactor.offload(join_rows, parts)

    async def submit(self, tensors: Mapping[str, Array]) -> Any:
        """Copy rows into a batch; once the sink is done with that, return their part of its result.

        The arrays of `tensors` hold up to `max_rows` rows, which stay together in one batch; or
        they are one row with no batch axis, and then so is the result. Cancelling before the rows
        are copied withdraws them, and cancelling afterwards does not. With `split`, more rows go in
        consecutive batches, each of which may fail alone, and their results are joined.

        Raises:
            ValueError: The names, dtypes or shapes are wrong. Other submissions are not affected.
            OverloadedError: `max_wait` has passed. The sink gets none of these rows.
            Exception: Whatever the sink raised for this batch.
        """
        self._check_usable()
        if self._refusing:
            raise ValueError("the batcher is closed")
        if self._in_sink():
            raise RuntimeError("submitting waits for the sink, so the sink cannot do it")
        if not isinstance(tensors, (dict, Mapping)):  # the first is much the quicker
            raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
        try:
            if isinstance(self._sink, ShardWriter):
                check_numbering(numbered=False)
            sources, count = await self._checked(tensors)
        except (TypeError, ValueError):
            self._counters.add(refusals=1)
            raise
        left = rows = count or 1
        results: list[Future[Any]] = []
        self._queued += rows
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            client = current_client.get()
            waits = self._mutex.line or self._seats.line or len(self._tasks) >= self._most_batches
            if waits and client is not None:
                client.watch()
            async with self._mutex if self._max_wait is None else self._turn_in_time(rows, client):
                while left:
                    size = min(left, self._max_rows)
                    part = sources if size == rows else _cut(sources, rows - left, size)
                    results.append(await self._add(part, count and size, client))
                    left -= size
        finally:
            self._queued -= left
        nbytes = sum(sources[name].nbytes for name in self._variable)
        self._counters.took(len(sources), rows * self._row_bytes + nbytes)
        del sources, part
        if len(results) == 1:
            return await wait_detached(results[0])
        shares = [await wait_detached(each) for each in results]
        return await self._operation.proactor.offload(join_results, shares)

    def _room(self) -> int:
        """How many more rows the filling batch takes, or else one that the sink is free for."""
        batch = self._filling
        if batch is None:
            return 0 if self._tasks else self._max_rows
        return 0 if batch.due else self._max_rows - batch.rows

    def _seats_changed(self) -> None:
        self._seated.fire()
        if self._filling is not None and not self._seats.taken:
            self._filling.signal.fire()

    @asynccontextmanager
    async def _turn_in_time(self, rows: int, client: Client | None) -> AsyncIterator[None]:
        """Hold the mutex, with room for the first rows and a free sink, within `max_wait`."""
        assert self._max_wait is not None
        began, rows, batch = monotonic(), min(rows, self._max_rows), None
        async with AsyncExitStack() as held:
            with anyio.move_on_after(self._max_wait):
                held.callback(self._seats.release, await self._seats.acquire(rows))
                await held.enter_async_context(self._mutex)
                batch = await self._batch_for(rows, client)
            if batch is None or monotonic() > began + self._max_wait:  # a busy loop's timer is late
                self._counters.add(refusals=1)
                raise OverloadedError(
                    f"the rows have waited for max_wait={self._max_wait:g} seconds; try again later"
                )
            batch.deadline = min(batch.deadline, began + self._max_delay)
            yield

    async def _batch_for(self, rows: int, client: Client | None) -> _Batch:
        batch, numbered = self._filling, client is not None and client.numbered
        if batch is None or batch.numbered != numbered or rows > self._room():
            return await self._next_batch(numbered)
        return batch

    async def _add(
        self, sources: dict[str, Any], count: int | None, client: Client | None
    ) -> Future[Any]:
        """Copy rows into the batch that is filling, in the caller's turn."""
        batch = await self._batch_for(rows := count or 1, client)
        self._check_running()
        if client is not None and client.gone:
            raise PeerGoneError("the client left while its rows waited for a batch")
        index = batch.rows if count is None else slice(batch.rows, batch.rows + rows)
        for name in self._fixed:
            if isinstance(source := sources[name], Operand):
                await self._copy_in(batch, batch.arrays[name][index, ...], source)
            else:
                batch.arrays[name][index] = source
        for name in self._variable:
            batch.parts[name].append(sources[name])
        result: Future[Any] = Future()
        batch.rows += rows
        batch.shares.append((index, result))
        if batch.rows == self._max_rows:
            batch.close()
        return result

    def _check_running(self) -> None:
        if self._stopped:
            raise ValueError("the batcher is closed")

    async def _next_batch(self, numbered: bool) -> _Batch:
        self._check_running()
        if self._filling is not None:
            self._filling.close()
        while len(self._tasks) >= self._most_batches:
            await wait_detached(all_done(self._tasks[:1]))
        if self._spare:
            arrays = self._spare.pop()
        else:
            layouts = [_layout(spec, self._max_rows) for spec in self._fixed.values()]
            made = await self._operation.with_transfer(self._gathering.allocate, layouts)
            arrays = dict(zip(self._fixed, made, strict=True))
        self._check_running()
        batch = self._filling = _Batch(arrays, monotonic() + self._max_delay, numbered)
        task = Task(partial(self._run, batch, self._tasks[:]), self._context.copy())
        self._tasks.append(task)
        task.on_done(partial(self._ended, task, batch))
        task.start(current_loop())
        return batch

    async def _copy_in(self, batch: _Batch, rows: Array, source: Operand) -> None:
        batch.copying = True
        try:
            await self._operation.locate([source])
            await self._operation.copy(self._gathering.own(rows), source)
            self._check_running()
        finally:
            batch.copying = False
            batch.signal.fire()

    async def _run(self, batch: _Batch, earlier: list[Task[None]]) -> None:
        if not (batch.rows or batch.copying):  # an eager task begins before the first rows are in
            await anyio.lowlevel.checkpoint()
        before = all_done(earlier)
        before.on_done(batch.signal.fire)
        while batch.copying or not batch.due:
            left = batch.deadline - monotonic()
            if left <= 0 and before.done and not batch.due and not self._seats.taken:
                batch.due = True
                continue
            with anyio.move_on_after(left if left > 0 else None):
                await wait_detached(batch.signal.arm())
        if not batch.rows:
            return
        current_client.set(client := Client())
        client.numbered = batch.numbered
        try:
            arrays = await self._deliverable(batch)
            await wait_detached(before)
            self._queued -= batch.rows
            rows, batch.rows = batch.rows, 0
            self._sinking = anyio.get_current_task().id
            try:
                result = await self._sink(arrays)
            finally:
                self._sinking = None
            check_result(result, rows)
            for index, future in batch.shares:
                future.finish(
                    None if result is None else await share(self._operation, result, index)
                )
                await pace()
        except Exception as error:
            await self._note_failure(batch, error)
            for _, future in batch.shares:
                if not future.done:
                    future.fail(error)

    async def _note_failure(self, batch: _Batch, error: Exception) -> None:
        if isinstance(error, NumberingError):
            self._counters.add(refusals=len(batch.shares))
            return
        if isinstance(error, ColumnsError) or len(batch.shares) > 1:
            blame(error, None)  # a client that is told so would not send its good rows again
        self._counters.add(failures=1)
        await log_failure(self._operation.proactor, "a batch failed", error)

    def _ended(self, task: Task[None], batch: _Batch) -> None:
        self._tasks.remove(task)
        self._queued -= batch.rows
        batch.due, batch.arrays = True, {}
        batch.parts.clear()
        if self._filling is batch:
            self._filling = None
        for _, future in batch.shares:
            if not future.done:
                future.fail(RuntimeError("the batch was cancelled before the sink was done"))
        self._seats.release(0)

    async def _deliverable(self, batch: _Batch) -> Tensors:
        arrays = await self._fixed_columns(batch)
        if not self._variable:
            return arrays
        joined = {name: await self._joined(parts) for name, parts in batch.parts.items()}
        [placed] = await self._operation.with_transfer(place_columns, self._destination, [joined])
        arrays |= placed
        return {name: arrays[name] for name in self._specs}

    async def _fixed_columns(self, batch: _Batch) -> Tensors:
        gathered = {name: array[: batch.rows] for name, array in batch.arrays.items()}
        operation, destination = self._operation, self._destination
        if destination is self._gathering:
            return gathered
        arrays = {}
        for name, spec in self._fixed.items():
            arrays[name] = await operation.allocate(destination, _layout(spec, batch.rows))
            source = self._gathering.own(gathered[name])
            await operation.copy(destination.own(arrays[name]), source)
        self._spare.append(batch.arrays)
        return arrays
