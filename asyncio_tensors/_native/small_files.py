"""The job that reads many small files."""

import ctypes
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

from .jobs import Job
from .library import INT64, POINTER, address, declare

_new = declare("at_small_files_new", POINTER, ctypes.c_char_p, POINTER, INT64, POINTER, INT64)
_ALIGNMENT, _HEAD_BYTES = 64, 1 << 10


def _encoded(path: str | bytes | None) -> bytes:
    with suppress(TypeError, ValueError):
        if 0 not in (name := os.fsencode(path or "")):
            return name
    return b""


def _joined(paths: Sequence[Any]) -> bytes:
    """With a zero between each two. One that can name no file is empty."""
    try:
        names = os.fsencode("\0".join(paths))
    except (TypeError, ValueError):
        pass
    else:
        if names.count(0) == len(paths) - 1:
            return names
    return b"\0".join(map(_encoded, paths))


class ReadFiles(Job[Any]):
    """Reads regular files of up to 4 MiB, and skips any other, or one that fails or changes.

    One of up to 32 KiB goes to `buffer` whole, if there is room; of the others, the first KiB.

    Args:
        buffer: It needs a KiB for each file.
        rests: For each file, the length of its head, up to a KiB, and a buffer. The file is read
            only if it has the size of both, and then all that follows its head goes to that buffer.
    """

    queue = "small"

    def __init__(
        self,
        paths: Sequence[str | bytes | None],
        buffer: memoryview,
        rests: Sequence[tuple[int, memoryview]] = (),
    ) -> None:
        count, capacity = len(paths), len(buffer) - len(buffer) % _ALIGNMENT
        assert capacity >= count * _HEAD_BYTES
        self.buffer, self._names, self._rests = buffer, _joined(paths), rests
        self._rows = rows = array("q", bytes(32 * count))
        for index, (length, rest) in enumerate(rests):
            assert length <= _HEAD_BYTES
            rows[4 * index + 1 : 4 * index + 4] = array(
                "q", (length, length + len(rest), address(rest))
            )
        super().__init__(_new(self._names, rows.buffer_info()[0], count, address(buffer), capacity))

    def result(self) -> Self:
        return self

    def files(self) -> Iterator[tuple[int, int, int]]:
        """For each: where its bytes are in `buffer`, how many (0 if skipped), and its size."""
        rows = self._rows
        return zip(rows[::4], rows[1::4], rows[2::4], strict=True)
