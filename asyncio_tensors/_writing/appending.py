"""Finds where the next record belongs in a file of npy records and messages."""

from .._core import FormatError, TruncatedError
from .._engine import Transfer
from .._formats import NPY, SNIFF_BYTES
from .._io import AppendSink
from .._reading import IncomingMessage, RecordStream, is_message
from .._runtime import pace


async def _skip_message(records: RecordStream) -> bool:
    await records.finish_record()
    if found := is_message(await records.cursor.need(SNIFF_BYTES)):
        message = IncomingMessage(records)
        await message.read_header()
        await message.skip()
        await pace()
    return found


async def find_end(transfer: Transfer, sink: AppendSink) -> None:
    """Only a record that a killed writer provably never finished is removed.

    A damaged length, or a copy that was cut off, looks just like one.
    """
    source = sink.target.on(transfer.proactor)
    records = RecordStream(transfer, source, NPY)
    fault = None
    try:
        while await _skip_message(records) or await records.skip_run():
            pass
    except FormatError as error:
        fault = error
    if await sink.begin_at(end := records.boundary):
        return
    if fault is not None and not end and not isinstance(fault, TruncatedError):
        raise fault  # it is some other kind of file
    raise FormatError(
        f"{sink.label}: the record at offset {end:,} is damaged or cut short, and the "
        f"{source.size - end:,} bytes from there on may hold acknowledged data, so nothing was "
        f"removed; append to another file, or give them up with os.truncate(path, {end})"
    ) from fault
