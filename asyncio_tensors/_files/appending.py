"""Finds where the next record belongs in a file of npy records and messages."""

import warnings

from .._core import FormatError, TruncatedError, view_of
from .._engine import Transfer
from .._formats import MAGIC, NPY, SNIFF_BYTES
from .._io import AppendSink, StoreSource
from .._runtime import pace
from .messages import IncomingMessage, is_message
from .records import RecordStream

_SEARCH_BYTES = 256 << 10
_OVERLAP_BYTES = 1024  # holds any header that `parse_cached` knows


async def _last_whole_record(records: RecordStream, size: int) -> int | None:
    """Where a record starts that lies past the boundary, and ends with the file."""
    for start in range(records.boundary + 1, size, _SEARCH_BYTES):
        nbytes = min(_SEARCH_BYTES + _OVERLAP_BYTES, size - start)
        data, at = bytes(await records.cursor.take(start, nbytes)), -1
        while (at := data.find(MAGIC, at + 1)) >= 0:
            known = NPY.parse_cached(view_of(data)[at:], records.transfer.limits)
            if known is not None and start + at + known[0] + known[1].nbytes == size:
                return start + at
            await pace()
    return None


async def _skip_message(records: RecordStream) -> bool:
    await records.finish_record()
    if found := is_message(await records.cursor.need(SNIFF_BYTES)):
        message = IncomingMessage(records)
        await message.read_header()
        await message.skip()
        await pace()
    return found


async def find_end(transfer: Transfer, sink: AppendSink) -> None:
    """A last record that was cut short is removed. Any other fault is an error."""
    source = StoreSource(sink.store, transfer.proactor)
    records = RecordStream(transfer, source, NPY)
    try:
        while await _skip_message(records) or await records.skip_run():
            pass
    except TruncatedError:
        if (whole := await _last_whole_record(records, source.size)) is not None:
            raise FormatError(
                f"{sink.label}: the record at offset {records.boundary:,} is damaged or cut short, "
                f"but a whole one follows at offset {whole:,}; nothing was removed"
            ) from None
        warnings.warn(
            f"{sink.label}: the last record was cut short; removing its "
            f"{source.size - records.boundary:,} bytes from offset {records.boundary:,}",
            RuntimeWarning,
            stacklevel=1,
        )
    await sink.begin_at(records.boundary)
