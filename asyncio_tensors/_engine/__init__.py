"""The one engine that moves tensors' bytes. It knows no format."""

from .allocate import ON_HOST, Destination, await_producers, mismatch, operand_move, part_layout
from .codecs import BlobReader, DeflateSink, Digest, Sum
from .copy import copy_many, copy_values, cursor_over, issue_direct
from .cursor import BUFFER_BYTES, SMALL_BYTES, Cursor, EndOfDataError
from .overlaps import Overlaps
from .plan import Move, Plan
from .read import read_plan
from .slabs import Box, SlabReader, box_at, box_layout, boxes, overlap, part_of, within
from .tensors import (
    Planner,
    check_tensor,
    cut_short,
    out_mismatch,
    place,
    place_columns,
    read_tensor,
    read_tensors,
)
from .transfer import Meter, Transfer
from .write import write_plan
