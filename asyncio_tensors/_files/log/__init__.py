"""The log: the folder of shards that a `ShardWriter` keeps.

    folder   its files, and the reading of a shard's committed rows
    writer   commits, recovery and retention
    source   all its columns as one source, and the check of its commits
    tail     a reader that follows it

Everything here blocks, unless it is a coroutine.
"""

from .folder import MARKER, holds_rows, is_row_shard, repeated, shard_number, values_name
from .folder import check_columns as check_shard_columns
from .source import RowsSource, audit, row_shard_header
from .tail import OffsetError, Tail
from .writer import LogWriter, Retention
