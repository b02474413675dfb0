"""Joins formats to sinks: outputs, and how they replace what was there."""

from .output import Output, Pieces, total_bytes
from .replacing import may_have_shards, resolve_folder
from .target import Target, TargetLike, checked_metadata, checked_specs, save_all, stored_dtype
