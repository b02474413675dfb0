"""The errors of the library, split by what a caller would do next."""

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
