"""The formats. They describe bytes, and never move them."""

from .base import JSON_FAULTS, SNIFF_BYTES, Format, Parser, Record, Steps, Want, WriteOptions
from .distributed import DCP_METADATA, DcpMetadata, Item, SavedRange, refuse_distributed
from .manifest import LAST_COMMIT, MANIFEST, Manifest, Tile, Tiled, fits_a_step
from .npy import LongHeaders, npy_header, npy_layout
from .registry import (
    NPY,
    SAFETENSORS,
    by_content,
    by_name,
    by_suffix,
    expected_format,
    later_starts,
    supporting,
)
from .rows import (
    COUNT_AT,
    MOST_HEADER_BYTES,
    ROWS,
    count_field,
    is_span_field,
    parse_rows_header,
    row_columns,
    row_dtype,
    rows_header,
    value_spec,
    values_header,
)
from .safetensors import PACKED_BITS, holds_packed, safetensors_holds
from .shards import (
    INDEX_LIMIT,
    encode_index,
    looks_like_index,
    parse_index,
    shard_names,
)
from .state_dicts import EXTRA_STATE, SavedDict, SavedValue, StateDicts
from .torch_index import check_expansion
