"""The child process of a real runtime.

Its parent sends the name and arguments of a method of the `Runtime`, and gets the result or an
error. Both are pickled, since they pass only between these two processes. The child starts for
every check, so this module and those that it imports need NumPy only.
"""

import os
import resource
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ._runtimes import RUNTIMES


def serve(name: str, folder: str, descriptor: int) -> None:
    """Answer until the parent goes."""
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    runtime = RUNTIMES[name](Path(folder))
    with suppress(EOFError), Connection(descriptor) as parent:
        while True:
            method, args = parent.recv()
            try:
                reply = getattr(runtime, method)(*args)
            except ModuleNotFoundError as error:
                reply = ModuleNotFoundError(str(error))
            except Exception as error:  # its own class would make the parent import the runtime
                reply = RuntimeError(str(error).strip() or repr(error))
            parent.send(reply)
