"""One connection of a server, from its handshake to its last byte."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

from .._api.call import Call
from .._api.reader import Reader
from .._api.writer import Writer
from .._core.errors import EndOfTensors, TensorIOError
from ._faults import report
from ._gates import ServerGate, error_line
from ._stats import Counters
from ._tls import TlsWire
from ._wire import Wire

Handler: TypeAlias = Callable[[Reader, Writer], Awaitable[object]]

_REFUSAL_SECONDS = 1.0
"""How long a client that is still sending gets to finish, so that it goes on to read the reason."""


async def converse(
    handler: Handler,
    reader: Reader,
    writer: Writer,
    gate: ServerGate,
    call: Call,
    counters: Counters,
) -> None:
    """Run the handler. Its error is logged, counted and told to the client, and not raised."""
    wire, failed = gate.wire, False
    try:
        if isinstance(wire, TlsWire):
            await call.run(wire.shake_hands)
        async with writer:
            try:
                async with reader:
                    await handler(reader, writer)
            except Exception as error:
                # That is how a loop of `reader.read()` ends.
                failed = not (isinstance(error, EndOfTensors) and gate.ended)
                if failed:
                    _, reason = await report(call.proactor, error, wire.label, counters)
                    await _tell(wire, writer, reason)
    except Exception as error:
        if not failed:
            await report(call.proactor, error, wire.label, counters)
    else:
        await wire.linger(_REFUSAL_SECONDS * failed)


async def _tell(wire: Wire, writer: Writer, reason: str) -> None:
    with suppress(OSError, TensorIOError, ValueError):
        # This raises if a record was cut short, which the text could otherwise complete.
        await writer.flush()
        await wire.send([memoryview(error_line(reason))])
