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
from .._devices.planner import Method, plan_copy, simplify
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


def direct_device(
    target: Span, into: Backend, source: Span, out_of: Backend, *, pinned: bool = False
) -> Backend | None:
    """The device whose stream can make this copy in one step, with no slot and no temporary.

    With `pinned`, the host's side is taken to be page-locked, wherever it came from.
    """
    if not target.nbytes or target.may_overlap(source):
        return None
    if target.gpu == source.gpu:
        return into if into.staged and out_of.staged else None
    method = plan_copy(target, source).method
    if target.gpu is not None and source.gpu is not None:
        return into if method is Method.FLAT else None
    gpu, host = (out_of, into) if target.gpu is None else (into, out_of)
    # Rearranging takes a twin on the GPU, which the ring keeps down to the size of a slot.
    return gpu if (pinned or host.pinned) and method is not Method.PACKED else None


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
        where = into if across_gpus and source.merged().flat else out_of
        [block] = await Destination(where).allocate(
            transfer, [Layout(_BYTE, (target.nbytes,), target.nbytes)]
        )
        await transfer.drain()
        middle = span_of(block).packed(0, target.shape)
        await copy_span(transfer, middle, where, source, out_of)
        await copy_span(transfer, target, into, middle, where)
        return
    device = direct_device(target, into, source, out_of)
    if device is None and (target.gpu is None) != (source.gpu is None):
        device = await _if_pinned(transfer, target, into, source, out_of)
        # To a GPU, `cpu:N` is host memory.
        into, out_of = (HOST, out_of) if target.gpu is None else (into, HOST)
    plan = Plan()
    if device is not None:
        transfer.stream(device).copy([(target, source)])
    elif into.staged or (not out_of.staged and not source.flat):
        plan.add(part(0, target, into, ""))
        await _from_host(transfer, _SpanStore([source]), plan)
    else:
        plan.add(part(0, source, out_of, ""))
        await _to_host(transfer, _SpanStore([target]), plan)
    await transfer.drain()


async def _if_pinned(
    transfer: Transfer, target: Span, into: Backend, source: Span, out_of: Backend
) -> Backend | None:
    """As `direct_device`, after asking CUDA whether somebody else has pinned the host's side."""
    gpu = direct_device(target, into, source, out_of, pinned=True)
    if gpu is None:
        return None
    host = target if target.gpu is None else source
    return gpu if await join(transfer.proactor.waiters.submit(gpu.reaches, host)) else None
