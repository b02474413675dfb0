"""Verifies a tensor's checksum from pieces that several lanes read in any order."""

import threading

from .._core.crc import combine, fast_zlib
from .._core.errors import ChecksumError
from .._core.text import quote
from .._formats.base import Checksum


def wrong_checksum(label: str, name: str, expected: int, found: int) -> ChecksumError:
    return ChecksumError(
        f"{label}: tensor {quote(name)} is damaged: expected the CRC-32 {expected:08x}, "
        f"found {found:08x}"
    )


class Digest:
    def __init__(self, label: str, name: str, checksum: Checksum, nbytes: int) -> None:
        self._label = label
        self._name = name
        self._expected = checksum.crc
        self._missing = nbytes
        self._lock = threading.Lock()
        self._runs = {0: (0, checksum.seed)}  # by where each ends: where it starts, and its CRC

    def add(self, start: int, view: memoryview) -> None:
        """This blocks. The piece that completes the tensor raises if it is damaged."""
        with self._lock:
            first, crc = self._runs.pop(start, (start, 0))
        crc = fast_zlib().crc32(view, crc)
        with self._lock:
            self._runs[start + len(view)] = (first, crc)
            self._missing -= len(view)
            if self._missing:
                return
        (_, (_, found)), *rest = sorted(self._runs.items())
        for end, (first, crc) in rest:
            found = combine(found, crc, end - first)
        if found != self._expected:
            raise wrong_checksum(self._label, self._name, self._expected, found)
