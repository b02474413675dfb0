"""Move tensors between bytes and arrays in async Python, without blocking the event loop."""

from . import _startup, ray, sync  # noqa: F401
from ._api.archive import Archive, open_archive
from ._api.copy import copy, to_device
from ._api.dataset import Batches, Dataset
from ._api.devices import Device, get_device, open_device, pinned_empty
from ._api.load import load, load_dict
from ._api.load_many import load_many
from ._api.pool import PoolStats, ProactorPool
from ._api.queue import Event, Queue
from ._api.reader import Reader, open_reader
from ._api.save import save
from ._api.to_torch import to_torch
from ._api.writer import Writer, open_writer
from ._core.errors import (
    ChecksumError,
    DeviceError,
    EndOfTensors,
    FormatError,
    LimitError,
    SourceChangedError,
    TensorIOError,
    TruncatedError,
)
from ._core.limits import Limits
from ._core.public import publish as _publish
from ._core.spec import TensorSpec
from ._streams.protocols import RangeReadable, Readable, Writable
from ._streams.seekable import FileStream, MemoryStream, VectoredStream

__version__ = "0.1.0"

__all__ = [
    "Archive",
    "Batches",
    "ChecksumError",
    "Dataset",
    "Device",
    "DeviceError",
    "EndOfTensors",
    "Event",
    "FileStream",
    "FormatError",
    "LimitError",
    "Limits",
    "MemoryStream",
    "PoolStats",
    "ProactorPool",
    "Queue",
    "RangeReadable",
    "Readable",
    "Reader",
    "SourceChangedError",
    "TensorIOError",
    "TensorSpec",
    "TruncatedError",
    "VectoredStream",
    "Writable",
    "Writer",
    "copy",
    "get_device",
    "load",
    "load_dict",
    "load_many",
    "open_archive",
    "open_device",
    "open_reader",
    "open_writer",
    "pinned_empty",
    "ray",
    "save",
    "sync",
    "to_device",
    "to_torch",
]

_publish(globals())
