"""One file that is being written: its encoder, its sink, and the bytes held back between them."""

import io
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from .._core import HostArray, Layout, TensorSpec, byte_view, view_of
from .._devices import Operand
from .._engine import (
    ON_HOST,
    DeflateSink,
    Move,
    Plan,
    Sum,
    Transfer,
    await_producers,
    operand_move,
    write_plan,
)
from .._formats import Format, Record, WriteOptions
from .._io import INLINE_BYTES, AppendSink, Opener, Sink
from .._runtime import (
    Proactor,
    current_lane,
    current_scheduler,
    pace,
    wait_detached,
    wait_or_cancel,
)
from .appending import find_end
from .sinks import BufferedSink, NullSink, RewriteSink

T = TypeVar("T")


class Pieces(NamedTuple):
    """Values that are never all in memory.

    Attributes:
        fortran: The order that they come in most cheaply.
        read: Gives them as flat arrays; in Fortran order, if its argument is true.
    """

    fortran: bool
    read: Callable[[bool], AsyncGenerator[HostArray, None]]


INLINE_TENSORS = 32
"""A header that lists no more than this is made on a loop."""


Values: TypeAlias = HostArray | Operand | Pieces
"""A bare array is one for which `is_plain_array` holds."""
Items: TypeAlias = Sequence[tuple[TensorSpec, Values]]
_GATHERED_BYTES = 4 << 20
_JOINED_BYTES = 16 << 10
"""Up to this size, copying a tensor costs less than a buffer of its own in a system call."""


async def total_bytes(specs: Sequence[TensorSpec]) -> int:
    total = 0
    for first in range(0, len(specs), 256):
        total += sum([spec.nbytes for spec in specs[first : first + 256]])
        await pace()
    return total


async def declare(
    proactor: Proactor, format: Format, specs: Sequence[TensorSpec] | None, make: Callable[[], T]
) -> T:
    """Call `make`, which begins encoders for these tensors, where it holds up nobody."""
    if not format.has_library and (len(specs or ()) <= INLINE_TENSORS or current_lane()):
        return make()
    wait = wait_or_cancel if format.has_library else wait_detached  # it must have left the library
    return await wait(proactor.waiters.submit(make))


def _add_bytes(plan: Plan, data: bytes | memoryview, total: Sum | None = None) -> None:
    plan.add(Move(plan.nbytes, len(data), view_of(data), payload=False, sum=total))


async def _add_tensor(
    transfer: Transfer,
    sink: Sink,
    plan: Plan,
    record: Record,
    name: str,
    values: Values,
    total: Sum | None = None,
) -> None:
    """An array joins the plan. Pieces cannot wait there, so they are written now."""
    layout = record.layout

    def add(operand: Operand) -> None:
        move = operand_move(plan.nbytes, operand, layout, name, local=sink.local)
        move.sum = total
        plan.add(move)

    _add_bytes(plan, record.inner, total)
    if isinstance(values, Operand):
        add(values)
    elif isinstance(values, Pieces):
        async with aclosing(values.read(layout.fortran)) as pieces:
            async for piece in pieces:
                add(ON_HOST.own(piece))
                await write_plan(transfer, sink, plan)
    elif values.dtype == layout.dtype and not layout.fortran:
        plan.add(Move(plan.nbytes, values.nbytes, byte_view(values), sum=total))
    else:
        add(ON_HOST.own(values))


def _add_bare(plan: Plan, items: Items, first: int) -> int:
    """Add a run of arrays that need nothing around them, and return where it ends in `items`."""
    small: list[Any] = []
    moves, offset = [], plan.nbytes

    def add(view: memoryview) -> None:
        nonlocal offset
        moves.append(Move(offset, len(view), view))
        offset += len(view)

    for spec, array in items[first : first + 256]:
        if (
            type(array) is not np.ndarray
            or array.dtype is not spec.dtype
            or not spec.dtype.isnative
        ):
            break
        first += 1
        if array.nbytes <= _JOINED_BYTES:
            small.append(array)
            continue
        if small:
            add(view_of(b"".join(small)))
            small.clear()
        add(byte_view(array))
    add(view_of(b"".join(small)))
    plan.add(*moves)
    return first


class Output:
    """Where a save or a writer puts tensors. Making one touches nothing.

    The steps are `open`, `start`, any number of writes, `prepare` and `commit`; `aclose` discards
    what was not committed. Leaving an `async with` takes the last two steps, as fits its outcome.

    `write_behind` is for a caller who goes on between writes. With `durable`, that caller expects
    `flush` to store them.

    Attributes:
        order: The tensors as they must be written, where they were declared.
        intact: No write has failed after moving bytes.
        private, local: As for a `Sink`.
    """

    label = ""
    order: Sequence[TensorSpec] | None = None
    intact = True
    private = local = _sealed = False
    _sink: BufferedSink | None = None

    def __init__(
        self,
        opener: Opener[Sink],
        format: Format,
        options: WriteOptions,
        *,
        write_behind: bool = False,
        durable: bool = False,
    ) -> None:
        self._opener, self._format, self._options = opener, format, options
        self._write_behind, self._durable = write_behind, durable

    async def _open_file(self, opener: Opener[Sink], proactor: Proactor) -> Sink:
        self._sink = BufferedSink(await opener.open(proactor), write_behind=self._write_behind)
        return self._sink.inner

    async def open(
        self, transfer: Transfer, specs: Sequence[TensorSpec] | None, *, any_order: bool
    ) -> None:
        """What the format cannot hold is refused first. With `any_order`, it chooses `order`."""
        encode = partial(self._format.encoder, specs, self._options, any_order=any_order)
        self._encoder = await declare(transfer.proactor, self._format, specs, encode)
        self.order = self._encoder.order
        sink = await self._open_file(self._opener, transfer.proactor)
        self.label, self.private, self.local = sink.label, sink.private, sink.local
        if isinstance(sink, AppendSink):
            await find_end(transfer, sink)

    async def start(self, transfer: Transfer, items: Items | None = None) -> None:
        """Begin the file. `items` are all its tensors, if they are at hand."""
        sink, encoder = self._opened, self._encoder
        if items is not None and encoder.needs_two_passes and not sink.can_rewrite:
            await self._first_pass(transfer, items)
        begin = partial(encoder.start, rewritable=sink.can_rewrite)
        few = len(encoder.order or ()) <= INLINE_TENSORS
        try:
            head = begin() if few else await sink.proactor.offload(begin)
        except io.UnsupportedOperation as error:
            raise io.UnsupportedOperation(f"{sink.label} cannot seek, but {error}") from None
        sink.hold(head)
        if encoder.order and not encoder.shrinks and items is None:
            await sink.reserve(await total_bytes(encoder.order))

    async def _first_pass(self, transfer: Transfer, items: Items) -> None:
        """Write the tensors to nowhere, so that the encoder learns what its header must say."""
        output = Output(self._opener, self._format, self._options)
        output._encoder = self._encoder
        output._sink = BufferedSink(NullSink(self._opened.label, transfer.proactor))
        async with transfer.counting("") as quiet:
            await output.start(quiet)
            await output.write(quiet, items)

    @property
    def _opened(self) -> BufferedSink:
        assert self._sink is not None
        return self._sink

    async def write(self, transfer: Transfer, items: Items) -> None:
        await self._all_or_nothing(self._write(transfer, items))

    def head(self, spec: TensorSpec, *, fortran: bool = False) -> bytes | None:
        """What goes before the next tensor's values, if they then follow as they lie."""
        record = self._encoder.record(spec, self._opened.written, fortran=fortran)
        layout = record.layout
        plain = not record.needs_crc and layout.fortran == fortran and record.back_at is None
        return record.prefix + record.inner if plain and layout.dtype == spec.dtype else None

    def write_now(self, record: list[memoryview]) -> int:
        """Write what needs no waiting of a `head` and its values, and say how much that was."""
        sink = self._opened
        count = sink.write_now(record)
        if count == sum(map(len, record)):
            sink.inner.whole_record()
        return count

    async def write_rest(self, rest: list[memoryview]) -> None:
        await self._all_or_nothing(self._write_bytes(rest))

    async def write_message(self, transfer: Transfer, head: bytes, items: Items) -> None:
        """A whole safetensors file, between records."""
        await self._all_or_nothing(self._write_message(transfer, head, items))

    async def _write_message(self, transfer: Transfer, head: bytes, items: Items) -> None:
        await await_producers(transfer, [each for _, each in items if type(each) is Operand])
        _add_bytes(plan := Plan(), head)
        for spec, values in items:
            dtype = spec.dtype if spec.dtype.isnative else spec.dtype.newbyteorder("<")
            record = Record(b"", Layout.of(dtype, spec.shape))
            await _add_tensor(transfer, self._opened, plan, record, spec.name, values)
            await pace()
        await self._opened.reserve(plan.nbytes)
        await write_plan(transfer, self._opened, plan)

    async def _write_bytes(self, views: list[memoryview]) -> None:
        await self._opened.reserve(sum(map(len, views)))
        await self._opened.write(views)

    async def _all_or_nothing(self, writing: Awaitable[None]) -> None:
        """If `writing` fails, take back its bytes. Where that is too late, the file is broken."""
        sink = self._opened
        mark, self._sealed = sink.written, False
        try:
            await writing
            if not sink.private:
                await sink.drain()
        except BaseException:
            self.intact = self.intact and not self._sealed and sink.back_to(mark)
            raise
        sink.inner.whole_record()

    async def _write(self, transfer: Transfer, items: Items) -> None:
        sink, encoder, plan, done = self._opened, self._encoder, Plan(), 0
        unsealed: list[tuple[TensorSpec, Record, int, Sum]] = []

        async def write_and_seal() -> None:
            await write_plan(transfer, sink, plan)
            for spec, record, position, total in unsealed:
                stored = len(record.inner) + record.layout.nbytes
                self._seal(spec, record, position, total.crc, stored)
                await pace()
            unsealed.clear()

        await await_producers(transfer, [each for _, each in items if type(each) is Operand])
        while done < len(items):
            await pace()
            if encoder.bare and (stop := _add_bare(plan, items, done)) > done:
                if not done:
                    await sink.reserve(await total_bytes([spec for spec, _ in items]))
                done = stop
                if plan.nbytes >= _GATHERED_BYTES:  # it may hold copies, which are in the cache now
                    await write_plan(transfer, sink, plan)
                continue
            (spec, values), position = items[done], sink.written + plan.nbytes
            fortran = not isinstance(values, np.ndarray) and values.fortran
            record = encoder.record(spec, position, fortran=fortran)
            done += 1
            _add_bytes(plan, record.prefix)
            if not record.needs_crc and record.back_at is None:
                await _add_tensor(transfer, sink, plan, record, spec.name, values)
                continue
            if done == 1 and not encoder.shrinks:
                await sink.reserve(await total_bytes([spec for spec, _ in items]))
            if record.back_at is not None:
                await write_plan(transfer, sink, plan)
                await sink.drain()
                earlier = RewriteSink(sink.inner, record.back_at)
                await _add_tensor(transfer, earlier, plan, record, spec.name, values)
                await write_plan(transfer, earlier, plan)
            elif record.deflated:
                await write_plan(transfer, sink, plan)
                member = DeflateSink(sink)
                await _add_tensor(transfer, member, plan, record, spec.name, values)
                await write_plan(transfer, member, plan)
                await member.flush()
                self._seal(spec, record, position, member.crc, member.written)
            else:
                await _add_tensor(transfer, sink, plan, record, spec.name, values, total := Sum())
                unsealed.append((spec, record, position, total))
                if not encoder.seals_later:
                    await write_and_seal()
        await sink.reserve(plan.nbytes)
        await write_and_seal()

    def _seal(self, spec: TensorSpec, record: Record, position: int, crc: int, size: int) -> None:
        self._sealed = True
        self._opened.hold(self._encoder.seal(spec, record, position, crc, size))

    async def flush(self) -> None:
        if self._durable and self.private:
            raise io.UnsupportedOperation(
                f"{self.label}: flush cannot make anything durable, since the file appears only "
                "when the writer closes; for npy records in a local file, pass append=True"
            )
        if (sink := self._sink) is None:  # no shard has been begun
            return
        mark = sink.written
        try:
            await sink.drain()
            await sink.inner.flush()
        except BaseException as error:
            # After a failed sync, a second one may succeed with the data lost.
            self.intact = self.intact and not isinstance(error, OSError) and sink.back_to(mark)
            raise

    async def prepare(self, transfer: Transfer) -> None:
        """Complete and flush everything, so that only publishing is left."""
        sink = self._opened
        if sink.written <= INLINE_BYTES:
            tail, patches = self._encoder.finish(sink.written)
        else:  # there may be many tensors to list
            tail, patches = await sink.proactor.offload(self._encoder.finish, sink.written)
        sink.hold(tail)
        await sink.drain()
        if patches:
            await sink.inner.rewrite([(offset, view_of(data)) for offset, data in patches])
        await sink.inner.prepare()

    async def commit(self) -> None:
        await self._opened.inner.commit()

    async def aclose(self) -> None:
        if self._sink is not None:
            await self._sink.aclose()

    async def write_all(self, transfer: Transfer, items: Items) -> None:
        """The steps from `start` to `prepare`."""
        await self.start(transfer, items)
        await self.write(transfer, items)
        await self.prepare(transfer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                await current_scheduler().checkpoint()  # the last chance to keep the old file
                await self.commit()
        finally:
            await self.aclose()
