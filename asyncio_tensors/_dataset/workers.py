"""Counts the passes of torch's `DataLoader` workers, whose own counts end with them.

Each worker appends its pass to a file, and reads the lines up to the first that is like its own.
The workers of one loop write the same line, so they agree, whichever comes first and however far
each gets. A process and its descendants have one such file, which the first worker makes.
"""

import atexit
import hashlib
import os
import sys
from contextlib import suppress
from typing import Any


def worker() -> Any:
    """torch's `WorkerInfo`, if this process is a `DataLoader`'s."""
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
    return info if info and sys.modules["multiprocessing"].parent_process() else None


def _path() -> str:
    import tempfile

    family = hashlib.sha256(b"passes" + sys.modules["multiprocessing"].current_process().authkey)
    return os.path.join(tempfile.gettempdir(), f"asyncio_tensors-passes-{family.hexdigest()[:32]}")


def claim_epoch(name: str, least: int) -> int:
    """The epoch of this worker's pass, which follows those of earlier workers. This blocks."""
    parent, info = sys.modules["multiprocessing"].parent_process(), worker()
    key = hashlib.sha256(f"{parent.pid} {name}".encode()).hexdigest()[:16]
    own = f"{key} {info.seed - info.id} {least}\n"  # torch draws a seed for each start of workers
    with open(_path(), "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(own)
        file.seek(0)
        lines = list(dict.fromkeys(line for line in file if line.startswith(key)))
    epoch, before = -1, None
    for _, workers, wanted in map(str.split, lines[: lines.index(own) + 1]):
        epoch, before = max(int(wanted), epoch + (workers != before)), workers
    return epoch


def _remove_file(pid: int) -> None:
    may_have_one = pid == os.getpid() and "torch.utils.data" in sys.modules
    if may_have_one and sys.modules["multiprocessing"].parent_process() is None:
        with suppress(OSError):
            os.unlink(_path())


atexit.register(_remove_file, os.getpid())
