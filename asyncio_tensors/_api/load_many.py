"""`load_many`: small files go to a worker in batches, and the rest to the engine, a few at once."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._core.dtypes import Array
from .._core.limits import Limits
from .._devices.host import HOST
from .._devices.operands import Operand, operand
from .._formats.base import Format
from .._runtime.futures import Future
from .._runtime.pacing import Pacer
from .._runtime.tasks import stop, wait
from .._streams.remote import Access
from .._streams.resolve import local_path, resolve_source
from .._transfer.copy import place
from .._transfer.loading import load_one
from .._transfer.placement import Destination
from .._transfer.small_files import BATCH_FILES, read_small_files
from .call import Call
from .devices import DeviceChoice, DeviceLike
from .load import SourceLike, expected_format, from_source, suits_one_job
from .pool import ProactorPool
from .progress import Progress

_OPEN_SOURCES = 16


class _Many:
    def __init__(
        self,
        call: Call,
        sources: Sequence[SourceLike],
        outs: Sequence[Operand | None],
        destination: Destination,
        format: Format | None,
        access: Access,
    ) -> None:
        self._call = call
        self._sources = sources
        self._outs = outs
        self._destination = destination
        self._format = format
        self._access = access
        self._results: list[Array] = [None] * len(sources)
        self._batches: deque[tuple[range, Future[Any]]] = deque()
        self._tasks: dict[Future[Any], int | list[int]] = {}
        self._streams: dict[int, Future[Any]] = {}

    async def run(self) -> list[Array]:
        # Batches wait on the host for their turn, so only a few go ahead of a device.
        on_host = self._destination.backend is HOST
        ahead = 2 * (self._call.proactor.workers.limit or 1) if on_host else 2
        pacer = Pacer()
        try:
            for start in range(0, len(self._sources), BATCH_FILES):
                self._submit(range(start, min(start + BATCH_FILES, len(self._sources))))
                if len(self._batches) > ahead:
                    await wait(self._batches[ahead // 2][1])  # wake once for several
                    while self._batches and self._batches[0][1].done:
                        await self._collect()
                await pacer.step()
            while self._batches:
                await self._collect()
            await self._wait_until(0)
        finally:
            await stop([*(job for _, job in self._batches), *self._tasks])
        return self._results

    def _submit(self, indices: range) -> None:
        outs = self._outs[indices.start : indices.stop]
        paths = [
            local_path(self._sources[index]) if suits_one_job(self._format, out) else None
            for index, out in zip(indices, outs, strict=True)
        ]
        quick, limits = self._call.proactor.quick, self._call.limits
        job = quick.submit(
            read_small_files,
            [(*each, limits) for each in zip(paths, outs, strict=True)],
            weight=len(paths),
        )
        self._batches.append((indices, job))

    async def _collect(self) -> None:
        call = self._call
        indices, job = self._batches[0]
        arrays = await wait(job)
        self._batches.popleft()
        self._results[indices.start : indices.stop] = arrays
        call.meter.add(sum(array.nbytes for array in arrays if array is not None))
        if self._destination.backend is not HOST:
            fresh = [i for i in indices if self._results[i] is not None and self._outs[i] is None]
            if fresh:
                await self._wait_until(2)
                work = call.bound(place, self._destination, [self._results[i] for i in fresh])
                self._tasks[call.start(work)] = fresh
        for index, array in zip(indices, arrays, strict=True):
            if array is None:
                await self._start(index)
        call.report()

    async def _start(self, index: int) -> None:
        call, source = self._call, self._sources[index]
        await self._wait_until(_OPEN_SOURCES - 1)
        # A stream that is listed twice gives its records in order.
        while self._streams.get(id(source)) in self._tasks:
            await self._wait_until(len(self._tasks) - 1)
        opener = resolve_source(source, self._access)
        arguments = (None, self._outs[index], self._destination)
        call.proactor = call.pool.choose(self._destination.backend.node)
        work = call.bound(from_source, opener, self._format, True, load_one, *arguments)
        task = call.start(work, tied=opener.tied)
        self._tasks[task] = index
        if not opener.name and not isinstance(source, bytes):
            self._streams[id(source)] = task

    async def _wait_until(self, running: int) -> None:
        while True:
            woken = self._call.signal.arm()
            for task in [task for task in self._tasks if task.done]:
                where = self._tasks.pop(task)
                if isinstance(where, int):
                    self._results[where] = task.result()
                else:
                    for index, array in zip(where, task.result(), strict=True):
                        self._results[index] = array
            if len(self._tasks) <= running:
                return
            self._call.report()
            await wait(woken)


async def _operands(out: Sequence[Array] | Array, count: int) -> list[Operand | None]:
    if len(out) != count:
        raise ValueError(f"there are {count:,} sources, but out has {len(out):,} arrays")
    stacked = hasattr(out, "shape")
    operands: list[Operand | None] = []
    pacer = Pacer()
    for index in range(count):
        array = out[index, ...] if stacked else out[index]  # type: ignore[call-overload]
        target = None if array is None else operand(array, f"out[{index}]", writable=True)
        operands.append(target)
        if target is None or target.span.gpu is None:  # see named_operands
            await pacer.step()
    return operands


async def load_many(
    sources: Iterable[SourceLike],
    *,
    out: Sequence[Array] | Array | None = None,
    device: DeviceLike = None,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> list[Array]:
    """`load` each source, and return the tensors in order. The first error stops the rest.

    This is much faster than a `load` for each, if the files are small. The arguments that are not
    listed here are those of `load`.

    Args:
        out: An array to fill for each source, or one array whose first axis runs over them.
    """
    if local_path(sources) is not None or isinstance(sources, (str, bytes, bytearray, memoryview)):
        raise TypeError("sources must be a list of sources; for one, use load")
    expected, choice = expected_format(format), DeviceChoice(device)
    async with Call("bytes_read", pool, limits, progress) as call:
        if isinstance(sources, (list, tuple)):
            listed = list(sources)
        else:
            listed = await _drain(sources)
        outs = [None] * len(listed) if out is None else await _operands(out, len(listed))
        destination = await choice.open(call)
        if out is not None:
            await call.locate(filter(None, outs), destination if choice.given else None)
        call.meter.shared = True
        return await _Many(
            call, listed, outs, destination, expected, Access(headers, storage_options)
        ).run()


async def _drain(sources: Iterable[SourceLike]) -> list[SourceLike]:
    listed = []
    pacer = Pacer()
    for source in sources:
        listed.append(source)
        await pacer.step()
    return listed
