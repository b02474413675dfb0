"""Copies and allocations for the calls that are built on them."""

import numpy as np

from .._core.dtypes import Array, native
from .._core.spans import copy_on_host
from .._devices.operands import Operand, operand
from .._formats.base import Layout
from .._streams.base import INLINE_BYTES
from .._transfer.context import Transfer
from .._transfer.copy import copy_span
from .._transfer.placement import Destination, await_producers
from .._transfer.plan import stored_order
from .call import Call


def check_copyable(source: Operand) -> None:
    if source.dtype.hasobject:
        raise TypeError("a tensor cannot hold Python objects")


def matched_operands(dst: Array, src: Array) -> tuple[Operand, Operand]:
    target, source = operand(dst, "dst", writable=True), operand(src, "src")
    check_copyable(source)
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
    into, out_of = target.span, source.span
    if target.dtype != source.dtype:
        into = stored_order(into, target.dtype, source.dtype, fortran=False)
        out_of = out_of.at(0, into.shape, (*out_of.strides[:-1], into.shape[-1], 1))
    await copy_span(transfer, into, target.backend, out_of, source.backend)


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
