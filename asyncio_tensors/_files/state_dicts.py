"""Reads what a torch file's state dicts hold beside their tensors."""

import math

from .._engine import Cursor, Transfer
from .._formats import SavedDict, StateDicts
from .._io import JoinedSource
from .headers import parse_header
from .records import RecordStream


async def read_saved_dicts(transfer: Transfer, records: RecordStream) -> list[SavedDict]:
    """There are none in another format, or in shards. The index has been read."""
    index, source = records.index, records.source
    if index.format != StateDicts.name or isinstance(source, JoinedSource):
        return []
    format = StateDicts([*(each.name for each in index.tensors), *index.left_out])
    await parse_header(transfer, Cursor(source, transfer.pool, horizon=math.inf), format)
    return format.found
