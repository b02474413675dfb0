"""The same calls, blocking. They may be used from any thread, even one that runs a loop.

The pool's loops do the work. Progress callbacks run on the calling thread, and Ctrl-C cancels as
cleanly as a cancel scope does.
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
from ._api.dataset import BlockingBatches as Batches
from ._core.public import publish as _publish

__all__ = [
    "Archive",
    "Batches",
    "Reader",
    "Writer",
    "load",
    "load_dict",
    "load_many",
    "open_archive",
    "open_reader",
    "open_writer",
    "save",
]

_publish(globals())
