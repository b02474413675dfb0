"""Move tensors between bytes and arrays in async Python, without blocking the event loop."""

from . import (
    _startup,  # noqa: F401
    dcp,
    ray,
    sync,
)
from ._api import (
    Archive,
    Device,
    Event,
    PoolStats,
    ProactorPool,
    Queue,
    Reader,
    Writer,
    copy,
    get_device,
    load,
    load_dict,
    load_many,
    open_archive,
    open_device,
    open_reader,
    open_writer,
    pinned_empty,
    save,
    to_device,
    to_torch,
)
from ._checkpoints import Checkpoints
from ._core import (
    CastError,
    ChecksumError,
    DeviceError,
    EndOfTensors,
    FormatError,
    LimitError,
    Limits,
    Ragged,
    SourceChangedError,
    TensorIOError,
    TensorSpec,
    TruncatedError,
)
from ._core import publish as _publish
from ._dataset import Batches, Dataset
from ._io import FileStream, MemoryStream, RangeReadable, Readable, VectoredStream, Writable
from ._models import IncompatibleKeys, load_model, load_pretrained
from ._reading import Message

__version__ = "0.1.0"

__all__ = [
    "Archive",
    "Batches",
    "CastError",
    "Checkpoints",
    "ChecksumError",
    "Dataset",
    "Device",
    "DeviceError",
    "EndOfTensors",
    "Event",
    "FileStream",
    "FormatError",
    "IncompatibleKeys",
    "LimitError",
    "Limits",
    "MemoryStream",
    "Message",
    "PoolStats",
    "ProactorPool",
    "Queue",
    "Ragged",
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
    "dcp",
    "get_device",
    "load",
    "load_dict",
    "load_many",
    "load_model",
    "load_pretrained",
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
