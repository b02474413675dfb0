"""Keeps the h5py files that one test leaves in a cycle from being collected during another.

Freeing one takes h5py's lock. If the collector does that on a loop for which the lock's holder is
waiting, neither goes on, and no timeout can end it.
"""

import functools
import gc
import weakref

_files = weakref.WeakValueDictionary()


def track():
    try:
        import h5py
    except ImportError:
        return
    original = h5py.File.__init__

    @functools.wraps(original)
    def init(self, *args, **options):
        original(self, *args, **options)
        _files[id(self)] = self

    h5py.File.__init__ = init


def collect():
    if _files:
        gc.collect()
        _files.clear()
