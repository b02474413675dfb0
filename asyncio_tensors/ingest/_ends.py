"""The library's reader and writer over a wire."""

from functools import partial

from .._api.call import Call
from .._api.devices import DeviceLike
from .._api.pool import ProactorPool
from .._api.reader import Reader
from .._api.targets import Target
from .._api.writer import Writer
from .._formats.base import Options
from .._streams.base import Sink, Source
from .._streams.file_sinks import Writing
from .._streams.opener import at_once
from ._gates import WireGate
from ._wire import Wire


class _WireSource(Source):
    def __init__(self, wire: Wire) -> None:
        self.label = wire.label
        self._wire = wire

    def available(self) -> int:
        return self._wire.available()

    async def readinto(self, view: memoryview) -> int:
        await self._wire.pacer.step()
        return await self._wire.receive(view)


class _WireSink(Sink):
    """Closing its writer tells the peer that nothing more will come."""

    def __init__(self, wire: Wire) -> None:
        self.label = wire.label
        self._wire = wire

    def write_now(self, data: bytes) -> int:
        count = self._wire.send_now(data)
        self.written += count
        return count

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._wire.send(views)

    async def commit(self) -> None:
        await self._wire.send_end()


def reader_of(gate: WireGate, call: Call, device: DeviceLike, read_ahead: int) -> Reader:
    return Reader(call, at_once(partial(_WireSource, gate.wire)), device, "npy", read_ahead, gate)


def writer_of(wire: Wire, pool: ProactorPool | None) -> Writer:
    opener = at_once(partial(_WireSink, wire), small=True)
    target = Target(opener, "npy", Options(), Writing(), None, None, named=False)
    return Writer(Call("bytes_written", pool, None, None), target, None)
