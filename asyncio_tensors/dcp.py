"""Verified, atomic storage for `torch.distributed.checkpoint`. It needs the extra `torch`."""

from ._checkpoints import StorageReader, StorageWriter
from ._core import publish as _publish

__all__ = ["StorageReader", "StorageWriter"]

_publish(globals())
