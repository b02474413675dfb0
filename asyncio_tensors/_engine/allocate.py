"""Where tensors are put: in new arrays on a device, or in the caller's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .._core import (
    Array,
    Casts,
    DType,
    Layout,
    Packed,
    Region,
    Shape,
    Span,
    StoredTensor,
    byte_view,
    cast_fault,
    native,
    quote,
    yield_gil,
)
from .._devices import HOST, Consumer, DeviceBackend, Fence, Operand, span_of
from .._runtime import current_lane, mapped_bytes, may_be_cut_short, wait_or_cancel
from .plan import Conversion, Move
from .read import LANE_BYTES
from .transfer import Transfer

_INSTANT_ARRAYS = 64
_SETTLED = object()
_ANYBODY = Consumer()


@dataclass(frozen=True, slots=True)
class Destination:
    """A device, and who will use the results there.

    Attributes:
        lazy: Host arrays take memory only as they fill, and give it back when they are dropped.
        casts: The dtypes that results are to have, if not those that are stored.
    """

    backend: DeviceBackend
    consumer: Consumer = _ANYBODY
    lazy: bool = False
    casts: Casts | None = None

    @property
    def takes_as_stored(self) -> bool:
        """Whether a plain host array of the stored values will do as a result."""
        return self.backend is HOST and self.casts is None

    def layout(self, stored: StoredTensor, region: Region | None = None) -> Layout:
        """The layout of a tensor's result. Raises `TypeError` if it cannot be cast as asked."""
        layout = stored.layout if region is None else part_layout(stored, region)
        if self.casts is None:
            return layout
        dtype = self.casts.dtype_of(stored.name, layout.dtype, stored.packed and stored.packed.name)
        return layout if dtype == layout.dtype else Layout.of(dtype, layout.shape, layout.fortran)

    def _empties(self, layouts: Sequence[Layout]) -> tuple[list[Array], Fence | None]:
        backend, arrays = self.backend, []
        if not backend.instant:
            backend.reserve([layout.nbytes for layout in layouts], self.consumer)
        for layout in layouts:
            dtype = backend.device_dtype(layout.dtype)
            if self.lazy and backend is HOST:
                array = np.ndarray(layout.stored_shape, dtype, mapped_bytes(layout.nbytes))
            else:
                array = backend.empty(layout.stored_shape, dtype, self.consumer)
            arrays.append(array.T if layout.fortran else array)
            yield_gil()
        return arrays, backend.fence(self.consumer.stream)  # kernels may still use these blocks

    async def allocate(self, transfer: Transfer, layouts: Sequence[Layout]) -> list[Array]:
        """New arrays, which nothing that is queued on any stream still uses."""
        few = len(layouts) <= _INSTANT_ARRAYS or current_lane() is not None
        if not layouts or (self.backend.instant and few):
            return self._empties(layouts)[0] if layouts else []
        submit = transfer.proactor.waiters.submit
        arrays, fence = await wait_or_cancel(submit(self._empties, layouts))
        if fence is not None:
            await transfer.wait_for_device(submit(fence))
        return arrays

    def own(self, array: Array) -> Operand:
        """An array that was allocated here, and that no framework has work queued on."""
        return Operand(array, array.dtype, array.shape, span_of(array), self.backend, _SETTLED)

    def move(self, offset: int, array: Array, layout: Layout, name: str | None = None) -> Move:
        """The move that fills an array that was allocated here, from values with this layout."""
        if self.backend.staged or not layout.nbytes or self.casts is not None:
            return operand_move(offset, self.own(array), layout, name)
        return Move(offset, layout.nbytes, byte_view(array.T if layout.fortran else array))


ON_HOST = Destination(HOST)


def needs_guard(span: Span, *, local: bool) -> bool:
    """Whether Python would copy this part of a mapped file, and die if that has been cut short.

    Only the core and the kernel move large ranges to or from a source or sink that is `local`.
    """
    return may_be_cut_short(span.owner) and not (local and span.nbytes > LANE_BYTES)


def operand_move(
    offset: int, operand: Operand, layout: Layout, name: str | None = None, *, local: bool = True
) -> Move:
    assert operand.backend is not None
    span = operand.span.transposed() if layout.fortran else operand.span
    conversion = Conversion.between(operand.dtype, layout.dtype, name)
    guarded = needs_guard(span, local=local)
    return Move.of(offset, span, operand.backend, conversion, guarded=guarded)


def part_layout(stored: StoredTensor, region: Region | None) -> Layout:
    """The layout of the values that are read, before any cast."""
    layout = stored.layout
    return layout if region is None else Layout.of(layout.dtype, region.shape, layout.fortran)


def mismatch(
    out: Operand, name: str, dtype: DType, shape: Shape, packed: Packed | None = None
) -> str | None:
    """Why `out` cannot take this tensor, if it cannot."""
    fits, why = out.dtype == (native(dtype) if out.any_order else dtype), ""
    if not fits and packed is not None:
        why = f": it is packed as {packed.name}, which cannot be cast"
    elif not fits and out.any_dtype:
        fits = (fault := cast_fault(dtype, out.dtype)) is None
        why = "" if fits else f": {fault}"
    if fits and out.shape == shape:
        return None
    return f"tensor {quote(name)} is {dtype} {shape}, but its out is {out.dtype} {out.shape}{why}"


def _wait_for_stream(backend: DeviceBackend, producer: object) -> None:
    if (fence := backend.fence(producer)) is not None:
        fence()


async def await_producers(transfer: Transfer, operands: Iterable[Operand]) -> None:
    """Wait, holding no slot, for the work that frameworks have queued on these arrays."""
    streams = {
        (operand.backend, getattr(operand.producer, "ptr", operand.producer)): operand.producer
        for operand in operands
        if operand.span.gpu is not None and operand.producer is not _SETTLED
    }
    for (backend, _), producer in streams.items():
        assert backend is not None
        job = transfer.proactor.waiters.submit(_wait_for_stream, backend, producer)
        await transfer.wait_for_device(job)
