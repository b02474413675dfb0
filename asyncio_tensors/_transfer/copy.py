"""Copies between arrays. Host memory stands in for a file, so the same two loops do the work."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from .._core.buffers import Ranges
from .._core.dtypes import Array, HostArray
from .._core.spans import Span, copy_on_host
from .._devices.base import Backend
from .._devices.host import HOST
from .._devices.operands import span_of
from .._devices.planner import simplify
from .._formats.base import Layout
from .._runtime.pacing import Pacer
from .._runtime.tasks import join, together
from .._streams.sinks import StoreSink
from .._streams.sources import StoreSource
from .._streams.stores import Store
from .context import Transfer
from .cursor import Cursor
from .placement import Destination
from .plan import Plan, part
from .read import LANE_BYTES, read_plan
from .write import write_plan

_BYTE = np.dtype(np.uint8)


class _SpanStore(Store):
    """The bytes of some host spans, each in C order, end to end."""

    label = "<array>"

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = [span.merged() for span in spans]
        self.starts = list(accumulate((span.nbytes for span in spans), initial=0))
        self.size = self.starts[-1]

    def _pairs(self, offset: int, view: memoryview) -> Iterator[tuple[Span, Span]]:
        """Blocks of the spans, each with its twin in `view`."""
        flat, done = Span.of_bytes(view), 0
        while done < len(view):
            index = bisect_right(self.starts, offset + done) - 1
            span, start = self._spans[index], offset + done - self.starts[index]
            for block in span.blocks(start, min(span.nbytes, start + len(view) - done)):
                yield block, flat.packed(done, block.shape)
                done += block.nbytes

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        for offset, view in ranges:
            for block, twin in self._pairs(offset, view):
                copy_on_host(twin, block)

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            for block, twin in self._pairs(offset, view):
                copy_on_host(block, twin)
            offset += len(view)


def _uncounted(nbytes: int) -> None:
    pass


async def _from_host(transfer: Transfer, store: _SpanStore, plan: Plan) -> None:
    source = StoreSource(store)
    source.proactor = transfer.proactor
    await read_plan(transfer, Cursor(source, transfer.pool), plan, _uncounted)


async def _to_host(transfer: Transfer, store: _SpanStore, plan: Plan) -> None:
    calls = []
    for lane in plan.split(max(1, min(transfer.proactor.cores, plan.nbytes // LANE_BYTES))):
        if lane.pieces:
            sink = StoreSink(store, lane.pieces[0].offset)
            sink.proactor = transfer.proactor
            calls.append(partial(write_plan, transfer, sink, lane, _uncounted))
    await together(calls)


async def place(
    transfer: Transfer, destination: Destination, arrays: Sequence[HostArray]
) -> list[Array]:
    """Copies of contiguous host arrays, sharing slots. They are complete when the stream is."""
    layouts = [Layout(a.dtype, a.shape, a.nbytes, not a.flags.c_contiguous) for a in arrays]
    results = await destination.allocate(transfer, layouts)
    store = _SpanStore([Span.of(a if a.flags.c_contiguous else a.T) for a in arrays])
    plan = Plan()
    pacer = Pacer()
    for offset, result, layout in zip(store.starts, results, layouts, strict=False):
        plan.add(destination.part(offset, result, layout, ""))
        await pacer.step()
    await _from_host(transfer, store, plan)
    return results


async def copy_span(
    transfer: Transfer, target: Span, into: Backend, source: Span, out_of: Backend
) -> None:
    """Copy between spans of one shape, as if through a temporary. It is complete on return."""
    if not target.nbytes or (target.gpu, target.address, target.strides) == (
        (source.gpu, source.address, source.strides)
    ):
        return
    target, source = simplify(target, source)
    across_gpus = None not in (target.gpu, source.gpu) and target.gpu != source.gpu
    if target.may_overlap(source) or (across_gpus and not (target.flat and source.flat)):
        # Only flat runs cross between GPUs, so each side packs or unpacks its own.
        where = into if across_gpus and source.flat else out_of
        [block] = await Destination(where).allocate(
            transfer, [Layout(_BYTE, (target.nbytes,), target.nbytes)]
        )
        await transfer.drain()
        middle = span_of(block).packed(0, target.shape)
        await copy_span(transfer, middle, where, source, out_of)
        await copy_span(transfer, target, into, middle, where)
        return
    if (target.gpu is None) != (source.gpu is None):  # to a GPU, `cpu:N` is host memory
        into, out_of = (HOST, out_of) if target.gpu is None else (into, HOST)
    device, host = (into, source) if into.staged else (out_of, target)
    plan = Plan()
    if (into.staged and out_of.staged) or await _is_direct(transfer, device, host):
        transfer.stream(device).copy([(target, source)])
    elif into.staged or (not out_of.staged and not source.flat):
        plan.add(part(0, target, into, ""))
        await _from_host(transfer, _SpanStore([source]), plan)
    else:
        plan.add(part(0, source, out_of, ""))
        await _to_host(transfer, _SpanStore([target]), plan)
    await transfer.drain()


async def _is_direct(transfer: Transfer, device: Backend, host: Span) -> bool:
    """Whether a GPU can copy straight to or from this host memory."""
    if device.gpu is None or not host.merged().flat:
        return False
    return await join(transfer.proactor.waiters.submit(device.reaches, host))
