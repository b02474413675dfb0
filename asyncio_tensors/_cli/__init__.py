"""The command line.

    arguments                    what can be typed; each command is the module of its name
    process, terminal            signals, errors and statuses; all text that is printed
    selection                    --only and --exclude

A command's transfers run on the pool's loop, while the main thread waits for them or for a signal.
"""

from .process import main

__all__ = ["main"]
