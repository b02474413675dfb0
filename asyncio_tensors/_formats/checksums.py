"""Checksums of tensors in safetensors' metadata, which other readers ignore.

Version 1: "asyncio_tensors.checksums" is "1", and "asyncio_tensors.crc32.NAME" is the CRC-32 of
that tensor's bytes, as eight hexadecimal digits.
"""

import re
import warnings
from collections.abc import Mapping

from .._core.errors import FormatError
from .._core.text import quote
from .._runtime.pacing import Pacer
from .base import Checksum, Header

_PREFIX = "asyncio_tensors."
_VERSION_KEY = _PREFIX + "checksums"
_CRC_KEY = _PREFIX + "crc32."
_CRC = re.compile(r"[0-9a-f]{8}")


def check_free(metadata: Mapping[str, str]) -> None:
    for key in metadata:
        if key == _VERSION_KEY or key.startswith(_CRC_KEY):
            raise ValueError(f"the metadata key {quote(key)} is kept for checksum=True")


def as_metadata(crcs: Mapping[str, int]) -> dict[str, str]:
    return {_VERSION_KEY: "1"} | {_CRC_KEY + name: f"{crc:08x}" for name, crc in crcs.items()}


def attach(header: Header) -> None:
    """Move the checksums from the header's metadata to its extents."""
    version = header.metadata.pop(_VERSION_KEY, None)
    if version is None:
        return
    if version != "1":
        message = f"checksums of version {quote(version)} need a later release; none is verified"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    pacer = Pacer()
    for extent in header.extents if version == "1" else ():
        crc = header.metadata.pop(_CRC_KEY + extent.name, None)
        if crc is not None:  # another program may have added the tensor
            if not _CRC.fullmatch(crc):
                raise FormatError(f"tensor {quote(extent.name)} has the checksum {quote(crc)}")
            extent.coding = Checksum(int(crc, 16))
        pacer.breathe()
    header.metadata = {k: v for k, v in header.metadata.items() if not k.startswith(_CRC_KEY)}
