"""Reads stored tensors, or a region of one, into arrays: the engine's front door for loading.

What is not plain bytes in the source is dressed as a source, so that the read loop does the rest.
"""

import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, repeat
from types import MappingProxyType

import numpy as np

from .._core import (
    Array,
    Blob,
    DeviceError,
    FormatError,
    HostArray,
    Layout,
    LibraryCodec,
    LimitError,
    Limits,
    Ragged,
    Region,
    Span,
    StoredTensor,
    TruncatedError,
    c_strides,
    check_tensor_bytes,
    is_text,
    prefixed,
    quote,
    view_of,
)
from .._devices import Operand, span_of
from .._io import Source
from .._runtime import SHARED_BYTES, host_empty, pace
from .allocate import ON_HOST, Destination, await_producers, mismatch, needs_guard, part_layout
from .codecs import BlobReader, digest_of, needs_own_pass, verify_blob
from .copy import copy_values, cursor_over
from .cursor import Cursor, EndOfDataError
from .plan import Conversion, Move, Plan
from .read import read_plan
from .rows import gather_rows, nearby_rows, places_of_all, put_rows, verify_rows
from .strided import StridedSource
from .transfer import Transfer

_PACKED_BYTES = 256 << 10
"""New arrays of up to this size share blocks, each of which is one allocation and one read."""
_BATCH_TENSORS = 4096
_BATCH_BYTES = 256 << 20
_UNVERIFIED_BATCH_BYTES = 64 << 20
"""How much is allocated ahead of a source that cannot show that it has the bytes."""
_SLAB_BYTES = 16 << 20
_VERIFIED_BYTES = 8 << 20
"""For a region of a checksummed tensor of up to this size, all of it is read."""
_BYTE = np.dtype(np.uint8)
_NO_OUTS: Mapping[str, Operand] = MappingProxyType({})
_NO_REGIONS: Mapping[str, Region] = MappingProxyType({})


def check_tensor(
    source: Source,
    limits: Limits,
    stored: StoredTensor,
    destination: Destination | None = None,
    region: Region | None = None,
) -> None:
    """Raise if this tensor may not be loaded. The others are not affected."""
    label, name = source.label, stored.name
    if stored.error is not None:
        raise FormatError(f"{label}: tensor {quote(name)} {stored.error}")
    try:
        nbytes = part_layout(stored, region).nbytes
        verified = source.size is not None and stored.plain and nbytes <= stored.blob.size
        check_tensor_bytes(limits, name, nbytes, verified=verified)
        if destination is not None:
            destination.backend.device_dtype(destination.layout(stored).dtype)
    except LimitError as error:
        raise prefixed(label, error) from None
    except DeviceError as error:
        raise prefixed(f"{label}: tensor {quote(name)}", error) from None
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from None


def out_mismatch(
    out: Operand, stored: StoredTensor, destination: Destination, region: Region | None = None
) -> str | None:
    """Why `out` cannot take this tensor, or this region of it, if it cannot."""
    layout = part_layout(stored, region) if out.any_dtype else destination.layout(stored, region)
    return mismatch(out, stored.name, layout.dtype, layout.shape, stored.packed)


def cut_short(label: str, tensors: Iterable[StoredTensor], end: int) -> TruncatedError:
    """The error for a source that ends at `end`, before these tensors do."""
    cut = next((each for each in tensors if each.end > end), None)
    if cut is None:
        return TruncatedError(f"{label}: the data ends at offset {end:,}, before its record does")
    return TruncatedError(
        f"{label}: the data ends at offset {end:,}, but tensor {quote(cut.name)} takes "
        f"{cut.end - cut.start:,} bytes from offset {cut.start:,}: "
        f"expected {cut.end:,} bytes, found {end:,}"
    )


async def read_tensor(
    transfer: Transfer,
    cursor: Cursor,
    stored: StoredTensor,
    destination: Destination,
    out: Operand | None = None,
    index: object = None,
) -> Array:
    """Check and read a tensor, or its region `index`, into `out` or a new array."""
    source = cursor.source
    region = None if index is None or stored.error else Region.of(index, stored.layout.shape)
    check_tensor(source, transfer.limits, stored, None if out else destination, region)
    if out is not None and (fault := out_mismatch(out, stored, destination, region)):
        raise ValueError(f"{source.label}: {fault}")
    transfer.meter.expect(part_layout(stored, region).nbytes)
    outs = _NO_OUTS if out is None else {stored.name: out}
    regions = _NO_REGIONS if region is None else {stored.name: region}
    return (await read_tensors(transfer, cursor, [stored], destination, outs, regions))[0]


async def read_tensors(
    transfer: Transfer,
    cursor: Cursor,
    tensors: Sequence[StoredTensor],
    destination: Destination,
    outs: Mapping[str, Operand] = _NO_OUTS,
    regions: Mapping[str, Region] = _NO_REGIONS,
    *,
    counted: bool = True,
) -> list[Array]:
    """Read checked tensors, given in the order of their bytes, into `outs` or new arrays.

    They are allocated a batch at a time, while the core reads the batches before.
    """
    seekable = cursor.source.size is not None
    # A strided region is read after its batch's plan, and a stream could not go back to it.
    most = _BATCH_BYTES if seekable else -1 if regions else _UNVERIFIED_BATCH_BYTES
    batches = await _batches(tensors, most, regions)
    planner = Planner(transfer, cursor.source, destination)
    plan, arrays = planner.plan, []

    async def add_next() -> None:
        arrays.extend(await planner.add(batches.popleft()[0], outs, regions))
        plan.coming = sum(nbytes for _, nbytes in batches) if seekable else 0

    await await_producers(transfer, outs.values())
    try:
        while batches:
            await add_next()
            await read_plan(transfer, cursor, plan, extend=add_next, counted=counted)
    except BaseException as error:
        arrays.clear()
        plan.clear()
        if isinstance(error, EndOfDataError):
            raise cut_short(cursor.source.label, tensors, error.offset) from None
        raise
    return arrays


async def _batches(
    tensors: Sequence[StoredTensor], most: int, regions: Mapping[str, Region]
) -> deque[tuple[Sequence[StoredTensor], int]]:
    """Group tensors into batches of up to `most` bytes. A larger one is a batch of its own."""
    if len(tensors) == 1:
        return deque([(tensors, part_layout(tensors[0], regions.get(tensors[0].name)).nbytes)])
    batches: deque[tuple[Sequence[StoredTensor], int]] = deque()
    for first in range(0, len(tensors), _BATCH_TENSORS):
        group, start = tensors[first : first + _BATCH_TENSORS], 0
        if regions:
            sizes = [part_layout(stored, regions.get(stored.name)).nbytes for stored in group]
        else:
            sizes = [stored.layout.nbytes for stored in group]
        ends = [0, *accumulate(sizes)]
        while start < len(group):
            stop = max(start + 1, bisect_right(ends, ends[start] + most) - 1)
            batches.append((group[start:stop], ends[stop] - ends[start]))
            start = stop
        await pace()
    return batches


@dataclass(slots=True)
class _Block:
    """Small tensors that follow one another in a list, and will share an allocation.

    Attributes:
        places: Each one's layout, and its offset in the block.
        segments: The first tensor, and the offset in the block, of each run that is one move.
        ends: Where each of those runs but the last ends in the block.
    """

    places: list[tuple[Layout, int]] = field(default_factory=list)
    segments: list[tuple[StoredTensor, int]] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    nbytes: int = 0


class Planner:
    """Allocates arrays for tensors, and adds to `plan` what will fill them."""

    def __init__(self, transfer: Transfer, source: Source, destination: Destination) -> None:
        self.plan = Plan()
        self._transfer = transfer
        self._source, self._label = source, source.label
        self._verifying: set[int] = set()
        self._destination = destination

    async def _pack(
        self,
        tensors: Sequence[StoredTensor],
        outs: Mapping[str, Operand],
        regions: Mapping[str, Region],
    ) -> list[_Block | StoredTensor]:
        backend, casts = self._destination.backend, self._destination.casts
        align, any_order = backend.alignment, backend.gpu is None
        items: list[_Block | StoredTensor] = []
        block, used, run_blob, run_end = None, 0, None, 0
        for count, stored in enumerate(tensors):
            name, layout, blob, offset, strides, _, _, swapped = stored
            nbytes = layout.nbytes
            if not count & 255:
                await pace()
            if (
                not 0 < nbytes <= _PACKED_BYTES
                or blob.codec is not None
                or strides is not None
                or swapped
                or name in outs
                or name in regions
                or (blob.checksum is not None and nbytes != blob.size)
                or (casts is not None and self._destination.layout(stored) is not layout)
                or not (any_order or layout.dtype.isnative)
            ):
                items.append(stored)
                block = None
                continue
            at = used + -used % align
            if block is None or at + nbytes > SHARED_BYTES:
                items.append(block := _Block())
                block.segments.append((stored, at := 0))
            elif at != used or blob is not run_blob or offset != run_end:
                block.ends.append(used)
                block.segments.append((stored, at))
            block.places.append((layout, at))
            used = block.nbytes = at + nbytes
            run_blob, run_end = blob, offset + nbytes
        return [
            each.segments[0][0] if isinstance(each, _Block) and len(each.places) == 1 else each
            for each in items
        ]

    async def add(
        self,
        tensors: Sequence[StoredTensor],
        outs: Mapping[str, Operand] = _NO_OUTS,
        regions: Mapping[str, Region] = _NO_REGIONS,
    ) -> list[Array]:
        items = list(tensors) if len(tensors) == 1 else await self._pack(tensors, outs, regions)
        layouts = [
            Layout(_BYTE, (each.nbytes,), each.nbytes)
            if isinstance(each, _Block)
            else self._destination.layout(each, regions.get(each.name))
            for each in items
            if isinstance(each, _Block) or each.name not in outs
        ]
        fresh = deque(await self._destination.allocate(self._transfer, layouts))
        arrays: list[Array] = []
        moves: list[Move] = []
        for each in items:
            if isinstance(each, _Block):
                moves += self._block_moves(each, memory := fresh.popleft())
                for first in range(0, len(each.places), 1024):
                    arrays += self._destination.backend.views(
                        memory, each.places[first : first + 1024]
                    )
                    await pace()
                continue
            out, region = outs.get(each.name), regions.get(each.name)
            arrays.append(fresh.popleft() if out is None else out.array)
            if out is None and region is None and each.plain and each.dense:
                moves.append(self._destination.move(each.start, arrays[-1], each.layout, each.name))
                await self._set_digest(moves[-1], each)
            else:
                moves += await self._moves(each, out or self._destination.own(arrays[-1]), region)
            await pace()
        self.plan.add(*sorted(moves, key=_OFFSET))
        return arrays

    def _block_moves(self, block: _Block, memory: Array) -> Iterator[Move]:
        backend = self._destination.backend
        whole = span_of(memory) if backend.staged else view_of(memory)
        for (stored, start), stop in zip(block.segments, [*block.ends, block.nbytes], strict=True):
            size = stop - start
            if isinstance(whole, Span):
                move = Move(stored.start, size, whole.at(start, (size,), (1,)), backend)
            else:
                move = Move(stored.start, size, whole[start:stop])
            move.digest = stored.blob.checksum and digest_of(self._label, stored)
            yield move

    async def _set_digest(self, move: Move, stored: StoredTensor) -> None:
        """Have the checksum of a plain blob verified: as `move` is read, or else by itself."""
        if stored.blob.checksum is None:
            return
        move.digest = digest_of(self._label, stored)
        if move.digest is not None and not move.nbytes:
            await self._transfer.proactor.offload(move.digest, 0, view_of(b""))
        elif needs_own_pass(self._source, stored) and stored.blob.offset not in self._verifying:
            self._verifying.add(stored.blob.offset)
            self.plan.decodes.append(partial(verify_blob, stored))

    def _reads_whole(self, stored: StoredTensor, region: Region) -> bool:
        """Whether more than the region is to be read, for the sake of a checksum."""
        blob, nbytes = stored.blob, stored.layout.nbytes
        partly = region.rows is not None or part_layout(stored, region).nbytes < nbytes
        unseen = blob.checksum is not None and blob.offset not in self._source.verified
        return partly and unseen and nbytes <= _VERIFIED_BYTES

    async def _moves(
        self, stored: StoredTensor, into: Operand, region: Region | None
    ) -> list[Move]:
        """The moves that read a tensor. What one move cannot read joins the plan's `decodes`."""
        layout, codec = stored.layout, stored.blob.codec
        span = into.span if region is None else region.in_result(into.span)
        whole = part_layout(stored, region).nbytes == layout.nbytes
        if not span.nbytes and not whole:
            return []
        if region is not None and span.nbytes and self._reads_whole(stored, region):
            self.plan.decodes.append(partial(_cut_from_whole, self._transfer, stored, region, into))
            return []
        if region is not None and region.rows is not None:
            read = partial(_read_rows, self._transfer, stored, region, replace(into, span=span))
            self.plan.decodes += [read] if span.nbytes else []
            return []
        if isinstance(codec, LibraryCodec):
            into = replace(into, span=span)
            self.plan.decodes.append(partial(_decode, self._transfer, stored, region, into))
            return []
        within, span = _in_stored_order(stored, region, span)
        assert into.backend is not None
        conversion = Conversion.between(into.dtype, stored.stored_dtype, stored.name)
        guarded = needs_guard(span, local=self._source.local and codec is None)
        move = Move.of(stored.start, span, into.backend, conversion, guarded=guarded)
        if codec is None and whole:
            await self._set_digest(move, stored)
        if codec is None and within.flat:
            move.offset += within.address
            return [move]
        verify = whole and codec is not None
        self.plan.decodes.append(
            partial(_read_through, self._transfer, stored, within, move, verify=verify)
        )
        return []


_OFFSET = operator.attrgetter("offset")


def _in_stored_order(
    stored: StoredTensor, region: Region | None, result: Span
) -> tuple[Span, Span]:
    """The bytes to read, with offsets in the tensor for addresses, and the memory for them.

    Both have their axes in the order that reads the source front to back.
    """
    dtype, shape, _, fortran = stored.layout
    packed = c_strides(stored.layout.stored_shape, dtype.itemsize)
    strides = stored.strides or (packed[::-1] if fortran else packed)
    span = Span(0, (*shape, dtype.itemsize), (*strides, 1), None)
    span = span if region is None else region.within(span)
    order = range(len(shape))[:: -1 if fortran else 1]
    axes = order if stored.strides is None else sorted(order, key=lambda axis: -span.strides[axis])
    return span.permuted(axes).merged(), result.permuted(axes)


def _ascends(span: Span) -> bool:
    """Whether each of its bytes lies after the one before."""
    reach = 1
    for size, stride in zip(span.shape[::-1], span.strides[::-1], strict=True):
        if stride < reach:
            return False
        reach += (size - 1) * stride
    return True


async def _read_through(
    transfer: Transfer,
    stored: StoredTensor,
    within: Span,
    move: Move,
    cursor: Cursor,
    *,
    verify: bool,
) -> None:
    """Read the bytes `within` a tensor, through its codec."""
    blob = BlobReader(cursor, stored, transfer.pool)
    cursor, move.offset = blob.cursor, blob.start + within.address
    if not (stored.plain or _ascends(within)):  # a compressed blob cannot go back
        low, high = within.bounds()
        held = Span.of_bytes(await cursor.take(blob.start + low, high - low))
        spans = [held.at(0, within.shape, within.strides)]
        cursor, move.offset = cursor_over(transfer, spans, cursor.source.label), 0
    elif not within.flat:
        source = StridedSource(cursor, within.at(blob.start, within.shape, within.strides))
        cursor, move.offset = Cursor(source, transfer.pool), 0
    await read_plan(transfer, cursor, Plan(move))
    if verify:
        await blob.verify()


async def _cut_from_whole(
    transfer: Transfer, stored: StoredTensor, region: Region, into: Operand, cursor: Cursor
) -> None:
    """Read all of a tensor, which verifies it, and then the region from that copy."""
    async with transfer.counting("") as quiet:
        [values] = await read_tensors(quiet, cursor, [stored], ON_HOST)
    cursor.source.verified.add(stored.blob.offset)
    span = Span.of(values.T if stored.layout.fortran else values)
    held = cursor_over(transfer, [span], cursor.source.label)
    planner, name = Planner(transfer, held.source, ON_HOST), stored.name
    await planner.add([StoredTensor.at(name, stored.layout, 0)], {name: into}, {name: region})
    await read_plan(transfer, held, planner.plan)


async def _put(
    transfer: Transfer, cursor: Cursor, stored: StoredTensor, into: Operand, values: Operand
) -> None:
    label = cursor.source.label
    await copy_values(transfer, into, values, settled=True, label=label, name=stored.name)


async def _read_rows(
    transfer: Transfer, stored: StoredTensor, region: Region, into: Operand, cursor: Cursor
) -> None:
    """Gather whole rows on the host: in the result itself, if that is all that it needs."""
    assert region.rows is not None
    assert into.backend is not None
    (dtype, shape, _, fortran), codec = stored.layout, stored.blob.codec
    layout, span = Layout.of(dtype, (len(region.rows), *shape[1:])), into.span.merged()
    direct = span.flat and not into.backend.staged and into.dtype == dtype
    if direct := direct and span.nbytes == layout.nbytes:
        rows = np.ndarray(layout.shape, dtype, span.view())
    else:
        rows = host_empty(layout.shape, dtype)
    each_row = None
    if stored.blob.checksum is not None and len(region.rows) >= shape[0]:
        each_row = await transfer.proactor.offload(places_of_all, region.rows, shape[0])
    if stored.dense and not fortran and not isinstance(codec, LibraryCodec):
        blob = BlobReader(cursor, stored, transfer.pool)
        await gather_rows(transfer, blob, stored.layout.nbytes, region.rows, rows)
        if each_row is not None:
            await verify_rows(transfer, blob, rows, each_row)
    else:
        runs = list(nearby_rows(stored, region.rows, seekable=cursor.source.size is not None))
        if (
            each_row is not None
            and len(runs) > 1
            and stored.blob.offset not in cursor.source.verified
        ):
            await verify_blob(stored, cursor)  # one run would be all of it, and verify itself
        for places in runs:
            wanted = region.rows[places]
            run = {stored.name: Region.of(slice(wanted[0], wanted[-1] + 1), shape)}
            check_tensor(cursor.source, transfer.limits, stored, None, run[stored.name])
            async with transfer.counting("") as quiet:
                [values] = await read_tensors(quiet, cursor, [stored], ON_HOST, _NO_OUTS, run)
            await transfer.proactor.offload(put_rows, rows, places, values, wanted - wanted[0])
    if not direct:
        source = replace(ON_HOST.own(rows), span=region.within(Span.of(rows)))
        await _put(transfer, cursor, stored, into, source)
    transfer.meter.add(part_layout(stored, region).nbytes)


async def _decode(
    transfer: Transfer, stored: StoredTensor, region: Region | None, into: Operand, cursor: Cursor
) -> None:
    """Have the format's library decode slabs of the first axis, and copy each into place."""
    layout, codec, span = stored.layout, stored.blob.codec, into.span
    assert isinstance(codec, LibraryCodec)
    assert codec.read is not None
    picks = (region or Region.of((), layout.shape)).ascending
    slices = tuple(slice(pick.start, pick[-1] + 1, pick.step) for pick in picks)
    rows = picks[0] if picks else range(1)
    step = max(1, _SLAB_BYTES // (span.nbytes // len(rows)) * rows.step // codec.rows) * codec.rows
    done = 0
    while done < len(rows):
        stop = min((rows[done] // step + 1) * step, rows[-1] + 1)  # whole chunks, each read once
        wanted = (slice(rows[done], stop, rows.step), *slices[1:]) if picks else ()
        try:
            values = await codec.read(wanted)
        except FormatError as error:
            raise prefixed(cursor.source.label, error) from None
        slab = ON_HOST.own(values)
        part = span.at(done * span.strides[0], (*values.shape, span.shape[-1]), span.strides)
        await _put(transfer, cursor, stored, replace(into, span=part), slab)
        transfer.meter.add(values.nbytes)
        done += len(values) if picks else 1


async def place(
    transfer: Transfer,
    destination: Destination,
    arrays: Sequence[HostArray],
    names: Iterable[str] | None = None,
    label: str = "",
) -> list[Array]:
    """Copies of contiguous host arrays, sharing slots. They are complete when the transfer is.

    The destination's casts go by the `names`, and their errors give the source's `label`.
    """
    cursor = cursor_over(
        transfer, [Span.of(a if a.flags.c_contiguous else a.T) for a in arrays], label
    )
    starts = list(accumulate((a.nbytes for a in arrays), initial=0))
    blob = Blob(0, starts[-1])
    tensors = [
        StoredTensor(
            name, Layout(a.dtype, a.shape, a.nbytes, not a.flags.c_contiguous), blob, offset
        )
        for a, offset, name in zip(arrays, starts, names or repeat("arr_0"), strict=False)
    ]
    return await read_tensors(transfer, cursor, tensors, destination, counted=False)


async def place_columns(
    transfer: Transfer, destination: Destination, batches: list[dict[str, Array]], label: str = ""
) -> list[dict[str, Array]]:
    """As `place`, for batches. Text, and the offsets of a `Ragged`, stay on the host."""
    if destination.takes_as_stored:
        return batches
    batches = list(map(dict, batches))
    moving = [
        (batch, name, column.values if isinstance(column, Ragged) else column)
        for batch in batches
        for name, column in batch.items()
        if isinstance(column, Ragged) or not is_text(column.dtype)
    ]
    names = [name for _, name, _ in moving]
    placed = await place(transfer, destination, [array for *_, array in moving], names, label)
    for (batch, name, _), array in zip(moving, placed, strict=True):
        column = batch[name]
        batch[name] = Ragged(array, column.offsets) if isinstance(column, Ragged) else array
    return batches
