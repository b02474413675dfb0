"""Joins formats to sources: indexes, record streams, and reading ahead."""

from .distributed import Chunks
from .entries import INDEX_NAME, local_entry, remote_entry, shard_pattern, source_opener
from .flow import FlowControl
from .headers import with_source_name
from .load import DictLoad, load_named, load_one
from .logs import RowsSource, row_shard_header
from .messages import IncomingMessage, Message, is_message, message_head
from .read_ahead import READ_AHEAD_BYTES, ReadAhead, reading_into
from .records import TRAILING, Alike, RecordStream, numbered, with_records
from .runs import Run
from .sharded import MissingShardError, read_json, read_shard_index
from .small import SmallFiles, load_small, small_path
from .state_dicts import read_saved_dicts
from .step_states import KEY, STATE_MAPPINGS, Leaf, StatePath, decode_state, rebuild_state
from .tiles import Tiles
from .variables import assembled, host_outs, pairs_in, read_rows
