"""The log: the folder of shards that `ShardWriter`s keep.

format, legacy, journal   what its files say, in this version and in older ones
writer, head, file        commits and recovery, in turns under `lock`; these block
producers, retention      what is a duplicate, and what is removed
folder, shard, view       reading it, here or in a bucket
tail, watch               following it
backup, salvage           copying it
"""

from .backup import copy_log
from .folder import LogFolder, log_folder
from .names import (
    MARKER,
    VALUES,
    holds_rows,
    is_row_shard,
    journal_name,
    lacks_marker,
    shard_number,
)
from .producers import Draft, Verdict
from .retention import Policy
from .shard import OffsetError, ReadItems, Shard, read_marker, repeated, shard_files
from .tail import Tail
from .view import View, open_shard, open_view
from .writer import LogWriter
