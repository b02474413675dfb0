"""Finds where the next record belongs in a file of npy records."""

import warnings

from .._core.errors import TruncatedError
from .._formats import NPY
from .._streams.file_sinks import AppendSink
from .._streams.sources import StoreSource
from .context import Transfer
from .records import Records


async def find_end(transfer: Transfer, sink: AppendSink) -> None:
    """A last record that was cut short is removed. Any other fault is an error."""
    source = StoreSource(sink.store)
    source.proactor = transfer.proactor
    records = Records(transfer, source, NPY, frugal=False)
    try:
        while await records.upcoming() is not None:
            records.drop_alike()
    except TruncatedError:
        warnings.warn(
            f"{sink.label}: the last record was cut short; removing its "
            f"{source.size - records.boundary:,} bytes from offset {records.boundary:,}",
            RuntimeWarning,
            stacklevel=1,
        )
    await sink.begin_at(records.boundary)
