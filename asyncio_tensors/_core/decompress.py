"""Decompresses a blob in pieces of bounded size, whatever its method, and by isal if it can."""

import importlib
import re
import zlib
from functools import cache
from typing import Any

from .errors import FormatError
from .index import Compressed

_LZMA_HEAD_BYTES = 9  # a version, the properties' length, and those: three settings and a size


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


class Decompressor:
    """An incremental decompressor, whose calls block. With `fast`, it may use isal."""

    def __init__(self, codec: Compressed, *, fast: bool = False) -> None:
        self._codec = codec
        self._head = b""
        self._state: Any = None
        self._errors: tuple[type[Exception], ...] = (OSError, ValueError)
        self._zlib = codec.method == "deflate" and not (fast and fast_zlib() is not zlib)
        if self._zlib:
            self._state, self._errors = zlib.decompressobj(-15), (zlib.error,)
        elif codec.method == "deflate":  # its `decompressobj` takes the GIL as its result doubles
            isal = importlib.import_module("isal.igzip_lib")
            self._state, self._errors = isal.IgzipDecompressor(), (isal.IsalError,)
        elif codec.method == "bzip2":
            self._state = importlib.import_module("bz2").BZ2Decompressor()

    @property
    def eof(self) -> bool:
        return self._state is not None and self._state.eof

    @property
    def needs_input(self) -> bool:
        if self._zlib:
            return not self._state.unconsumed_tail
        return self._state is None or self._state.needs_input

    def _begin_lzma(self) -> None:
        lzma = importlib.import_module("lzma")
        self._errors += (lzma.LZMAError,)
        rest, lc = divmod(self._head[4], 9)
        pb, lp = divmod(rest, 5)
        window = min(int.from_bytes(self._head[5:9], "little"), self._codec.plain_size)
        settings = {"lc": lc, "lp": lp, "pb": pb, "dict_size": max(window, 4096)}
        self._state = lzma.LZMADecompressor(
            lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **settings}]
        )

    def decompress(self, data: bytes | memoryview, most: int) -> bytes:
        """Up to `most` bytes. Give it `data` only while it `needs_input`."""
        try:
            if self._state is None:
                self._head += data
                if len(self._head) < _LZMA_HEAD_BYTES:
                    return b""
                self._begin_lzma()
                data, self._head = self._head[_LZMA_HEAD_BYTES:], b""
            elif self._zlib:
                data = data or self._state.unconsumed_tail
            piece: bytes = self._state.decompress(data, most)
        except self._errors as error:
            raise FormatError(f"its {self._codec.method} stream is broken: {error}") from None
        return piece
