"""One file that is being written: its encoder, its sink, and the bytes held back between them."""

import io
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from .._core.dtypes import HostArray
from .._core.spans import Span
from .._core.spec import TensorSpec
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import Encoder, Record
from .._runtime.pacing import Pacer
from .._runtime.tasks import join
from .._streams.base import INLINE_BYTES, Sink
from .._streams.file_sinks import AppendSink
from .._streams.opener import Opener, at_once
from .._streams.wrappers import BufferedSink, NullSink, RewriteSink
from .appending import find_end
from .context import Meter, Transfer
from .placement import ON_HOST, await_producers, operand_part
from .plan import Plan, part
from .sealing import SealedSink
from .write import write_plan


class Pieces(NamedTuple):
    """Values that are never all in memory.

    Attributes:
        fortran: The order that they come in most cheaply.
        read: Gives them as flat arrays; in Fortran order, if its argument is true.
    """

    fortran: bool
    read: Callable[[bool], AsyncGenerator[HostArray, None]]


Items: TypeAlias = Sequence[tuple[TensorSpec, Operand | Pieces]]

INLINE_TENSORS = 32
"""A header that lists no more than this is made on a loop."""


class Output(Protocol):
    """Where a save or a writer puts tensors. `aclose` discards what `commit` has not published.

    Attributes:
        order: The tensors as they must be written, where they were declared.
        intact: No write has failed after moving bytes.
        private, local: As for a `Sink`.
    """

    label: str
    order: Sequence[TensorSpec] | None
    intact: bool
    private: bool
    local: bool

    async def open(self, transfer: Transfer) -> None: ...
    async def start(self, transfer: Transfer, items: Items | None = None) -> None: ...
    async def write(self, transfer: Transfer, items: Items) -> None: ...
    def head(self, spec: TensorSpec) -> bytes | None: ...
    def write_now(self, record: bytes) -> int: ...
    async def write_rest(self, record: bytes, start: int) -> None: ...
    async def flush(self) -> None: ...
    async def finish(self, transfer: Transfer) -> None: ...
    async def commit(self) -> None: ...
    async def aclose(self) -> None: ...


async def total_bytes(specs: Iterable[TensorSpec]) -> int:
    total, pacer = 0, Pacer()
    for spec in specs:
        total += spec.nbytes
        await pacer.step()
    return total


def _add_bytes(plan: Plan, data: bytes) -> None:
    if data:
        plan.add(part(plan.nbytes, Span.of_bytes(data), HOST, None))


async def _add_tensor(
    transfer: Transfer, sink: Sink, plan: Plan, record: Record, name: str, values: Operand | Pieces
) -> None:
    """An array joins the plan. Pieces cannot wait there, so they are written now."""
    layout = record.layout
    _add_bytes(plan, record.inner)
    if isinstance(values, Operand):
        plan.add(operand_part(plan.nbytes, values, layout, name))
        return
    async with aclosing(values.read(layout.fortran)) as pieces:
        async for piece in pieces:
            plan.add(ON_HOST.part(plan.nbytes, piece, layout, name))
            await write_plan(transfer, sink, plan, transfer.meter.add)


class FileOutput:
    def __init__(self, opener: Opener[Sink], encoder: Encoder) -> None:
        self.label = ""
        self.order = encoder.order
        self.intact = True
        self.private = self.local = False
        self._opener = opener
        self._encoder = encoder
        self._sink: BufferedSink | None = None
        self._sealed = False

    async def open(self, transfer: Transfer) -> None:
        sink = await self._opener.open(transfer.proactor)
        self._sink = BufferedSink(sink)
        self.label, self.private, self.local = sink.label, sink.private, sink.local
        if isinstance(sink, AppendSink):
            await find_end(transfer, sink)

    async def start(self, transfer: Transfer, items: Items | None = None) -> None:
        """Begin the file. `items` are all its tensors, if they are at hand."""
        sink, encoder = self._opened, self._encoder
        if items is not None and encoder.rehearses and not sink.can_rewrite:
            await _rehearse(transfer, encoder, items)
        begin = partial(encoder.start, rewritable=sink.can_rewrite)
        few = len(encoder.order or ()) <= INLINE_TENSORS
        try:
            head = begin() if few else await join(sink.proactor.workers.submit(begin))
        except io.UnsupportedOperation as error:
            raise io.UnsupportedOperation(f"{sink.label} cannot seek, but {error}") from None
        sink.hold(head)
        if encoder.order and not encoder.shrinks and items is None:
            await sink.reserve(await total_bytes(encoder.order))

    @property
    def _opened(self) -> BufferedSink:
        assert self._sink is not None
        return self._sink

    async def write(self, transfer: Transfer, items: Items) -> None:
        await self._all_or_nothing(self._write(transfer, items))

    def head(self, spec: TensorSpec) -> bytes | None:
        """What goes before the next tensor's values, if they then follow as they lie in C order."""
        record = self._encoder.record(spec, self._opened.written, fortran=False)
        layout = record.layout
        plain = not (record.sealed or layout.fortran) and record.back_at is None
        return record.prefix + record.inner if plain and layout.dtype == spec.dtype else None

    def write_now(self, record: bytes) -> int:
        """Write what needs no waiting of a `head` and its values, and say how much that was."""
        sink = self._opened
        count = sink.write_now(record)
        if count == len(record):
            sink.inner.whole_record()
        return count

    async def write_rest(self, record: bytes, start: int) -> None:
        await self._all_or_nothing(self._write_bytes(memoryview(record)[start:]))

    async def _write_bytes(self, view: memoryview) -> None:
        await self._opened.reserve(len(view))
        await self._opened.write([view])

    async def _all_or_nothing(self, writing: Awaitable[None]) -> None:
        """If `writing` fails, take back its bytes. Where that is too late, the file is broken."""
        sink = self._opened
        mark, self._sealed = sink.mark(), False
        try:
            await writing
            if not sink.private:
                await sink.drain()
        except BaseException:
            self.intact = self.intact and not self._sealed and sink.back_to(mark)
            raise
        sink.inner.whole_record()

    async def _write(self, transfer: Transfer, items: Items) -> None:
        sink, encoder, moved = self._opened, self._encoder, transfer.meter.add
        await await_producers(transfer, [each for _, each in items if isinstance(each, Operand)])
        plan, pacer = Plan(), Pacer()
        for index, (spec, operand) in enumerate(items):
            position = sink.written + plan.nbytes
            record = encoder.record(spec, position, fortran=operand.fortran)
            _add_bytes(plan, record.prefix)
            if not record.sealed and record.back_at is None:
                await _add_tensor(transfer, sink, plan, record, spec.name, operand)
                await pacer.step()
                continue
            if index == 0 and not encoder.shrinks:
                await sink.reserve(await total_bytes(spec for spec, _ in items))
            await write_plan(transfer, sink, plan, moved)
            if record.back_at is not None:
                earlier = RewriteSink(sink, record.back_at)
                await _add_tensor(transfer, earlier, plan, record, spec.name, operand)
                await write_plan(transfer, earlier, plan, moved)
                continue
            member = SealedSink(sink, deflate=record.deflated)
            await _add_tensor(transfer, member, plan, record, spec.name, operand)
            await write_plan(transfer, member, plan, moved)
            await member.flush()
            self._sealed = True
            sink.hold(encoder.seal(spec, record, position, member.crc, member.written))
        await sink.reserve(plan.nbytes)
        await write_plan(transfer, sink, plan, moved)

    async def flush(self) -> None:
        sink = self._opened
        mark = sink.mark()
        try:
            await sink.flush()
        except BaseException as error:
            # After a failed sync, a second one may succeed with the data lost.
            self.intact = self.intact and not isinstance(error, OSError) and sink.back_to(mark)
            raise

    async def finish(self, transfer: Transfer) -> None:
        sink = self._opened
        if sink.written <= INLINE_BYTES:
            tail, patches = self._encoder.finish(sink.written)
        else:  # there may be many tensors to list
            tail, patches = await join(
                sink.proactor.workers.submit(self._encoder.finish, sink.written)
            )
        sink.hold(tail)
        if patches:
            await sink.rewrite([(offset, memoryview(data)) for offset, data in patches])
        await sink.flush()

    async def commit(self) -> None:
        await self._opened.commit()

    async def aclose(self) -> None:
        if self._sink is not None:
            await self._sink.aclose()


async def _rehearse(transfer: Transfer, encoder: Encoder, items: Items) -> None:
    """Write the tensors to nowhere, so that the encoder learns what its header must say."""
    quiet = Transfer(transfer.pool, transfer.proactor, transfer.limits, Meter(transfer.pool, ""))
    output = FileOutput(at_once(NullSink), encoder)
    async with quiet:
        await output.open(quiet)
        await output.start(quiet)
        await output.write(quiet, items)
