"""Which library inflates: isal, or the standard zlib."""

import re
import zlib
from functools import cache
from typing import Any


@cache
def fast_zlib() -> Any:
    """isal where it is installed, being several times faster. The first call blocks."""
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib
    return isal_zlib


@cache
def fast_gzip() -> Any:
    """As `fast_zlib`, for gzip streams. An older isal fails if a piece ends inside their header."""
    if fast_zlib() is not zlib:
        import isal

        if tuple(map(int, re.findall(r"\d+", isal.__version__))) >= (1, 9, 1):
            return fast_zlib()
    return zlib
