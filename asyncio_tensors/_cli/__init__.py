"""The command line.

    arguments                    what can be typed; each command is the module of its name
    process, terminal            signals, errors and statuses; all text that is printed
    contents, values, spool      a source's headers, and its values in bounded memory
    rows                         the folder that `serve` fills, as a source
    selection                    --only and --exclude

A command's transfers run on the pool's loop, while the main thread waits for them or for a signal.
"""

from .process import main

__all__ = ["main"]
