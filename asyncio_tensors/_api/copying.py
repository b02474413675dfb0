"""Copies and allocations for the calls that are built on them."""

from collections.abc import Iterable

import numpy as np

from .._core.dtypes import Array, native
from .._core.spans import copy_on_host
from .._devices.operands import Operand, check_plain, operand
from .._formats.base import Layout
from .._runtime.futures import Future
from .._streams.base import INLINE_BYTES
from .._transfer.context import Transfer
from .._transfer.copy import copy_span, direct_device
from .._transfer.placement import Destination, await_producers
from .._transfer.plan import matched_order
from .call import Call


def matched_operands(dst: Array, src: Array) -> tuple[Operand, Operand]:
    target, source = operand(dst, "dst", writable=True), operand(src, "src")
    check_plain(source.dtype, "src")
    # Where one side has native byte order only, the order is a matter of storage, not a cast.
    order = native if target.any_order or source.any_order else np.dtype
    if (order(target.dtype), target.shape) != (order(source.dtype), source.shape):
        raise ValueError(
            f"src is {source.dtype} {source.shape}, but dst is {target.dtype} {target.shape}"
        )
    return target, source


async def copy_values(transfer: Transfer, target: Operand, source: Operand) -> None:
    """The dtypes differ in byte order at most."""
    assert target.backend is not None
    assert source.backend is not None
    await await_producers(transfer, [target, source])
    into, out_of = matched_order(target.span, target.dtype, source.span, source.dtype)
    await copy_span(transfer, into, target.backend, out_of, source.backend)


def issue_direct(
    transfer: Transfer, pairs: Iterable[tuple[Operand, Operand]]
) -> list[Future[None]]:
    """Put on one device's stream as many of the first copies as it can make by itself.

    The stream keeps them in order, and behind their frameworks' work, so the host waits for none.
    """
    issued: list[Future[None]] = []
    chosen = None
    followed: list[object] = []
    for target, source in pairs:
        assert target.backend is not None
        assert source.backend is not None
        device = direct_device(target.span, target.backend, source.span, source.backend)
        chosen = chosen or device
        if (
            device is None
            or device is not chosen
            or target.dtype != source.dtype
            or source.span.gpu not in (None, device.gpu)
        ):
            break
        stream = transfer.stream(device)
        for each in (target, source):
            if each.span.gpu is not None and each.producer not in followed:
                followed.append(each.producer)
                stream.follow(each.producer)
        issued.append(stream.copy([(target.span, source.span)]))
    return issued


async def copy_operands(call: Call, target: Operand, source: Operand) -> None:
    """A small copy on the host is made at once, with no checkpoint."""
    into, out_of = target.span, source.span
    plain = all(each.backend and not each.backend.staged for each in (target, source))
    if plain and target.dtype == source.dtype and not into.may_overlap(out_of):
        flat = into.nbytes <= 4 * INLINE_BYTES and into.merged().flat and out_of.merged().flat
        if flat or into.nbytes <= INLINE_BYTES:
            copy_on_host(into, out_of)
            return
    await call.run(call.bound(copy_values, target, source))


async def allocate(call: Call, destination: Destination, layout: Layout) -> Array:
    """A new array that nothing queued on any stream still uses."""
    [array] = await call.with_transfer(destination.allocate, [layout])
    return array
