"""Bounds on what a header may ask for."""

from dataclasses import dataclass, fields

from .dtypes import whole_number
from .errors import LimitError, advising, quote

MAX_RANK = 64
MAX_NESTING = 32
_UNVERIFIED_TENSOR_BYTES = 16 << 30
_METADATA_ENTRIES = 100_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Bounds that are checked before any memory is taken.

    On writing, `max_tensor_bytes` and `max_tensors` refuse what could not be read back with the
    same limits.

    Some bounds are fixed: a rank of 64, and nesting of 32 for a dtype or a GGUF array, 100 for JSON
    and a pickle, and 256 for HDF5 groups. A pickle may have five million opcodes by default, which
    is about 70,000 chunks of a distributed checkpoint.

    Attributes:
        max_header_bytes: The size of one header. By default 1 MiB for npy, 100 MB for
            safetensors, GGUF and a shard index, and 256 MiB for a zip directory or a torch file's
            pickle. Where it is set, the npy headers of an npz share it, beyond the first KiB of
            each.
        max_tensor_bytes: The size of one tensor or message. By default it must fit its source,
            or 16 GiB where the source's size cannot vouch for it. The tensors of a torch file may
            add up to 64 times its storages and 1 GiB more, or to this if it is larger.
        max_tensors: The number of tensors in one header or one returned dict.
    """

    max_header_bytes: int | None = None
    max_tensor_bytes: int | None = None
    max_tensors: int = 2_000_000

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                whole_number(field.name, value, least=0)


def _past(what: str, limit: str, allowed: int, needed: int) -> LimitError:
    error = LimitError(f"{what}, past the limit {limit}={allowed:,}; to allow it, ")
    return advising(error, "limits", f"pass limits=Limits({limit}={needed})")


def check_header_bytes(
    limits: Limits, nbytes: int, default: int, whose: str = "the header has"
) -> None:
    allowed = default if limits.max_header_bytes is None else limits.max_header_bytes
    if nbytes > allowed:
        raise _past(f"{whose} {nbytes:,} bytes", "max_header_bytes", allowed, nbytes)


def check_tensor_bytes(limits: Limits, name: str | None, nbytes: int, *, verified: bool) -> None:
    """Raise if a tensor or a message is too large.

    `verified` says that the source is known to hold that many bytes. A message has no name.
    """
    allowed = limits.max_tensor_bytes
    if allowed is None:
        allowed = nbytes if verified else _UNVERIFIED_TENSOR_BYTES
    if nbytes > allowed:
        what = f"{'the message' if name is None else f'tensor {quote(name)}'} has {nbytes:,} bytes"
        raise _past(what, "max_tensor_bytes", allowed, nbytes)


def check_tensor_count(limits: Limits, count: int) -> None:
    if count > limits.max_tensors:
        raise _past(
            f"there are {count:,} tensors or more", "max_tensors", limits.max_tensors, count
        )


def check_metadata_count(limits: Limits, count: int) -> None:
    """Beyond a generous number, there is room for one entry for each tensor, as checksums need."""
    if (needed := count - _METADATA_ENTRIES) > limits.max_tensors:
        what = f"the metadata has {count:,} entries or more"
        raise _past(what, "max_tensors", limits.max_tensors, needed)
