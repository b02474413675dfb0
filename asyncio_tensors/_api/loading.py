"""`load`, `load_dict` and `load_many`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy.typing as npt

from .._core import (
    Array,
    CastError,
    Casts,
    DTypes,
    HostArray,
    Limits,
    Overflow,
    check_name,
    listing,
    quote,
    quote_path,
)
from .._devices import HOST, Operand, operand
from .._engine import Destination, Overlaps, place
from .._formats import Format, expected_format
from .._io import Access, local_path
from .._reading import SmallFiles, load_named, load_one, load_small, small_path, source_opener
from .._runtime import (
    Future,
    LoopScheduler,
    Place,
    Prefetcher,
    cancel_and_wait,
    current_scheduler,
    on_calling_thread,
    pace,
    wait_detached,
)
from .devices import DeviceChoice, DeviceLike
from .operation import Operation, Progress
from .pool import ProactorPool

SourceLike: TypeAlias = object
"""A path, a URL, a buffer, a binary file, a socket, a byte stream, or an async iterable."""


async def load(
    source: SourceLike,
    name: str | None = None,
    *,
    region: object = None,
    out: Array | None = None,
    device: DeviceLike = None,
    dtype: npt.DTypeLike | None = None,
    cast: bool = False,
    overflow: Overflow = "error",
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Array:
    """Read one tensor.

    Without a `name`, a stream gives its next record and loses no byte after it; a path or buffer
    must hold exactly one tensor. Once a cancelled call has returned, nothing touches `out`.

    Args:
        source: A path, a URL, a bytes-like object, a binary file object, a socket, an
            `asyncio.StreamReader`, an anyio or trio byte stream, an async iterable of bytes, a
            `Readable` or a `RangeReadable`. What the caller opened stays open.
        name: Which tensor. Records without names are called `arr_0`, `arr_1` and so on.
        region: The part to read: NumPy's basic indexing, such as `np.s_[:, 256:512]`, or an array
            of row numbers. Where the source can seek, it is read by byte ranges. Of a `Ragged`, it
            chooses rows.
        out: An array to fill and return. It must match in shape, dtype and device.
        device: Where the result goes; by default, where `out` is, or else into NumPy. See
            `get_device` for the names.
        dtype: Cast the values to this as they arrive, rounding as NumPy's `astype` does.
        cast: Let `out` have another dtype, to which the values are cast.
        overflow: What a cast does with a value outside the new dtype's range: "error" raises
            `CastError`, "saturate" gives the nearest value in range, and "allow" gives what
            `astype` does.
        headers: HTTP headers, for an http(s) or hf URL. They go to that URL's host alone.
        storage_options: For a URL: `timeout`, `retries`, and the settings of its store.
        format: Refuse any other than this: "npy", "npz", "safetensors", "hdf5", "torch",
            "gguf" or "megengine". The format is told by content, never by suffix.
        limits: Bounds on what the source's headers may ask for.
        pool: By default, one that all calls share.
        progress: True for a bar, or a function that is called on the caller's loop with the bytes
            done and the bytes in all, which is None while unknown.

    Raises:
        EndOfTensors: The source has no more bytes.
        KeyError: It has no tensor of that name.
        FormatError: It is not a tensor file, or is damaged.
        CastError: A value does not fit the dtype that it is cast to.
    """
    if name is not None:
        check_name(name)
    expected, choice = expected_format(format), DeviceChoice(device)
    target = None if out is None else operand(out, "out", writable=True, cast=cast)
    casts = None if dtype is None else Casts.exactly(dtype)
    async with Operation("bytes_read", pool, limits, progress, overflow) as operation:
        destination = await choice.open(operation, casts)
        if target is not None:
            await operation.locate([target], destination if choice.given else None)
        plain = name is None and region is None and casts is None
        if plain and (path := small_path(source, expected, target)):
            array = await load_small(operation.proactor, path, target, operation.limits)
            if array is not None:
                operation.meter.total = array.nbytes
                operation.meter.add(array.nbytes)
                if target is None and destination.backend is not HOST:
                    [array] = await operation.run(Place.LANE, place, destination, [array])
                return array
        opener = source_opener(source, Access(headers, storage_options))
        arguments = opener, expected, destination, target, name, region
        return await operation.run(opener.place, load_one, *arguments, small=opener.small)


async def named_operands(
    arrays: Mapping[str, Array], role: str, *, writable: bool, cast: bool = False
) -> dict[str, Operand]:
    operands = {}
    for name in list(arrays):
        check_name(name)
        operands[name] = operand(
            arrays[name], f"{role}[{quote(name)}]", writable=writable, cast=cast
        )
        if operands[name].span.gpu is None:  # another task may change the current CUDA stream
            await pace()
    return operands


async def load_dict(
    source: SourceLike,
    names: Iterable[str] | None = None,
    *,
    regions: Mapping[str, object] | None = None,
    skip_unreadable: bool = False,
    out: Mapping[str, Array] | None = None,
    device: DeviceLike = None,
    dtype: DTypes = None,
    cast: bool = False,
    overflow: Overflow = "error",
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> dict[str, Array]:
    """Read the tensors called `names`, in that order; or all of them, in the file's.

    The source may also be a sharded checkpoint's folder or index, or a `ShardWriter`'s folder,
    whose columns are its tensors. The arguments that are not listed here are those of `load`.

    Args:
        regions: The part to read of some tensors, by name, each as `load`'s `region`.
        skip_unreadable: Without `names`, leave out what cannot be read, such as a sparse tensor or
            bytes after the last one. `Archive.unreadable` lists those.
        dtype: One dtype for the floating-point tensors, or a dtype for some tensors by name.
        out: Arrays to fill, by name; other tensors get new arrays on `device`. Whatever is
            missing or mismatched is named before anything is written, unless the source is a
            stream of npy records that cannot seek. A name that is missing is allowed if its array
            is the very memory of one that is there, as tied weights are. With `names`, arrays
            for other tensors are left alone.

    Raises:
        EndOfTensors: The source has no bytes.
        KeyError: A name in `names` is not there; or without those, in `out`, `regions` or `dtype`.
        FormatError: The source is damaged; or without `names`, holds something that cannot be read.
    """
    wanted = None if names is None else name_list(names)
    if out is not None and not isinstance(out, Mapping):
        raise TypeError(f"out must map names to arrays, not be a {type(out).__name__}")
    if regions is not None and not isinstance(regions, Mapping):
        raise TypeError(f"regions must map names to indices, not be a {type(regions).__name__}")
    expected, choice = expected_format(format), DeviceChoice(device)
    opener = source_opener(source, Access(headers, storage_options))
    casts = None if dtype is None else Casts.of(dtype, floats_only=True)
    indices = dict(regions or {})
    if out is not None and wanted is not None:
        out = {name: out[name] for name in wanted if name in out}
    outs = await named_operands(out or {}, "out", writable=True, cast=cast)
    async with Operation("bytes_read", pool, limits, progress, overflow) as operation:
        destination = await choice.open(operation, casts)
        await operation.locate(outs.values(), destination if choice.given else None)
        return await operation.run(
            opener.place,
            load_named,
            opener,
            expected,
            destination,
            outs,
            wanted,
            indices,
            skip_unreadable,
            small=opener.small,
        )


def name_list(names: Iterable[str]) -> list[str]:
    if isinstance(names, (str, bytes)):
        raise TypeError(f"names must be a list of names; for one, pass [{quote(names)}]")
    wanted = list(names) if isinstance(names, (list, tuple)) else on_calling_thread(list, names)
    if not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"names must all be str, not {listing(wanted)}")
    return wanted


_OPEN_SOURCES = 16
_BATCHES, _BATCHES_FOR_A_DEVICE = 8, 3
"""How many are in flight. Those for a device or a cast wait on the host for their turn."""


class _Many:
    """One call of `load_many`.

    Small files go to the core in batches, and the rest to the engine, a few at once.
    """

    def __init__(
        self,
        operation: Operation,
        sources: Sequence[SourceLike],
        outs: Sequence[Operand | None],
        destination: Destination,
        format: Format | None,
        access: Access,
    ) -> None:
        self._operation = operation
        self._sources = sources
        self._outs = outs
        self._destination = destination
        self._format = format
        self._access = access
        self._results: list[Array] = [None] * len(sources)
        self._tasks: dict[Future[Any], int | list[int]] = {}
        self._streams: dict[int, Future[Any]] = {}

    async def run(self) -> list[Array]:
        operation, casts = self._operation, self._destination.casts
        paths = (
            None if casts and out else small_path(source, self._format, out)
            for source, out in zip(self._sources, self._outs, strict=True)
        )
        depth = _BATCHES if self._destination.takes_as_stored else _BATCHES_FOR_A_DEVICE
        files = SmallFiles(paths, self._outs, operation.limits, depth)

        def submit() -> Future[Any] | None:
            return None if (job := files.job()) is None else operation.proactor.submit_here(job)

        batches = Prefetcher(submit, depth)
        try:
            async for batch in batches:
                await self._collect(await files.decode(batch))
                await pace()
            await self._wait_until(0)
        finally:
            await cancel_and_wait([*batches.running, *self._tasks])
        return self._results

    async def _collect(self, arrays: dict[int, HostArray | None]) -> None:
        operation, results, nbytes, others = self._operation, self._results, 0, []
        for index, array in arrays.items():
            if array is None:
                others.append(index)
            else:
                results[index] = array
                nbytes += array.nbytes
        operation.meter.add(nbytes)
        if not self._destination.takes_as_stored:
            fresh = [i for i in arrays if results[i] is not None and self._outs[i] is None]
            if fresh:
                await self._wait_until(2)
                work = partial(self._place, fresh)
                self._tasks[operation.start(Place.LANE, work)] = fresh
        for index in others:
            await self._start(index)
        operation.report()

    async def _place(self, indices: list[int]) -> list[Array]:
        arrays = [self._results[index] for index in indices]
        run, destination = self._operation.with_transfer, self._destination
        try:
            return await run(place, destination, arrays)
        except CastError:  # which cannot tell the file
            for index, array in zip(indices, arrays, strict=True):
                label = quote_path(local_path(self._sources[index]) or "")
                await run(place, destination, [array], None, label)
            raise

    async def _start(self, index: int) -> None:
        operation, source, destination = self._operation, self._sources[index], self._destination
        await self._wait_until(_OPEN_SOURCES - 1)
        # A stream that is listed twice gives its records in order.
        while self._streams.get(id(source)) in self._tasks:
            await self._wait_until(len(self._tasks) - 1)
        opener, out = source_opener(source, self._access), self._outs[index]
        operation.proactor = operation.pool.choose(destination.backend.node)
        work = partial(operation.with_transfer, load_one, opener, self._format, destination, out)
        task = operation.start(opener.place, work)
        self._tasks[task] = index
        if not opener.name and not isinstance(source, bytes):
            self._streams[id(source)] = task

    async def _wait_until(self, running: int) -> None:
        while True:
            woken = self._operation.wakeup.arm()
            for task in [task for task in self._tasks if task.done]:
                where = self._tasks.pop(task)
                if isinstance(where, int):
                    self._results[where] = task.result()
                else:
                    for index, array in zip(where, task.result(), strict=True):
                        self._results[index] = array
            if len(self._tasks) <= running:
                return
            self._operation.report()
            await wait_detached(woken)


async def _listed(sources: Iterable[SourceLike]) -> list[SourceLike]:
    if isinstance(sources, (list, tuple)):
        return list(sources)
    if not isinstance(current_scheduler(), LoopScheduler):
        return on_calling_thread(list, sources)
    listed = []
    for source in sources:
        listed.append(source)
        await pace()
    return listed


async def _operands(out: Sequence[Array] | Array, count: int, cast: bool) -> list[Operand | None]:
    if len(out) != count:
        raise ValueError(f"there are {count:,} sources, but out has {len(out):,} arrays")
    stacked = hasattr(out, "shape")
    operands: list[Operand | None] = []
    for index in range(count):
        array = out[index, ...] if stacked else out[index]  # type: ignore[call-overload]
        target = (
            None if array is None else operand(array, f"out[{index}]", writable=True, cast=cast)
        )
        operands.append(target)
        if target is None or target.span.gpu is None:  # see named_operands
            await pace()
    return operands


async def load_many(
    sources: Iterable[SourceLike],
    *,
    out: Sequence[Array] | Array | None = None,
    device: DeviceLike = None,
    dtype: npt.DTypeLike | None = None,
    cast: bool = False,
    overflow: Overflow = "error",
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> list[Array]:
    """`load` each of `sources`, and return the tensors in order. The first error stops the rest.

    This is much faster than a `load` for each, if the files are small. The arguments that are not
    listed here are those of `load`.

    Args:
        out: An array to fill for each source, or one array whose first axis runs over them.
    """
    if local_path(sources) is not None or isinstance(sources, (str, bytes, bytearray, memoryview)):
        raise TypeError("sources must be a list of sources; for one, use load")
    expected, choice = expected_format(format), DeviceChoice(device)
    async with Operation("bytes_read", pool, limits, progress, overflow) as operation:
        listed = await _listed(sources)
        outs: list[Operand | None]
        outs = [None] * len(listed) if out is None else await _operands(out, len(listed), cast)
        destination = await choice.open(operation, Casts.exactly(dtype))
        if out is not None:
            await operation.locate(filter(None, outs), destination if choice.given else None)
        operation.meter.shared = True
        apart = out is None or hasattr(out, "shape")
        given = {} if apart else {index: each for index, each in enumerate(outs) if each}
        overlaps = Overlaps(given, "out[{}]".format)
        await overlaps.find()
        for index, private in overlaps.private.items():
            outs[index] = private
        access = Access(headers, storage_options)
        arrays = await _Many(operation, listed, outs, destination, expected, access).run()
        if overlaps.private:
            await operation.run(Place.LANE, overlaps.deliver)
            for index in overlaps.private:
                arrays[index] = given[index].array
        return arrays
