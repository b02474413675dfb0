"""Copies between arrays. Host memory stands in for a file, so loads and downloads do the work."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np

from .._core import DeviceError, Layout, Ranges, Span, simplify
from .._devices import HOST, DeviceBackend, Fence, Method, Operand, plan_copy, span_of
from .._io import LocalSource
from .._native import Extent, MoveJob, Pieces
from .._runtime import Future, map_bounded, pace, wait_or_cancel
from .allocate import ON_HOST, Destination, await_producers
from .cursor import Cursor
from .download import download
from .plan import Chunk, Conversion, Move, Plan
from .read import LANE_BYTES, read_plan
from .transfer import Transfer

_BYTE = np.dtype(np.uint8)


class _SpanSource(LocalSource):
    located = True

    def __init__(self, spans: Sequence[Span], label: str, start: int) -> None:
        self._spans = [span.merged() for span in spans]
        self._starts = list(accumulate((span.nbytes for span in spans), initial=start))
        super().__init__(label, self._starts[-1])

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        found, end = [], offset + nbytes
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            size = min(end, self._starts[index + 1]) - offset
            found.append(Extent(self._spans[index], offset - self._starts[index], size))
            offset += size
        return found

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        pieces = Pieces()
        for offset, view in ranges:
            done = 0
            for extent in self.extents(offset, len(view)):
                pieces.add(extent, view, done)
                done += extent.nbytes
        MoveJob(pieces).run()


def cursor_over(
    transfer: Transfer, spans: Sequence[Span], label: str = "", start: int = 0
) -> Cursor:
    """Reads the bytes of some host spans, each in C order, end to end from offset `start` on."""
    return Cursor(_SpanSource(spans, label, start).on(transfer.proactor), transfer.pool)


def _direct_device(
    target: Span, into: DeviceBackend, source: Span, out_of: DeviceBackend, *, pinned: bool = False
) -> DeviceBackend | None:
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


def _issue(
    transfer: Transfer,
    device: DeviceBackend,
    copies: Sequence[tuple[Span, Span]],
    producers: Iterable[object],
) -> list[Future[None]]:
    """Have a device make these copies in order, behind what is queued on the `producers`.

    This blocks. The futures are done as the copies are, and so is the transfer.
    """
    stream = device.stream(transfer.proactor.waiters)
    fences: deque[tuple[Fence, Future[None]]] = deque()

    def finish(kept: object) -> None:
        try:
            while fences:
                fences[0][0]()
                fences.popleft()[1].finish(None)
        except BaseException as error:
            with suppress(Exception):
                stream.close()
            for _, done in fences:
                done.fail(error)
            raise
        stream.close()

    try:
        for producer in producers:
            stream.follow(producer)
        for copy in copies:
            stream.copy([copy])
            fences.append((stream.record(), Future()))
        return [done for _, done in fences]
    finally:
        transfer.finish_later(stream, partial(finish, copies))


async def _copy_directly(
    transfer: Transfer,
    device: DeviceBackend,
    copies: Sequence[tuple[Span, Span]],
    producers: Iterable[object] = (),
) -> list[Future[None]]:
    job = transfer.proactor.waiters.submit(_issue, transfer, device, copies, producers)
    return await wait_or_cancel(job)


async def issue_direct(
    transfer: Transfer, copies: Iterable[tuple[Operand, Operand]]
) -> list[Future[None]]:
    """Put on one device's stream as many of the first copies as it can make by itself.

    The stream keeps them in order, and behind their frameworks' work, so the host waits for none.
    """
    chosen, spans, producers = None, [], []
    for target, source in copies:
        assert target.backend is not None
        assert source.backend is not None
        device = _direct_device(target.span, target.backend, source.span, source.backend)
        chosen = chosen or device
        if (
            device is None
            or device is not chosen
            or target.dtype != source.dtype
            or source.span.gpu not in (None, device.gpu)
        ):
            break
        spans.append((target.span, source.span))
        for each in (target, source):
            if each.span.gpu is not None and each.producer not in producers:
                producers.append(each.producer)
    return await _copy_directly(transfer, chosen, spans, producers) if chosen and spans else []


async def copy_values(
    transfer: Transfer,
    target: Operand,
    source: Operand,
    *,
    settled: bool = False,
    label: str = "",
    name: str | None = None,
) -> None:
    """Copy between arrays of one shape, as if through a temporary. It is complete on return.

    Values are cast if the dtypes differ, and a `CastError` then gives the source's `label` and the
    tensor's `name`. `settled` arrays have no framework's work queued.
    """
    assert target.backend is not None
    assert source.backend is not None
    if not settled:
        await await_producers(transfer, [target, source])
    into, out_of = target.span, source.span
    if (conversion := Conversion.between(target.dtype, source.dtype, name)).cast is not None:
        if out_of.gpu is not None:  # a cast has a slot on one side
            [array] = await ON_HOST.allocate(transfer, [Layout.of(source.dtype, source.shape)])
            await _copy_span(transfer, out_of := Span.of(array), HOST, source.span, source.backend)
        plan = Plan(Move.of(0, into, target.backend, conversion))
        await read_plan(transfer, cursor_over(transfer, [out_of], label), plan, counted=False)
        await transfer.drain()
        return
    if conversion.granule > 1:
        into = conversion.applied(into)
        out_of = out_of.at(0, into.shape, (*out_of.strides[:-1], into.shape[-1], 1))
    await _copy_span(transfer, into, target.backend, out_of, source.backend)


async def copy_many(transfer: Transfer, copies: Sequence[tuple[Operand, Operand]]) -> None:
    """Copy arrays into contiguous host arrays of their dtypes, which overlap nothing.

    Those on the host are one plan, which all cores share, and a GPU's go on one stream.
    """
    await await_producers(transfer, [source for _, source in copies])
    plan, spans, direct = Plan(), [], defaultdict(list)
    for target, source in copies:
        assert target.backend is not None
        assert source.backend is not None
        if not source.backend.staged:
            plan.add(Move(plan.nbytes, target.nbytes, target.span.merged().view()))
            spans.append(source.span)
        elif device := _direct_device(target.span, target.backend, source.span, source.backend):
            direct[device].append(simplify(target.span, source.span))
        else:
            await copy_values(transfer, target, source, settled=True)
        await pace()
    for device, own in direct.items():
        await _copy_directly(transfer, device, own)
    await read_plan(transfer, cursor_over(transfer, spans), plan, counted=False)
    await transfer.drain()


async def _copy_span(
    transfer: Transfer, target: Span, into: DeviceBackend, source: Span, out_of: DeviceBackend
) -> None:
    if not target.nbytes or (target.gpu, target.address, target.strides) == (
        (source.gpu, source.address, source.strides)
    ):
        return
    target, source = simplify(target, source)
    across_gpus = None not in (target.gpu, source.gpu) and target.gpu != source.gpu
    if target.may_overlap(source) or (across_gpus and not (target.flat and source.flat)):
        # Only flat runs cross between GPUs, so each side packs or unpacks its own.
        where = into if across_gpus and source.merged().flat else out_of
        [block] = await Destination(where).allocate(transfer, [Layout.of(_BYTE, (target.nbytes,))])
        middle = span_of(block).packed(0, target.shape)
        await _copy_span(transfer, middle, where, source, out_of)
        await _copy_span(transfer, target, into, middle, where)
        return
    if device := _direct_device(target, into, source, out_of):
        await _copy_directly(transfer, device, [(target, source)])
    elif not await _copied_as_pinned(transfer, target, into, source, out_of):
        # To a GPU, `cpu:N` is host memory.
        if target.gpu is None and (source.gpu is not None or (out_of.staged and not into.staged)):
            move = Move.of(0, source, out_of)
            await transfer.proactor.on_lane(_to_host, transfer, target.merged(), move)
        else:
            plan = Plan(Move.of(0, target, into))
            await read_plan(transfer, cursor_over(transfer, [source]), plan, counted=False)
    await transfer.drain()


async def _to_host(transfer: Transfer, target: Span, move: Move) -> None:
    assert move.device is not None
    ring = transfer.ring(move.device)
    lanes = min(transfer.proactor.cores, max(1, ring.share // 2))
    share = max(2 * LANE_BYTES, -(-move.nbytes // lanes))

    async def unpack(chunk: Chunk, views: list[memoryview]) -> None:
        pieces = Pieces()
        pieces.add(Extent(Span.of_bytes(views[0]), 0, chunk.nbytes), target, chunk.pieces[0][1])
        await transfer.proactor.offload(MoveJob(pieces).run)

    async def fetch(start: int) -> None:
        (plan := Plan()).put((move, start, min(start + share, move.nbytes)))
        await download(transfer, plan.chunks(lambda _: ring.slot_bytes), "", unpack)

    await map_bounded(fetch, range(0, move.nbytes, share), lanes)


async def _copied_as_pinned(
    transfer: Transfer, target: Span, into: DeviceBackend, source: Span, out_of: DeviceBackend
) -> bool:
    """Copy between a GPU and the host without the ring, if somebody else has pinned the latter."""
    gpu = _direct_device(target, into, source, out_of, pinned=True)
    host, submit = target if target.gpu is None else source, transfer.proactor.waiters.submit
    if gpu is None or not await wait_or_cancel(submit(gpu.may_be_pinned, host)):
        return False
    try:
        await _copy_directly(transfer, gpu, [(target, source)])
    except DeviceError:  # it is pinned in parts; the ring will meet any other cause again
        return False
    return True
