"""Decompresses a blob in pieces of bounded size, whatever its method."""

import importlib
import zlib
from typing import Any

from .errors import FormatError
from .index import Compressed

_LZMA_HEAD_BYTES = 9  # a version, the properties' length, and those: three settings and a size


class Decompressor:
    """An incremental decompressor, whose calls block. `library` is zlib, or one like it."""

    def __init__(self, codec: Compressed, library: Any = zlib) -> None:
        self._codec = codec
        self._head = b""
        self._state: Any = None
        self._errors: tuple[type[Exception], ...] = (OSError, ValueError)
        if codec.method == "deflate":
            self._state, self._errors = library.decompressobj(-15), (library.error,)
        elif codec.method == "bzip2":
            self._state = importlib.import_module("bz2").BZ2Decompressor()

    @property
    def eof(self) -> bool:
        return self._state is not None and self._state.eof

    @property
    def needs_input(self) -> bool:
        if self._codec.method == "deflate":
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
            elif self._codec.method == "deflate":
                data = data or self._state.unconsumed_tail
            piece: bytes = self._state.decompress(data, most)
        except self._errors as error:
            raise FormatError(f"its {self._codec.method} stream is broken: {error}") from None
        return piece
