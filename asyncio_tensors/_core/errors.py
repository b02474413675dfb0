"""The library's errors, split by what a caller would do next, and outside text in their messages.

Such text is always escaped, and never unbounded.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import TypeVar

E = TypeVar("E", bound="TensorIOError")


class TensorIOError(Exception):
    """The root of the library's own errors."""

    _advice = ("", "")
    """The argument that would help, and the end of the message, which says how to pass it."""


class FormatError(TensorIOError, ValueError):
    """The data is not a tensor file, or holds something that its format does not allow."""


class TruncatedError(FormatError):
    """The data ends inside a header or a tensor."""


class ChecksumError(FormatError):
    """A stored checksum differs from that of the data."""


class EndOfTensors(TensorIOError, EOFError):  # noqa: N818
    """The source ended cleanly where a tensor was asked for."""


class LimitError(TensorIOError):
    """The data is larger than `Limits` allows."""


class CastError(TensorIOError, ValueError):
    """A value is outside the range of the dtype that it is cast to."""


class DeviceError(TensorIOError):
    """The device does not exist, is out of memory, cannot hold a dtype, or has failed."""


class SourceChangedError(TensorIOError):
    """The file or object changed while it was being read."""


class MismatchError(ValueError):
    """Tensors are not those that the specs call for."""


def advising(error: E, argument: str, advice: str) -> E:
    """End its message with `advice` on an argument, which a command line can word otherwise."""
    error.args, error._advice = (f"{error}{advice}",), (argument, advice)
    return error


def prefixed(where: str, error: E) -> E:
    """The same error, for raising by code that knows where it happened."""
    located = type(error)(f"{where}: {error}")
    located._advice = error._advice
    return located


_SEARCHED_NAMES = 5000


def quote(value: object, width: int = 120) -> str:
    """`repr(value)`, cut to about `width` characters."""
    text = repr(value[: width + 1] if isinstance(value, (str, bytes)) else value)
    return text if len(text) <= width else text[:width] + "..."


def quote_path(path: str | bytes) -> str:
    """A path or URL is of little use unless it is whole."""
    return quote(path, 4096)


def listing(names: Collection[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(quote(name) for name in islice(names, most)) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def reasons(left_out: Mapping[str, str], most: int = 8) -> str:
    """The first few tensors, each with why it is left out, and how many more there are."""
    shown = "; ".join(f"{quote(name)} {why}" for name, why in islice(left_out.items(), most))
    return shown if len(left_out) <= most else f"{shown}; and {len(left_out) - most:,} more"


def no_tensor(
    label: str, names: Sequence[str], present: Collection[str], left_out: Mapping[str, str]
) -> str:
    """The usual mistake is a prefix too many or too few, so such a name is pointed out."""
    if held := {name: left_out[name] for name in names if name in left_out}:
        return f"{label}: tensor {reasons(held)}"
    name = names[0]
    for other in islice(present, _SEARCHED_NAMES):
        shorter, longer = sorted((name, other), key=len)
        if longer.endswith((f".{shorter}", f"/{shorter}")):
            hint = f" (did you mean {quote(other)}?)"
            break
    else:
        hint = ""
    return f"{label} has no tensor {listing(names)}{hint}; it has {listing(present)}"
