"""Lets Ctrl-C end the command line without a traceback while NumPy and the rest are imported.

Python imports the whole package before any of the command's code runs, so this must come first
there. It does nothing in any other program.
"""

import os
import signal
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # until the module has been found
        return sys.orig_argv[-len(sys.argv) :][:1] in (["asyncio_tensors"], ["-masyncio_tensors"])
    return os.path.basename(program) in ("asyncio-tensors", "asyncio-tensors.exe")


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
