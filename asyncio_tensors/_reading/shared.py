"""Records whose values lie in shared memory. Their headers come through the stream as usual."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from .._core import Array, DeviceError, FormatError, HostArray, Span, StoredTensor, TruncatedError
from .._devices import DeviceBackend, Operand
from .._engine import (
    ON_HOST,
    SMALL_BYTES,
    Cursor,
    Destination,
    Transfer,
    copy_values,
    cursor_over,
    read_tensors,
)
from .._io import Claim, Inbox, Segment
from .._runtime import wait_or_cancel

_DIRECT_BYTES = 1 << 20
"""A smaller tensor reaches a GPU sooner through the ring."""
_LOANS_BEFORE_PINNING = 3


class SharedValues:
    """One record's values. They count as lying at the end of its header, and take no room there."""

    def __init__(self, claims: Sequence[Claim], label: str) -> None:
        self._claims, self._label = claims, label
        self._starts: list[int] = []

    @staticmethod
    async def find(cursor: Cursor, inbox: Inbox) -> "SharedValues | None":
        """Where a record would begin: take the reference there, if there is one."""
        held = 0
        while held < (size := inbox.reference_bytes(await cursor.need(max(held, 8)))):
            held = size
        if not size:
            return None
        if len(data := await cursor.need(size + 1)) <= size:
            raise TruncatedError(
                f"{cursor.source.label}: the data ends at offset {cursor.position + len(data):,}, "
                "before the header of a record in shared memory"
            )
        parts = inbox.parts(data[:size])
        cursor.consume(size)
        claims = [inbox.claim(*part) for part in parts]
        inbox.ring()
        return SharedValues(claims, cursor.source.label)

    @property
    def placed(self) -> bool:
        return bool(self._starts)

    def place(self, start: int, end: int) -> None:
        """Say which offsets the header gives them."""
        self._starts = list(accumulate((len(each.memory) for each in self._claims), initial=start))
        if self._starts[-1] != end:
            raise FormatError(
                f"{self._label}: the header before offset {start:,} has {end - start:,} bytes of "
                f"values, but {self._starts[-1] - start:,} are in shared memory"
            )

    def _where(self, stored: StoredTensor) -> tuple[Claim, HostArray] | None:
        """A tensor as it lies, if it is large, bare, aligned and in one part."""
        dtype, shape, nbytes, fortran = stored.layout
        if nbytes <= SMALL_BYTES or stored.blob.checksum or not (stored.plain and stored.dense):
            return None
        part = bisect_right(self._starts, stored.start) - 1
        claim, offset = self._claims[part], stored.start - self._starts[part]
        if offset + nbytes > len(claim.memory) or offset % dtype.alignment:
            return None
        return claim, np.ndarray(shape, dtype, claim.memory, offset, None, "F" if fortran else "C")

    async def read(
        self,
        transfer: Transfer,
        tensors: Sequence[StoredTensor],
        destination: Destination,
        outs: Mapping[str, Operand],
    ) -> list[Array]:
        """As `read_tensors`. Where it can, it gives views, or has a GPU copy from the segment."""
        arrays: dict[str, Array] = {}
        for stored in tensors:
            if stored.name in outs or destination.casts or not (found := self._where(stored)):
                continue
            claim, view = found
            if destination.takes_as_stored and view.nbytes >= claim.least:
                arrays[stored.name] = view
            elif (
                destination.backend.gpu is not None
                and view.nbytes >= _DIRECT_BYTES
                and await _pinned(transfer, claim.segment, destination.backend)
            ):
                [array] = await destination.allocate(transfer, [stored.layout])
                await copy_values(transfer, destination.own(array), ON_HOST.own(view))
                arrays[stored.name] = array
        transfer.meter.add(sum([array.nbytes for array in arrays.values()]))
        if rest := [stored for stored in tensors if stored.name not in arrays]:
            spans = [Span.of(claim.memory) for claim in self._claims]
            cursor = cursor_over(transfer, spans, self._label, self._starts[0])
            copies = await read_tensors(transfer, cursor, rest, destination, outs)
            arrays |= zip([stored.name for stored in rest], copies, strict=True)
        return [arrays[stored.name] for stored in tensors]


async def _pinned(transfer: Transfer, segment: Segment, gpu: DeviceBackend) -> bool:
    """Pin a segment, once it has shown that it is used again and again."""

    def pin() -> None:
        with suppress(DeviceError):  # the ring will do
            segment.unpin = gpu.pin(Span(segment.address, (segment.nbytes,), (1,), None))

    if segment.loans == _LOANS_BEFORE_PINNING and segment.unpin is None:
        await wait_or_cancel(transfer.proactor.waiters.submit(pin))
    return segment.unpin is not None
