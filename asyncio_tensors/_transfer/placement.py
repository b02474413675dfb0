"""Where tensors are put: in new arrays on a device, or in the caller's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._core.dtypes import Array, DType, Shape, native
from .._core.text import quote
from .._devices.base import Backend
from .._devices.host import HOST
from .._devices.operands import Operand, span_of
from .._formats.base import Layout
from .._runtime.memory import host_empty, worth_rounding
from .._runtime.pacing import Pacer
from .._runtime.tasks import join
from .context import Transfer
from .plan import Part, part, stored_order

_INSTANT_ARRAYS = 64
_SETTLED = object()


@dataclass(frozen=True, slots=True)
class Destination:
    """A device, and the framework stream that will use the results."""

    backend: Backend
    consumer: object = None

    def _empty(self, layout: Layout, *, rounded: bool) -> Array:
        dtype = self.backend.holds(layout.dtype)
        shape = layout.shape[::-1] if layout.fortran else layout.shape
        if rounded:
            array = host_empty(shape, dtype, rounded=True)
        else:
            array = self.backend.empty(shape, dtype, self.consumer)
        return array.T if layout.fortran else array

    def _empties(self, layouts: Sequence[Layout]) -> list[Array]:
        rounded = worth_rounding([each.nbytes for each in layouts] if self.backend is HOST else [])
        pacer = Pacer()
        arrays = []
        for index, layout in enumerate(layouts):
            arrays.append(self._empty(layout, rounded=index in rounded))
            pacer.breathe()
        return arrays

    async def allocate(self, transfer: Transfer, layouts: Sequence[Layout]) -> list[Array]:
        """New arrays, which the transfer's stream may now fill."""
        if not layouts or (self.backend.instant and len(layouts) <= _INSTANT_ARRAYS):
            return self._empties(layouts)
        arrays = await join(transfer.proactor.waiters.submit(self._empties, layouts))
        if self.backend.gpu is not None:  # queued kernels may still be using these blocks
            transfer.stream(self.backend).follow(self.consumer)
        return arrays

    def own(self, array: Array) -> Operand:
        """An array that was allocated here, and that no framework has work queued on."""
        return Operand(array, array.dtype, array.shape, span_of(array), self.backend, _SETTLED)

    def part(self, offset: int, array: Array, layout: Layout, name: str) -> Part:
        span = stored_order(span_of(array), array.dtype, layout.dtype, fortran=layout.fortran)
        return part(offset, span, self.backend, name)


ON_HOST = Destination(HOST)


def operand_part(offset: int, operand: Operand, layout: Layout, name: str) -> Part:
    assert operand.backend is not None
    span = stored_order(operand.span, operand.dtype, layout.dtype, fortran=layout.fortran)
    return part(offset, span, operand.backend, name)


def mismatch(out: Operand, name: str, dtype: DType, shape: Shape) -> str | None:
    """Why `out` cannot take this tensor, if it cannot."""
    if out.shape == shape and out.dtype == (native(dtype) if out.any_order else dtype):
        return None
    return f"tensor {quote(name)} is {dtype} {shape}, but its out is {out.dtype} {out.shape}"


async def await_producers(transfer: Transfer, operands: Sequence[Operand]) -> None:
    """Wait, holding no slot, for the work that frameworks have queued on these arrays."""
    streams = {
        (operand.backend, getattr(operand.producer, "ptr", operand.producer)): operand.producer
        for operand in operands
        if operand.span.gpu is not None and operand.producer is not _SETTLED
    }
    for (backend, _), producer in streams.items():
        assert backend is not None
        await transfer.device(transfer.stream(backend).follow(producer))
