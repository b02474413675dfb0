"""What a free-threaded Python needs of the library's threads."""

import sys
import sysconfig
import threading
from collections.abc import Callable
from contextvars import Context, copy_context

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

WAKE_SECONDS = 0.05
"""How often an idle thread wakes there.

An object is freed by the thread that made it, whoever drops it, and only while that thread runs.
A worker that slept would keep the arrays of its last load. Even so, a dropped result can stay in
memory this much longer, which raises peaks by some tens of MiB.
"""

CONTEXT_AWARE_WARNINGS = bool(getattr(sys.flags, "context_aware_warnings", False))


def work_context() -> Context:
    """A context for work on another thread. Of the caller's, it has only the warning filters."""
    context = Context()
    if CONTEXT_AWARE_WARNINGS:
        for variable, value in copy_context().items():
            if variable.name.endswith("warnings_context"):
                context.run(variable.set, value)
    return context


def library_thread(serve: Callable[[], None], name: str) -> threading.Thread:
    """A daemon thread with an empty context. There, it would inherit that of its starter."""
    return threading.Thread(target=Context().run, args=[serve], name=name, daemon=True)
