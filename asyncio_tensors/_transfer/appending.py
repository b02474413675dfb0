"""Finds where the next record belongs in a file of npy records."""

import warnings

from .._core.errors import FormatError, TruncatedError
from .._formats import NPY
from .._formats.npy import MAGIC
from .._runtime.pacing import Pacer
from .._streams.file_sinks import AppendSink
from .._streams.sources import StoreSource
from .context import Transfer
from .records import Records

_SEARCH_BYTES = 256 << 10
_OVERLAP_BYTES = 1024  # holds any header that `recall` knows


async def _last_whole_record(records: Records, size: int) -> int | None:
    """Where a record starts that lies past the boundary, and ends with the file."""
    pacer = Pacer()
    for start in range(records.boundary + 1, size, _SEARCH_BYTES):
        nbytes = min(_SEARCH_BYTES + _OVERLAP_BYTES, size - start)
        data, at = bytes(await records.cursor.take(start, nbytes)), -1
        while (at := data.find(MAGIC, at + 1)) >= 0:
            known = NPY.recall(memoryview(data)[at:], records.transfer.limits)
            if known is not None and start + at + known[0] + known[1].nbytes == size:
                return start + at
            await pacer.step()
    return None


async def find_end(transfer: Transfer, sink: AppendSink) -> None:
    """A last record that was cut short is removed. Any other fault is an error."""
    source = StoreSource(sink.store)
    source.proactor = transfer.proactor
    records = Records(transfer, source, NPY, frugal=False)
    try:
        while await records.skip_run():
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
