"""`backup`."""

import logging
from argparse import Namespace
from functools import partial

from .._runtime import block_on
from ..ingest import backup
from . import terminal
from .logs import logged


def run(options: Namespace) -> int:
    progress = terminal.wants_progress()
    copy = partial(backup, allow_loss=options.allow_loss, verify=options.verify, progress=progress)
    with logged({"asyncio_tensors.ingest": logging.WARNING}):
        offset = block_on(copy, options.source, options.target)
    terminal.show([f"ok: the copy ends at offset {offset:,}"])
    return 0
