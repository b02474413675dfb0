"""`open_writer` and `Writer`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from .._core import (
    Array,
    Casts,
    DType,
    DTypes,
    HostArray,
    Layout,
    Limits,
    Overflow,
    Shape,
    TensorIOError,
    TensorSpec,
    byte_view,
    check_name,
    check_tensor_bytes,
    check_tensor_count,
    drop_bytes,
    is_variable_spec,
    listing,
    native,
    quote,
    trusted_spec,
    view_of,
)
from .._devices import Operand, check_no_objects, is_plain_array, operand
from .._engine import Transfer
from .._formats import SAFETENSORS, WriteOptions, npy_header
from .._io import INLINE_BYTES, PIECE_BYTES, Writing
from .._native import Cast
from .._reading import message_head
from .._runtime import (
    Cancelled,
    FifoLock,
    Future,
    LoopScheduler,
    Place,
    Task,
    cancel_and_wait,
    current_scheduler,
    host_empty,
    on_calling_thread,
    pace,
    wait_detached,
)
from .._writing import (
    Target,
    TargetLike,
    checked_metadata,
    checked_specs,
    stored_dtype,
    total_bytes,
)
from .handle import Handle
from .operation import Operation, Progress
from .pool import ProactorPool
from .saving import plain_tensors

_JOINED_BYTES = 16 << 10
_PLAIN_BYTES = 16 << 20
"""Up to this size, an array whose bytes lie as they are stored is written without a plan."""


class Writer(Handle):
    """Writes tensors one after another; get one from `open_writer`.

    Calls from several tasks take turns.

    A regular file or an object is replaced when the writer closes cleanly, and left as it was
    otherwise. Any other target is given each tensor by the time `write` returns. A `write` that
    fails or is cancelled after moving bytes breaks the writer; one that is refused changes nothing.
    A regular file is written behind the caller, so a later call may be the one to report a failure.
    """

    _kind = "writer"

    def __init__(
        self,
        _operation: Operation,
        _target: Target,
        _specs: list[TensorSpec] | None,
        _casts: Casts | None = None,
    ) -> None:
        super().__init__(_operation)
        self._casts = _casts
        self._target = _target
        self._specs = _specs
        self._count = 0
        self._stored = 0  # whole writes that `_run` has seen through, whatever came of their calls
        self._last: tuple[DType, Shape, bytes] | None = None
        self._mutex = FifoLock()
        self._task: Future[None] | None = None
        self._broken: str | None = None
        self._aborted = self._told = False

    async def _open(self) -> None:
        operation, specs, target = self._operation, self._specs, self._target
        operation.pool.check_open()
        check_tensor_count(operation.limits, len(specs or ()))
        output = self._output = target.output(write_behind=True)

        async def begin(transfer: Transfer) -> None:
            await output.open(transfer, specs, any_order=False)
            await output.start(transfer)
            if specs is not None:
                transfer.meter.expect(await total_bytes(specs))

        try:
            await operation.run(target.place, begin, small=target.small)
        except BaseException:
            await output.aclose()
            raise
        piped = target.place is Place.LANE and not output.local
        self._place = Place.POOL_LOOP if piped else target.place

    def _check_whole(self) -> None:
        if self._aborted:
            raise ValueError("the writer is closed")
        if self._broken is not None:
            self._told = True
            raise TensorIOError(
                f"{self._output.label}: the writer is broken, because {self._broken}"
            )

    def _spec(self, source: Operand | HostArray, name: str | None) -> TensorSpec:
        spec, limits = self._next_spec(source, name), self._operation.limits
        if limits.max_tensor_bytes is not None:
            check_tensor_bytes(limits, spec.name, spec.nbytes, verified=True)
        return spec

    def _next_spec(self, source: Operand | HostArray, name: str | None) -> TensorSpec:
        specs, index, dtype = self._specs, self._count, source.dtype
        if name is not None:
            check_name(name)
            self._target.check_name(name)
        if specs is None:
            name = f"arr_{index}" if name is None else name
        elif index == len(specs):
            raise ValueError(f"all {len(specs):,} tensors in specs have been written")
        elif name is not None and name != specs[index].name:
            expected = quote(specs[index].name)
            raise ValueError(f"the next tensor in specs is {expected}, not {quote(name)}")
        else:
            name = specs[index].name
        dtype = stored_dtype(self._target.format, self._casts, name, dtype)
        if specs and (native(dtype), source.shape) != (
            native(specs[index].dtype),
            specs[index].shape,
        ):
            raise ValueError(
                f"tensor {quote(name)} is declared as {specs[index].dtype} {specs[index].shape}, "
                f"but the array is {source.dtype} {source.shape}"
            )
        return TensorSpec(name, dtype, source.shape)

    def _cast_if_small(self, array: HostArray, name: str | None) -> HostArray | Operand:
        """A small array is cast here, which is quicker than a hop. A large one needs a plan."""
        if (spec := self._next_spec(array, name)).dtype == array.dtype:
            return array
        if array.nbytes > INLINE_BYTES:
            return operand(array, "array")
        overflow, label = self._operation.overflow, self._output.label
        cast = Cast(spec.dtype, array.dtype, overflow, label, spec.name)
        cast.apply(result := np.empty(array.shape, spec.dtype), array)
        return result

    async def write(self, array: Array, name: str | None = None) -> None:
        """Write the next tensor. The array may be changed once this returns.

        Args:
            array: Of NumPy, CuPy, torch or DLPack, with any strides.
            name: With `specs`, it must be the next one's. npy does not store it, and refuses it
                unless `format` or the target's suffix has chosen npy.

        Raises:
            ValueError: The array is not the next in `specs`, or the format cannot hold it.
            TensorIOError: An earlier call broke the writer.
        """
        self._check_usable()
        source = array if is_plain_array(array) else operand(array, "array")
        async with self._mutex:
            await pace()
            self._check_whole()
            self._operation.pool.check_open()
            if self._casts is not None and not isinstance(source, Operand):
                source = self._cast_if_small(source, name)
            await self._write_record(source, name)
            self._count += 1
            self._operation.report()

    async def _write_record(self, source: HostArray | Operand, name: str | None) -> None:
        if isinstance(source, Operand):
            await self._write_planned(source, name)
        elif source.nbytes > _PLAIN_BYTES or (head := self._head(source, name)) is None:
            await self._write_planned(operand(source, "array"), name)
        else:
            await self._write_plain(head, [source], source.nbytes, (source, name))

    def reserve(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, name: str | None = None
    ) -> AbstractAsyncContextManager[HostArray]:
        """An array of `shape` and `dtype` to fill, with `async with`. Leaving writes it.

        It is a NumPy array with arbitrary values, and is read-only after the block. If the block
        fails, nothing is written. Other calls may be made meanwhile, and their tensors come first.

        Over [shared memory](ingest.md#one-host), a large one is the very memory that the receiver
        gets, unless a view or an export of it outlives the block. Otherwise it is copied.

        Args:
            name: As for `write`.
        """
        return self._lending(self._reserved(shape, dtype, name), name)

    def _reserved(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, name: str | None
    ) -> Layout:
        """Refuse now, before it is filled, what could never be written."""
        self._check_usable()
        self._check_whole()
        spec = TensorSpec("" if name is None else name, dtype, shape)
        check_no_objects(spec.dtype, "the array")
        check_tensor_bytes(self._operation.limits, name, spec.nbytes, verified=True)
        if name is not None:
            self._target.check_name(name)
        return Layout.of(spec.dtype, spec.shape)

    @asynccontextmanager
    async def _lending(self, layout: Layout, name: str | None) -> AsyncIterator[HostArray]:
        await pace()
        array = host_empty(layout.shape, layout.dtype)
        try:
            yield array
        finally:
            array.flags.writeable = False
        await self.write(array, name)

    async def send(
        self, tensors: Mapping[str, Array], *, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a message: named tensors and strings, as one whole safetensors file.

        The writer's format must be npy, and `write` may come between messages. The arrays may be
        changed once this returns.

        Args:
            tensors: Arrays, `Ragged`s or text, as `save` takes them.
            metadata: Strings by name, which the receiver finds in `Message.metadata`.

        Raises:
            ValueError: safetensors cannot hold a dtype.
            TensorIOError: An earlier call broke the writer.
        """
        self._check_usable()
        if not self._target.format.repeats or self._specs is not None:
            raise ValueError("messages need a writer of npy records, without specs")
        if not isinstance(tensors, (dict, Mapping)):
            raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
        operation, strings = self._operation, checked_metadata(metadata)
        async with self._mutex:
            arrays, marks = await plain_tensors(tensors, operation.pool.choose)
            await pace()
            self._check_whole()
            operation.pool.check_open()
            casts = self._casts and replace(self._casts, floats_only=True)
            specs = [
                trusted_spec(name, stored_dtype(SAFETENSORS, casts, name, each.dtype), each.shape)
                for name, each in arrays.items()
            ]
            describe = partial(message_head, specs, strings | marks)
            head, order = (
                describe() if len(specs) <= 64 else await operation.proactor.offload(describe)
            )
            items, nbytes = (
                [(spec, arrays[spec.name]) for spec in order],
                sum(s.nbytes for s in specs),
            )
            check_tensor_bytes(operation.limits, None, nbytes, verified=True)
            await self._write_message(head, items, nbytes)
            operation.report()

    async def _write_message(
        self, head: bytes, items: Sequence[tuple[TensorSpec, HostArray | Operand]], nbytes: int
    ) -> None:
        plain = [
            a for s, a in items if type(a) is np.ndarray and a.dtype == s.dtype and a.dtype.isnative
        ]
        if len(plain) == len(items) <= 64 and nbytes <= _PLAIN_BYTES:
            await self._write_plain(head, plain, nbytes, None)
        else:
            await self._operation.locate([each for _, each in items if type(each) is Operand])
            store = partial(self._store, self._output.write_message)
            work = partial(self._operation.with_transfer, store, head, items)
            await self._run(work, "a message", small=False)

    async def _write_plain(
        self,
        head: bytes,
        arrays: list[HostArray],
        nbytes: int,
        record: tuple[HostArray | Operand, str | None] | None,
    ) -> None:
        """`record` is the tensor and its name, unless this is a message."""
        if nbytes <= _JOINED_BYTES:
            views = [view_of(b"".join([head, *[array.tobytes() for array in arrays]]))]
        else:
            views = [view_of(head), *[byte_view(array) for array in arrays if array.nbytes]]
        small = nbytes <= PIECE_BYTES
        count = self._output.write_now(views) if small else 0
        if count < len(head) + nbytes:
            drop_bytes(views, count)
            rest = partial(self._store, self._output.write_rest, views)
            what = "a message" if record is None else self._spec(*record)
            await self._run(rest, what, small=small, begun=count > 0)
        self._operation.meter.add(nbytes)

    def _head(self, array: HostArray, name: str | None) -> bytes | None:
        """As `Output.head`. Once a nameless npy record has passed, so do others of its dtype."""
        last, shape = self._last, array.shape
        if last and name is None and array.dtype is last[0]:
            if shape == last[1]:
                return last[2]
            if self._operation.limits.max_tensor_bytes is None:
                self._last = last[0], shape, npy_header(last[0], shape, fortran=False)
                return self._last[2]
        head = self._output.head(self._spec(array, name))
        fixed = array.dtype.names is None  # fields can be renamed in place
        if (
            head is not None
            and fixed
            and self._specs is None
            and self._casts is None
            and not self._target.format.stores_names
        ):
            self._last = array.dtype, array.shape, head
        return head

    def _deferrable(self) -> tuple[DType, Shape] | None:
        """The dtype and shape of nameless records that cannot be refused, and are not yet seen."""
        unseen = self._output.private and self._output.local and self._operation.reporter is None
        return self._last[:2] if unseen and self._last and self._closed is None else None

    async def _write_planned(self, source: Operand, name: str | None) -> None:
        spec = self._spec(source, name)
        await self._operation.locate([source])
        small = spec.nbytes <= INLINE_BYTES and not (source.backend and source.backend.staged)
        store = partial(self._store, self._output.write)
        work = partial(self._operation.with_transfer, store, [(spec, source)])
        await self._run(work, spec, small=small)

    async def _store(self, write: Callable[..., Awaitable[None]], *arguments: object) -> None:
        await write(*arguments)
        self._stored += 1

    async def _run(
        self,
        work: Callable[[], Awaitable[None]],
        what: str | TensorSpec,
        *,
        small: bool,
        begun: bool = False,
    ) -> None:
        """Run one write.

        `begun` says that bytes have moved already, so that any failure breaks the writer.
        """
        operation, scheduler, stored = self._operation, current_scheduler(), self._stored
        self._check_whole()
        try:
            operation.pool.check_open()
            if small and self._output.local:  # it waits for nothing but workers
                await work()
            elif small and isinstance(scheduler, LoopScheduler):
                task = self._task = Task(work)
                operation.pool.track(task, operation.proactor, background=False)
                await task.run_here(scheduler)
            else:
                self._task = operation.start(self._place, work)
                await operation.wait(self._task)
        except BaseException as error:
            if begun or not self._output.intact or self._stored != stored:
                what = what if isinstance(what, str) else f"writing tensor {quote(what.name)}"
                self._told = isinstance(error, Exception)
                self._broken = f"{what} {'failed' if self._told else 'was cancelled'} part-way"
            if isinstance(error, Cancelled) and self._aborted:
                raise ValueError("the writer was closed during this call") from None
            raise
        finally:
            self._task = None

    async def flush(self) -> None:
        """Pass on all that was written; with `durable=True`, wait until it is on the disk.

        Raises:
            io.UnsupportedOperation: It is `durable`, and its file appears only when it closes.
        """
        self._check_usable()
        async with self._mutex:
            await pace()
            await self._run(
                self._output.flush, "a flush", small=isinstance(current_scheduler(), LoopScheduler)
            )

    async def _flush_within_call(self) -> None:
        """From the progress callback, in the turn of the call that reports."""
        if (task := self._task) is not None:
            await wait_detached(task)
        if self._closed is None:
            try:
                await self._run(self._output.flush, "a flush", small=False)
            finally:
                self._task = task

    async def _close(self, error: BaseException | None) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._operation.finish_report, complete=False)
            steps.push_async_callback(self._output.aclose)
            steps.push_async_callback(self._mutex.idle)
            steps.push_async_callback(self._abort)
            if error is None:
                if self._mutex.line and not (self._output.local or self._output.private):
                    # A write that waits for a peer may never end, so closing interrupts it.
                    await self._abort()
                    await self._mutex.idle()
                    self._aborted = False
                async with self._mutex:
                    await self._finish()

    async def _abort(self) -> None:
        self._aborted = True
        await cancel_and_wait([self._task] if self._task else [])

    async def _finish(self) -> None:
        if self._broken is not None and self._told and not self._output.private:
            return
        self._check_whole()
        if self._specs is not None and self._count < len(self._specs):
            missing = listing([spec.name for spec in self._specs[self._count :]])
            raise ValueError(
                f"{self._output.label}: these declared tensors were not written: {missing}"
            )
        await self._run(
            partial(self._operation.with_transfer, self._output.prepare),
            "closing",
            small=self._target.small,
        )
        await self._output.__aexit__(None)


def open_writer(
    target: TargetLike,
    *,
    specs: Iterable[TensorSpec] | Mapping[str, TensorSpec] | None = None,
    dtype: DTypes = None,
    overflow: Overflow = "error",
    metadata: Mapping[str, str] | None = None,
    append: bool = False,
    durable: bool | None = None,
    checksum: bool = False,
    atomic: bool = True,
    compress: bool = False,
    max_shard_bytes: int | None = None,
    layout: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Writer:
    """A writer to `target`, to use with `async with`.

    The format is `format`, else that of the target's suffix, else safetensors if there are
    `specs`, else npy. The arguments that are not listed here are those of `save`.

    Args:
        specs: The tensors that will be written, in order. safetensors and HDF5 need them.
        dtype: Cast the arrays, and `specs`, as `save` does; in npy, one dtype applies to all.
        append: Add npy records to the file at a path. Each is there once `write` has returned. A
            last record that a killed writer left cut short is removed first.
        durable: As for `save`, on closing. With True, `flush` also waits for the disk.
    """
    options = WriteOptions(checked_metadata(metadata), checksum, compress, layout)
    writing = Writing(durable=durable, atomic=atomic, append=append)
    named = specs is not None
    where = Target(target, format, options, writing, max_shard_bytes, storage_options, named=named)
    declared = None if specs is None else list(on_calling_thread(checked_specs, specs).values())
    for spec in filter(is_variable_spec, declared or ()):
        raise ValueError(f"tensor {quote(spec.name)} varies in length; use save, or send")
    casts = Casts.of(dtype, floats_only=where.format.stores_names)
    if casts is not None and declared is not None:
        casts.check_names(dict.fromkeys(spec.name for spec in declared), "specs")
    if declared is not None:
        declared = [
            trusted_spec(s.name, stored_dtype(where.format, casts, s.name, s.dtype), s.shape)
            for s in declared
        ]
    return Writer(
        Operation("bytes_written", pool, limits, progress, overflow), where, declared, casts
    )
