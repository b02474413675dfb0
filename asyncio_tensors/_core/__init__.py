"""Vocabulary that every layer shares: errors, limits, dtypes, specs and strided layouts."""

from .buffers import Buffer, Ranges, byte_view, contiguous, drop_bytes, regroup
from .casts import Casts, DTypes, Overflow, cast_fault, checked_overflow, is_complex, is_float
from .decompress import Decompressor, fast_gzip
from .dtypes import (
    Array,
    DType,
    HostArray,
    Shape,
    TensorSpec,
    check_name,
    dtype_code,
    is_extension,
    native,
    packed_dtype,
    packed_type,
    trusted_spec,
    whole_number,
)
from .errors import (
    CastError,
    ChecksumError,
    DeviceError,
    EndOfTensors,
    FormatError,
    LimitError,
    MismatchError,
    SourceChangedError,
    TensorIOError,
    TruncatedError,
    advising,
    listing,
    no_tensor,
    prefixed,
    quote,
    quote_path,
    reasons,
)
from .gil import (
    SLICE_SECONDS,
    activity,
    blocked_since,
    gil_is_contended,
    start_slice,
    this_thread,
    yield_gil,
)
from .index import (
    NOTHING,
    Blob,
    Checksum,
    Compressed,
    Index,
    Layout,
    LibraryCodec,
    Packed,
    StoredTensor,
    checked_layout,
    index_of,
)
from .jsonscan import JsonScanner, member_pattern
from .limits import (
    MAX_NESTING,
    MAX_RANK,
    Limits,
    check_header_bytes,
    check_metadata_count,
    check_tensor_bytes,
    check_tensor_count,
)
from .modules import install_command, publish, require
from .ragged import (
    TEXT,
    Ragged,
    Variable,
    as_variable,
    assemble,
    decode_text,
    encode_text,
    flatten,
    is_quick,
    is_text,
    is_variable,
    is_variable_spec,
    join_rows,
    offsets_of,
    stored_shape_of_text,
    used,
    variables,
    without_marks,
)
from .spans import Exposed, Region, Span, address_of, c_strides, merge_axes, row_numbers, simplify
from .views import view_of
