"""Joins formats to sources and sinks: opens files for reading, and commits outputs."""

from .._formats import (
    EXTRA_STATE,
    MANIFEST,
    SAFETENSORS,
    SHARD_FORMAT,
    SNIFF_BYTES,
    Format,
    LongHeaders,
    Manifest,
    SavedDict,
    SavedValue,
    Tile,
    Tiled,
    WriteOptions,
    by_content,
    by_name,
    by_suffix,
    expected_format,
    fits_a_step,
    holds_packed,
    is_span_field,
    row_columns,
    row_dtype,
    value_spec,
    values_header,
)
from .batches import is_small, next_batch, place_runs, take_buffered
from .contents import Contents, PieceReader, PieceStream, descriptor, open_contents
from .entries import local_entry, remote_entry, source_opener
from .frames import Framer
from .headers import with_source_name
from .history import History, commit_step
from .load import DictLoad, load_named, load_one
from .log import (
    MARKER,
    VALUES,
    Draft,
    LogFolder,
    LogWriter,
    OffsetError,
    Policy,
    RowsSource,
    Shard,
    Tail,
    Verdict,
    copy_log,
    holds_rows,
    is_row_shard,
    journal_name,
    log_folder,
    open_shard,
    open_view,
    read_marker,
    repeated,
    row_shard_header,
    shard_files,
    shard_number,
)
from .messages import IncomingMessage, Message, is_message, message_head
from .output import Output, Pieces, total_bytes
from .prefetch import Prefetch
from .records import TRAILING, Alike, RecordStream, numbered, with_records
from .replacing import may_have_shards, resolve_folder
from .runs import Run
from .sharded import MissingShardError, read_shard_index
from .small import SmallFiles, load_small, small_path
from .state_dicts import read_saved_dicts
from .step_states import STATE_MAPPINGS, Leaf, StatePath, decode_state
from .steps import Step, file_stem
from .target import Target, TargetLike, checked_metadata, checked_specs, save_all, stored_dtype
from .tiles import Tiles
from .variables import Pair, assembled, host_outs, pairs_in, read_rows
