"""The errors of the library, split by what a caller would do next."""


class TensorIOError(Exception):
    """The root of the library's own errors."""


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
