"""`open_writer`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import numpy as np

from .._core.dtypes import Array, DType, HostArray, Shape, native
from .._core.errors import TensorIOError
from .._core.limits import Limits, check_tensor_bytes, check_tensor_count
from .._core.spec import TensorSpec
from .._core.text import listing, quote
from .._devices.host import backend_of
from .._devices.operands import Operand, operand
from .._formats.base import Options
from .._runtime.futures import Withdrawn
from .._runtime.homes import LoopHome, current_home
from .._runtime.pacing import Pacer
from .._runtime.tasks import Task, Turns, stop
from .._streams.base import INLINE_BYTES
from .._streams.file_sinks import Writing
from .._transfer.context import Transfer
from .._transfer.cursor import SMALL_BYTES
from .._transfer.output import total_bytes
from .call import Call
from .handle import Handle
from .pool import ProactorPool
from .progress import Progress
from .targets import Target, TargetLike, checked_metadata, checked_specs


def _is_plain(array: Array) -> bool:
    """Whether copying its bytes out costs less than a plan for them would."""
    return (
        type(array) is np.ndarray
        and array.nbytes <= SMALL_BYTES
        and array.flags.c_contiguous
        and not backend_of(array).staged
    )


class Writer(Handle):
    """Writes tensors one after another; get one from `open_writer`.

    Calls from several tasks take turns.

    A regular file or an object is replaced when the writer closes cleanly, and left as it was
    otherwise. Any other target is given each tensor by the time `write` returns. A `write` that
    fails or is cancelled after moving bytes breaks the writer; one that is refused changes nothing.
    """

    _kind = "writer"

    def __init__(self, _call: Call, _target: Target, _specs: list[TensorSpec] | None) -> None:
        super().__init__()
        self._call = _call
        self._target = _target
        self._specs = _specs
        self._count = 0
        self._last: tuple[DType, Shape, bytes] | None = None
        self._turns = Turns()
        self._pacer = Pacer()
        self._task: Task[None] | None = None
        self._broken: str | None = None
        self._aborted = self._told = False

    async def _open(self) -> None:
        call, specs = self._call, self._specs
        call.pool.check_open()
        check_tensor_count(call.limits, len(specs or ()))
        output = self._output = await self._target.output(call.proactor, specs, any_order=False)
        if specs is not None:
            call.meter.expect(await total_bytes(specs))

        async def begin(transfer: Transfer) -> None:
            await output.open(transfer)
            await output.start(transfer)

        try:
            await call.run(call.bound(begin), tied=self._target.tied, small=self._target.small)
        except BaseException:
            await output.aclose()
            raise

    def _check_whole(self) -> None:
        if self._aborted:
            raise ValueError("the writer is closed")
        if self._broken is not None:
            self._told = True
            raise TensorIOError(
                f"{self._output.label}: the writer is broken, because {self._broken}"
            )

    def _spec(self, source: Operand | HostArray, name: str | None) -> TensorSpec:
        spec, limits = self._next_spec(source, name), self._call.limits
        if limits.max_tensor_bytes is not None:
            check_tensor_bytes(limits, spec.name, spec.nbytes, verified=True)
        return spec

    def _next_spec(self, source: Operand | HostArray, name: str | None) -> TensorSpec:
        specs, index = self._specs, self._count
        if specs is None:
            return TensorSpec(f"arr_{index}" if name is None else name, source.dtype, source.shape)
        if index == len(specs):
            raise ValueError(f"all {len(specs):,} tensors in specs have been written")
        spec = specs[index]
        if name is not None and name != spec.name:
            raise ValueError(f"the next tensor in specs is {quote(spec.name)}, not {quote(name)}")
        if (native(source.dtype), source.shape) != (native(spec.dtype), spec.shape):
            raise ValueError(
                f"tensor {quote(spec.name)} is declared as {spec.dtype} {spec.shape}, "
                f"but the array is {source.dtype} {source.shape}"
            )
        return TensorSpec(spec.name, source.dtype, source.shape)

    async def write(self, array: Array, name: str | None = None) -> None:
        """Write the next tensor. The array may be changed once this returns.

        Args:
            array: Of NumPy, CuPy, torch or DLPack, with any strides.
            name: With `specs`, it must be the next one's. npy does not store it.

        Raises:
            ValueError: The array is not the next in `specs`, or the format cannot hold it.
            TensorIOError: An earlier call broke the writer.
        """
        self._check_usable()
        source = array if _is_plain(array) else operand(array, "array")
        async with self._turns:
            await self._pacer.step()
            self._check_whole()
            self._call.pool.check_open()
            if isinstance(source, Operand):
                await self._write_planned(source, name)
            elif (head := self._head(source, name)) is None:
                await self._write_planned(operand(source, "array"), name)
            else:
                record = head + source.tobytes()
                if (count := self._output.write_now(record)) < len(record):
                    rest = partial(self._output.write_rest, record, count)
                    await self._run(rest, self._spec(source, name), small=True, begun=count > 0)
                self._call.meter.add(source.nbytes)
            self._count += 1
            self._call.report()

    def _head(self, array: HostArray, name: str | None) -> bytes | None:
        """As `Output.head`. Nameless records of one dtype and shape have the same."""
        last = self._last
        if last and name is None and array.dtype is last[0] and array.shape == last[1]:
            return last[2]
        head = self._output.head(self._spec(array, name))
        fixed = array.dtype.names is None  # fields can be renamed in place
        if head is not None and fixed and self._specs is None and self._target.format.repeats:
            self._last = array.dtype, array.shape, head
        return head

    async def _write_planned(self, source: Operand, name: str | None) -> None:
        spec = self._spec(source, name)
        await self._call.locate([source])
        small = spec.nbytes <= INLINE_BYTES and not (source.backend and source.backend.staged)
        await self._run(self._call.bound(self._output.write, [(spec, source)]), spec, small=small)

    async def _run(
        self,
        work: Callable[[], Awaitable[None]],
        what: str | TensorSpec,
        *,
        small: bool,
        begun: bool = False,
    ) -> None:
        """`begun` says that bytes have moved already, so that any failure breaks the writer."""
        call, home = self._call, current_home()
        self._check_whole()
        try:
            call.pool.check_open()
            if small and self._output.local:  # it waits for nothing but workers
                await work()
            elif small and isinstance(home, LoopHome):
                task = self._task = Task(work)
                call.pool.track(task, call.proactor, background=False)
                await task.run_here(home)
            else:
                self._task = call.start(work, tied=self._target.tied)
                await call.join(self._task)
        except BaseException as error:
            finished = self._task is not None and self._task.done and self._task.error is None
            if begun or not self._output.intact or (finished and not small):
                what = what if isinstance(what, str) else f"writing tensor {quote(what.name)}"
                self._told = isinstance(error, Exception)
                self._broken = f"{what} {'failed' if self._told else 'was cancelled'} part-way"
            if isinstance(error, Withdrawn) and self._aborted:
                raise ValueError("the writer was closed during this call") from None
            raise
        finally:
            self._task = None

    async def flush(self) -> None:
        """Pass on all that was written; with `durable=True`, wait until it is on the disk."""
        self._check_usable()
        async with self._turns:
            await self._pacer.step()
            await self._run(
                self._output.flush, "a flush", small=isinstance(current_home(), LoopHome)
            )

    async def _close(self, error: BaseException | None) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._call.finish_report, complete=False)
            steps.push_async_callback(self._output.aclose)
            steps.push_async_callback(self._turns.idle)
            steps.push_async_callback(self._abort)
            # A write that waits for a peer may never end, so closing interrupts it.
            if error is None and (self._output.local or not self._turns.line):
                async with self._turns:
                    await self._finish()

    async def _abort(self) -> None:
        self._aborted = True
        await stop([self._task] if self._task else [])

    async def _finish(self) -> None:
        if self._broken is not None and self._told and not self._output.private:
            return
        self._check_whole()
        if self._specs is not None and self._count < len(self._specs):
            missing = listing([spec.name for spec in self._specs[self._count :]])
            raise ValueError(
                f"{self._output.label}: these declared tensors were not written: {missing}"
            )
        await self._run(self._call.bound(self._output.finish), "closing", small=self._target.small)
        await current_home().checkpoint()
        await self._output.commit()


def open_writer(
    target: TargetLike,
    *,
    specs: Iterable[TensorSpec] | Mapping[str, TensorSpec] | None = None,
    metadata: Mapping[str, str] | None = None,
    append: bool = False,
    durable: bool = False,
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
        append: Add npy records to the file at a path. Each is there once `write` has returned. A
            last record that a killed writer left cut short is removed first, with a warning.
        durable: Closing, and `flush`, wait until the file is on the disk.
    """
    options = Options(checked_metadata(metadata), checksum, compress, layout)
    writing = Writing(durable=durable, atomic=atomic, append=append)
    named = specs is not None
    where = Target(target, format, options, writing, max_shard_bytes, storage_options, named=named)
    declared = None if specs is None else list(checked_specs(specs).values())
    return Writer(Call("bytes_written", pool, limits, progress), where, declared)
