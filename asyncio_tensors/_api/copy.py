"""`copy` and `to_device`."""

from collections.abc import Iterable

from .._core.dtypes import Array
from .._devices.operands import check_plain, operand
from .._formats.base import Layout
from .._runtime.homes import current_home
from .call import Call
from .copying import allocate, copy_operands, matched_operands
from .devices import DeviceChoice, DeviceLike
from .pool import ProactorPool
from .queue import Event, checked_events


async def _after(events: list[Event]) -> None:
    await current_home().checkpoint()
    for event in events:
        await event


async def copy(
    dst: Array, src: Array, *, after: Iterable[Event] = (), pool: ProactorPool | None = None
) -> None:
    """Copy `src` into `dst`, on any devices and with any strides, once the events `after` are done.

    Shapes and dtypes must be equal. Views that overlap are copied as if through a temporary.
    Once a cancelled call has returned, nothing touches either array.
    """
    target, source = matched_operands(dst, src)
    events = checked_events(after)
    async with Call("bytes_copied", pool, None, None) as call:
        await call.locate([source, target])
        await _after(events)
        await copy_operands(call, target, source)
        call.meter.add(target.span.nbytes)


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
    check_plain(source.dtype, "array")
    async with Call("bytes_copied", pool, None, None) as call:
        await call.locate([source])
        destination = await choice.open(call)
        await _after(events)
        layout = Layout(source.dtype, source.shape, source.span.nbytes)
        result = await allocate(call, destination, layout)
        await copy_operands(call, destination.own(result), source)
        call.meter.add(layout.nbytes)
        return result
