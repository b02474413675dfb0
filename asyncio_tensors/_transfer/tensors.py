"""Reads tensors, or a region of one, into arrays.

What is not plain bytes in the source is dressed as a source, so that the read loop does the rest.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from .._core.dtypes import Array, HostArray
from .._core.errors import DeviceError, FormatError, LimitError
from .._core.limits import Limits, check_tensor_bytes
from .._core.regions import Region
from .._core.spans import Span
from .._core.text import quote
from .._devices.base import Backend
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import Checksum, Decoded, Deflated, Extent, Layout
from .._runtime.pacing import Pacer
from .._runtime.tasks import join, together, wait
from .._streams.base import Source
from .context import Transfer
from .copy import copy_span
from .cursor import Cursor
from .digest import Digest
from .inflate import InflateSource
from .placement import Destination, await_producers
from .plan import Part, Plan, matched_order, part, stored_order
from .read import read_plan
from .region_source import RegionSource

_SLAB_BYTES = 16 << 20


def result_layout(extent: Extent, region: Region | None) -> Layout:
    layout = extent.layout
    if region is None:
        return layout
    return layout._replace(
        shape=region.shape, nbytes=math.prod(region.shape) * layout.dtype.itemsize
    )


def check_extent(
    source: Source,
    limits: Limits,
    extent: Extent,
    backend: Backend | None,
    region: Region | None = None,
) -> None:
    """Raise if this tensor may not be loaded. The others are not affected."""
    label, name = source.label, extent.name
    if extent.refusal is not None:
        raise FormatError(f"{label}: tensor {quote(name)} {extent.refusal}")
    try:
        verified = source.size is not None and extent.raw
        check_tensor_bytes(limits, name, result_layout(extent, region).nbytes, verified=verified)
        if backend is not None:
            backend.holds(extent.layout.dtype)
    except LimitError as error:
        raise LimitError(f"{label}: {error}") from None
    except DeviceError as error:
        raise DeviceError(f"{label}: tensor {quote(name)}: {error}") from None


async def read_tensors(
    transfer: Transfer,
    cursor: Cursor,
    extents: Sequence[Extent],
    outs: Sequence[Operand | None],
    destination: Destination,
    region: Region | None = None,
) -> list[Array]:
    """Read checked tensors into `outs`, or into new arrays where those are None."""
    fresh = [result_layout(e, region) for e, out in zip(extents, outs, strict=True) if out is None]
    arrays = iter(await destination.allocate(transfer, fresh))
    await await_producers(transfer, [out for out in outs if out is not None])
    targets, pacer = [], Pacer()
    for out in outs:
        targets.append(destination.own(next(arrays)) if out is None else out)
        await pacer.step()
    await fill_tensors(transfer, cursor, extents, targets, region)
    return [target.array for target in targets]


async def fill_tensors(
    transfer: Transfer,
    cursor: Cursor,
    extents: Sequence[Extent],
    targets: Sequence[Operand],
    region: Region | None = None,
) -> None:
    """The part of `read_tensors` that moves bytes."""
    parts: list[Part] = []
    others: deque[Callable[[Cursor], Awaitable[None]]] = deque()
    pacer = Pacer()
    for extent, target in zip(extents, targets, strict=True):
        assert target.backend is not None
        layout, coding = extent.layout, extent.coding
        span = target.span if region is None else region.in_result(target.span)
        whole = span.nbytes == layout.nbytes
        if not span.nbytes and not whole:
            continue
        if isinstance(coding, Decoded):
            others.append(partial(_decode, transfer, extent, coding, region, span, target))
            continue
        span = stored_order(span, target.dtype, layout.dtype, fortran=layout.fortran)
        into = part(extent.offset, span, target.backend, extent.name)
        within = None
        if region is not None and not whole:
            within = region.in_file(layout.shape, layout.dtype.itemsize, fortran=layout.fortran)
        if isinstance(coding, Deflated):
            others.append(partial(_inflate, transfer, extent, coding, within, into))
        elif within is not None:
            others.append(partial(_read_part, transfer, extent.offset, within, into))
        else:
            if isinstance(coding, Checksum):
                into.digest = Digest(cursor.source.label, extent.name, coding, layout.nbytes)
                if not layout.nbytes:
                    await join(
                        transfer.proactor.workers.submit(into.digest.add, 0, memoryview(b""))
                    )
            parts.append(into)
        await pacer.step()
    plan = Plan()
    for into in sorted(parts, key=lambda each: each.offset):
        plan.add(into)
    await read_plan(transfer, cursor, plan, transfer.meter.add)

    async def work(lane: int) -> None:
        while others:
            await others.popleft()(cursor.fork(lane) if lane else cursor)

    if others:
        width = min(len(others), max(cursor.source.lanes, transfer.proactor.cores))
        await together([partial(work, lane) for lane in range(width)])


async def _read_part(
    transfer: Transfer, offset: int, within: Span | None, into: Part, cursor: Cursor
) -> None:
    """Read the bytes `within` the tensor at `offset`, or all of them."""
    into.offset = offset
    if within is not None:
        within = within.merged()
        if within.flat:
            into.offset += within.address
        else:
            source = RegionSource(cursor, within.at(offset, within.shape, within.strides))
            into.offset, cursor = 0, Cursor(source, transfer.pool)
    plan = Plan()
    plan.add(into)
    await read_plan(transfer, cursor, plan, transfer.meter.add)


async def _inflate(
    transfer: Transfer,
    extent: Extent,
    coding: Deflated,
    within: Span | None,
    into: Part,
    cursor: Cursor,
) -> None:
    source = InflateSource(cursor, extent, coding)
    inflated = Cursor(source, transfer.pool, horizon=math.inf)
    await _read_part(transfer, coding.skip, within, into, inflated)
    if within is None:
        await source.verify()


async def _decode(
    transfer: Transfer,
    extent: Extent,
    coding: Decoded,
    region: Region | None,
    span: Span,
    target: Operand,
    cursor: Cursor,
) -> None:
    """Have the format's library decode slabs of the first axis, and copy each into place."""
    assert target.backend is not None
    layout = extent.layout
    picks = (region or Region.of((), layout.shape)).ascending
    slices = tuple(slice(pick.start, pick[-1] + 1, pick.step) for pick in picks)
    rows = picks[0] if picks else range(1)
    step = (
        max(1, _SLAB_BYTES // (span.nbytes // len(rows)) * rows.step // coding.rows) * coding.rows
    )
    done = 0
    while done < len(rows):
        stop = min((rows[done] // step + 1) * step, rows[-1] + 1)  # whole chunks, each read once
        wanted = (slice(rows[done], stop, rows.step), *slices[1:]) if picks else ()
        try:
            values: HostArray = await wait(transfer.proactor.waiters.submit(coding.read, wanted))
        except FormatError as error:
            raise type(error)(f"{cursor.source.label}: {error}") from None
        slab = Span.of(values)
        into = span.at(done * span.strides[0], slab.shape, span.strides)
        into, slab = matched_order(into, target.dtype, slab, layout.dtype)
        await copy_span(transfer, into, target.backend, slab, HOST)
        transfer.meter.add(slab.nbytes)
        done += len(values) if picks else 1
