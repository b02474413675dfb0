"""Refuses to work where gevent or eventlet has replaced threads with greenlets.

The pool's threads wait in C. As greenlets, they would stop all the others, their caller included.
"""

import _thread
from types import BuiltinFunctionType


def check_threads_are_real() -> None:
    if type(_thread.get_ident) is not BuiltinFunctionType:
        raise RuntimeError(
            "asyncio_tensors needs real threads, but they have been replaced with greenlets; "
            "under gevent, call patch_all(thread=False)"
        )
