"""The same calls, blocking. They may be used from any thread, even one that runs a loop.

The pool's loops do the work. Progress callbacks run on the calling thread, and Ctrl-C cancels as
cleanly as a cancel scope does. They also work in signal handlers and exit handlers.

An interrupted read loses nothing, and an interrupted `write` may have stored its whole record.
Python itself drops a Ctrl-C that lands in a finalizer. A progress callback may `flush` its writer
or `close` its reader; any other use of them there is a `RuntimeError`.
"""

from ._api.blocking import (
    Archive,
    Reader,
    Writer,
    load,
    load_dict,
    load_many,
    open_archive,
    open_reader,
    open_writer,
    save,
)
from ._checkpoints import BlockingCheckpoints as Checkpoints
from ._core import publish as _publish
from ._dataset import BlockingBatches as Batches
from ._dataset import blocking_raw as raw
from ._dataset import blocking_scan as scan
from ._models import blocking_load_model as load_model
from ._models import blocking_load_pretrained as load_pretrained

__all__ = [
    "Archive",
    "Batches",
    "Checkpoints",
    "Reader",
    "Writer",
    "load",
    "load_dict",
    "load_many",
    "load_model",
    "load_pretrained",
    "open_archive",
    "open_reader",
    "open_writer",
    "raw",
    "save",
    "scan",
]

_publish(globals())
