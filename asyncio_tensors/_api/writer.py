"""`open_writer`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from .._core.dtypes import Array, native
from .._core.errors import TensorIOError
from .._core.limits import Limits
from .._core.spec import TensorSpec
from .._core.text import listing, quote
from .._devices.operands import Operand, operand
from .._formats.base import Format
from .._runtime.futures import Withdrawn
from .._runtime.homes import LoopHome, current_home
from .._runtime.pacing import Pacer
from .._runtime.tasks import Task, Turns, join, stop
from .._streams.base import INLINE_BYTES, Sink
from .._streams.opener import Opener
from .._streams.remote import Access
from .._streams.resolve import resolve_target
from .._transfer.context import Transfer
from .._transfer.placement import await_producers
from .._transfer.plan import Plan
from .._transfer.saving import add_bytes, add_tensor
from .._transfer.write import write_plan
from .call import Call
from .handle import Handle
from .pool import ProactorPool
from .progress import Progress
from .save import TargetLike, checked_metadata, chosen_format

_HELD_BYTES = 1 << 20


def _declared(specs: Iterable[TensorSpec] | Mapping[str, TensorSpec]) -> list[TensorSpec]:
    declared = list(specs.values() if isinstance(specs, Mapping) else specs)
    names = set()
    for spec in declared:
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"specs must be TensorSpecs, not {type(spec).__name__}")
        if spec.name in names:
            raise ValueError(f"specs has the name {quote(spec.name)} twice")
        names.add(spec.name)
    return declared


class Writer(Handle):
    """Writes tensors one after another. Calls from several tasks take turns.

    A regular file is replaced when the writer closes cleanly, and left as it was otherwise. Any
    other target is given each tensor by the time `write` returns. A `write` that fails or is
    cancelled after moving bytes breaks the writer; one that is refused changes nothing.
    """

    _kind = "writer"

    def __init__(
        self,
        _call: Call,
        _opener: Opener[Sink],
        _format: Format,
        _specs: list[TensorSpec] | None,
        _metadata: Mapping[str, str],
    ) -> None:
        super().__init__()
        self._call = _call
        self._opener = _opener
        self._format = _format
        self._specs = _specs
        self._metadata = _metadata
        self._count = 0
        self._held = bytearray()
        self._turns = Turns()
        self._pacer = Pacer()
        self._task: Task[None] | None = None
        self._broken: str | None = None
        self._aborted = self._told = False

    async def _open(self) -> None:
        call, specs = self._call, self._specs
        call.pool.check_open()
        job = call.proactor.workers.submit(self._format.encoder, specs, specs, self._metadata)
        self._encoder = await join(job)
        self._held += self._encoder.start()
        if specs is not None:
            call.meter.expect(sum(spec.nbytes for spec in specs))
        opened: list[Sink] = []

        async def open_sink() -> None:  # on a loop even for blocking callers: a FIFO may need one
            opened.append(await self._opener.open(call.proactor))

        try:
            await call.run(open_sink, small=isinstance(current_home(), LoopHome))
        except BaseException:
            for sink in opened:
                await sink.aclose()
            raise
        [self._sink] = opened

    def _check_whole(self) -> None:
        if self._aborted:
            raise ValueError("the writer is closed")
        if self._broken is not None:
            self._told = True
            raise TensorIOError(f"{self._sink.label}: the writer is broken, because {self._broken}")

    def _spec(self, source: Operand, name: str | None) -> TensorSpec:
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
            name: With `specs`, it must be the next one's. npy does not store it.
        """
        self._check_usable()
        source = operand(array, "array")
        async with self._turns:
            self._check_whole()
            spec = self._spec(source, name)
            await self._call.locate([source])
            await self._pacer.step()
            plan = Plan()
            add_tensor(plan, self._encoder, spec, source)
            small = plan.nbytes <= INLINE_BYTES and not any(p.part.via for p in plan.pieces)
            if small and self._sink.private and len(self._held) + plan.nbytes <= _HELD_BYTES:
                for piece in plan.pieces:
                    self._held += piece.view()
                self._call.meter.add(spec.nbytes)
            else:
                await self._send(plan, [source], f"writing tensor {quote(spec.name)}", small=small)
            self._count += 1
            self._call.report()

    async def _send(self, plan: Plan, sources: list[Operand], what: str, *, small: bool) -> None:
        sink, call = self._sink, self._call
        if self._held:
            rest, plan = plan, Plan()
            add_bytes(plan, bytes(self._held))
            for piece in rest.pieces:
                plan.add(piece.part)

        async def work(transfer: Transfer) -> None:
            await sink.reserve(plan.nbytes)
            await await_producers(transfer, sources)
            await write_plan(transfer, sink, plan, call.meter.add)

        before = sink.written
        try:
            await self._run(call.bound(work), here=small)
        except BaseException as error:
            if sink.written != before:
                self._told = isinstance(error, Exception)
                self._broken = f"{what} {'failed' if self._told else 'was cancelled'} part-way"
            raise
        self._held = bytearray()

    async def _run(self, work: Callable[[], Awaitable[None]], *, here: bool) -> None:
        call, home = self._call, current_home()
        if self._aborted:
            raise ValueError("the writer is closed")
        call.pool.check_open()
        try:
            if here and isinstance(home, LoopHome):
                task = self._task = Task(work)
                call.pool.track(task, call.proactor, background=False)
                await task.run_here(home)
            else:
                self._task = call.start(work, tied=self._opener.tied)
                await call.join(self._task)
        except Withdrawn:
            if self._aborted:
                raise ValueError("the writer was closed during this call") from None
            raise

    async def _flush(self) -> None:
        self._check_whole()
        if self._held:
            await self._send(Plan(), [], "a flush", small=False)
        try:
            await self._run(self._sink.flush, here=True)
        except OSError:  # after a failed sync, a second one may succeed with the data lost
            self._broken, self._told = "a flush failed", True
            raise

    async def flush(self) -> None:
        """Pass on all that was written; with `durable=True`, wait until it is on the disk."""
        self._check_usable()
        async with self._turns:
            await self._flush()

    async def _close(self, error: BaseException | None) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._call.finish_report, complete=False)
            steps.push_async_callback(self._sink.aclose)
            steps.push_async_callback(self._turns.idle)
            steps.push_async_callback(self._abort)
            # A write that waits for a peer may never end, so closing interrupts it.
            if error is None and (self._sink.local or not self._turns.line):
                async with self._turns:
                    await self._finish()

    async def _abort(self) -> None:
        self._aborted = True
        await stop([self._task] if self._task else [])

    async def _finish(self) -> None:
        if self._broken is not None and self._told and not self._sink.private:
            return
        self._check_whole()
        if self._specs is not None and self._count < len(self._specs):
            missing = listing([spec.name for spec in self._specs[self._count :]])
            raise ValueError(
                f"{self._sink.label}: these declared tensors were not written: {missing}"
            )
        await self._flush()
        await current_home().checkpoint()
        await self._sink.commit()


def open_writer(
    target: TargetLike,
    *,
    specs: Iterable[TensorSpec] | Mapping[str, TensorSpec] | None = None,
    metadata: Mapping[str, str] | None = None,
    durable: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Writer:
    """A writer to `target`, to use with `async with`.

    The format is `format`, else that of the target's suffix, else safetensors if there are
    `specs`, else npy.

    Args:
        specs: The tensors that will be written, in order. safetensors needs them.
        durable: Closing, and `flush`, wait until the file is on the disk.
    """
    opener = resolve_target(target, Access(None, storage_options), durable=durable)
    chosen = chosen_format(format, opener, named=specs is not None)
    declared = None if specs is None else _declared(specs)
    call = Call("bytes_written", pool, limits, progress)
    return Writer(call, opener, chosen, declared, checked_metadata(metadata))
