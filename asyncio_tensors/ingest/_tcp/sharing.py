"""The writer of a `LocalConnection`, which puts large values in shared memory."""

import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeAlias

import numpy as np

from ..._api import Operation, Writer
from ..._core import DType, HostArray, Layout, Span, TensorSpec, byte_view, view_of
from ..._devices import Operand, operand
from ..._engine import ON_HOST, SMALL_BYTES
from ..._io import PIECE_BYTES, Outbox, Segment
from ..._native import Extent, MoveJob, Pieces, copy_bytes
from ..._runtime import pace
from ..._writing import Target
from .local import LocalConnection

Values: TypeAlias = HostArray | Operand
Record: TypeAlias = tuple[Values, str | None] | None
"""A tensor and its name, or None for a message."""

_IN_PLACE_BYTES = 256 << 10
"""To copy less takes no longer than to make a reserved array private."""
_LANE_BYTES = 4 << 20


class SharingWriter(Writer):
    """Until its reference is sent, a record has moved no byte, so a failure breaks nothing."""

    def __init__(self, operation: Operation, target: Target, connection: LocalConnection) -> None:
        super().__init__(operation, target, None)
        self._connection = connection

    def _outbox(self, nbytes: int) -> Outbox | None:
        return self._connection.outbox(nbytes) if nbytes > SMALL_BYTES else None

    async def _write_record(self, source: Values, name: str | None) -> None:
        if (outbox := self._outbox(source.nbytes)) is not None:
            if isinstance(source, Operand):
                spec, fortran = self._spec(source, name), source.fortran
                head, dtype = self._output.head(spec, fortran=fortran), spec.dtype
            else:
                head, dtype, fortran = self._head(source, name), source.dtype, False
            if head and await self._share(outbox, head, [(source, dtype, fortran)], (source, name)):
                return
        await super()._write_record(source, name)

    async def _write_message(
        self, head: bytes, items: Sequence[tuple[TensorSpec, Values]], nbytes: int
    ) -> None:
        if (outbox := self._outbox(nbytes)) is not None:
            stored = [(each, spec.dtype.newbyteorder("<"), False) for spec, each in items]
            if await self._share(outbox, head, stored, None):
                return
        await super()._write_message(head, items, nbytes)

    async def _take(self, outbox: Outbox, parts: list[int]) -> list[Segment]:
        """Wait for segments, in a way that closing can interrupt."""
        taken: list[Segment] = []

        async def take() -> None:
            taken.extend(await outbox.take(parts))

        try:
            await self._run(take, "a wait", small=True)
        except BaseException:
            outbox.put_back(taken)
            raise
        return taken

    async def _share(
        self, outbox: Outbox, head: bytes, items: list[tuple[Values, DType, bool]], record: Record
    ) -> bool:
        """`items` have their stored dtype, and whether that is in Fortran order."""
        parts = outbox.parts([each.nbytes for each, _, _ in items])
        if not (segments := outbox.take_now(parts) or await self._take(outbox, parts)):
            return False
        try:
            await self._fill(list(map(Segment.values, segments, parts)), items, sum(parts))
        except BaseException:
            outbox.put_back(segments)
            raise
        await self._post(outbox, segments, parts, head, record)
        return True

    async def _fill(
        self, parts: list[HostArray], items: list[tuple[Values, DType, bool]], nbytes: int
    ) -> None:
        operation, pieces = self._operation, Pieces() if nbytes > PIECE_BYTES else None
        memory, offset = parts.pop(0), 0
        for source, dtype, fortran in items:
            if not source.nbytes:
                continue
            if offset == len(memory):
                memory, offset = parts.pop(0), 0
            if isinstance(source, Operand) or source.dtype != dtype:
                target = np.ndarray(
                    source.shape, dtype, memory, offset, None, "F" if fortran else "C"
                )
                source = source if isinstance(source, Operand) else operand(source, "array")
                await operation.locate([source])
                await operation.copy(ON_HOST.own(target), source)
            elif pieces is None:
                copy_bytes(view_of(memory)[offset : offset + source.nbytes], byte_view(source))
            else:
                extent = Extent(Span.of_bytes(byte_view(source)), 0, source.nbytes)
                pieces.add(extent, view_of(memory), offset)
            offset += source.nbytes
            if len(items) > 1:
                await pace()
        if pieces is not None and pieces.count:
            width = min(operation.proactor.cores, nbytes // _LANE_BYTES + 1)
            await operation.proactor.perform(MoveJob(pieces, width))

    async def _post(
        self, outbox: Outbox, segments: list[Segment], parts: list[int], head: bytes, record: Record
    ) -> None:
        try:
            await self._write_plain(outbox.post(segments, parts) + head, [], 0, record)
        except BaseException:
            if self._broken is None:
                outbox.recall(segments)
            raise
        self._operation.meter.add(sum(parts))

    @asynccontextmanager
    async def _lending(self, layout: Layout, name: str | None) -> AsyncIterator[HostArray]:
        parts, segments = [layout.nbytes], []
        if layout.nbytes > _IN_PLACE_BYTES:
            async with self._mutex:
                await pace()
                if (outbox := self._outbox(layout.nbytes)) is not None:
                    segments = outbox.take_now(parts) or await self._take(outbox, parts)
        if not segments:
            async with super()._lending(layout, name) as array:
                yield array
            return
        assert outbox is not None
        memory = segments[0].lend(layout.nbytes)
        array = np.ndarray(layout.shape, layout.dtype, memory)
        own = sys.getrefcount(memory), sys.getrefcount(array)
        try:
            try:
                yield array
            finally:
                array.flags.writeable = memory.flags.writeable = False
            # One reference is the caller's variable, as a rule. In case it is an export instead,
            # which stays writable, the array is first moved out of the receiver's way.
            alone = sys.getrefcount(memory) <= own[0] and sys.getrefcount(array) <= own[1] + 1
            self._check_usable()
            async with self._mutex:
                self._check_whole()
                self._operation.pool.check_open()
                if alone and (head := self._head(array, name)) and segments[0].set_aside():
                    posted, segments = segments, []
                    await self._post(outbox, posted, parts, head, (array, name))
                else:
                    await self._write_record(array, name)
                self._count += 1
        finally:
            outbox.put_back(segments)
