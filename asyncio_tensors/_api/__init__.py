"""The public calls: arguments are checked here, on the caller's thread."""

from .archive import Archive, open_archive
from .blocking import BlockingHandle, blocking_twin, constructor_twin, method_twin
from .copying import copy, to_device
from .devices import (
    Device,
    DeviceChoice,
    DeviceLike,
    get_device,
    open_device,
    pinned_empty,
    to_torch,
)
from .handle import Handle, ListedContext
from .loading import SourceLike, load, load_dict, load_many
from .operation import Operation, Progress
from .pool import PoolStats, ProactorPool, inner_pool
from .queue import Event, Queue
from .reader import Reader, open_reader
from .saving import save
from .writer import Writer, open_writer
