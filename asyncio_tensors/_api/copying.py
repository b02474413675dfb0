"""`copy` and `to_device`."""

from collections.abc import Iterable

from .._core import Array, Layout
from .._devices import check_no_objects, matched_operands, operand
from .._runtime import current_scheduler
from .devices import DeviceChoice, DeviceLike
from .operation import Operation
from .pool import ProactorPool
from .queue import Event, checked_events


async def _after(events: list[Event]) -> None:
    await current_scheduler().checkpoint()
    for event in events:
        await event


async def copy(
    dst: Array, src: Array, *, after: Iterable[Event] = (), pool: ProactorPool | None = None
) -> None:
    """Copy `src` into `dst`, on any devices and with any strides, once the events `after` are done.

    Shapes and dtypes must be equal. Views that overlap are copied as if through a temporary.
    Once a cancelled call has returned, nothing touches either array.

    A strided copy between two GPUs takes a temporary too. A DLPack `dst` must say that it is
    writable, which takes version 1 of the protocol. A sharded JAX array is gathered on the host.
    """
    target, source = matched_operands(dst, src)
    events = checked_events(after)
    async with Operation("bytes_copied", pool, None, None) as operation:
        await operation.locate([source, target])
        await _after(events)
        await operation.copy(target, source)
        operation.meter.add(target.span.nbytes)


async def to_device(
    array: Array,
    device: DeviceLike,
    *,
    after: Iterable[Event] = (),
    pool: ProactorPool | None = None,
) -> Array:
    """A new C-order copy of `array` on `device`, made once the events `after` are done.

    It is a copy even if the array is on that device already. `device=None` gives a NumPy array.
    """
    source, choice, events = operand(array, "array"), DeviceChoice(device), checked_events(after)
    check_no_objects(source.dtype, "array")
    async with Operation("bytes_copied", pool, None, None) as operation:
        await operation.locate([source])
        destination = await choice.open(operation)
        await _after(events)
        layout = Layout(source.dtype, source.shape, source.span.nbytes)
        result = await operation.allocate(destination, layout)
        await operation.copy(destination.own(result), source)
        operation.meter.add(layout.nbytes)
        return result
