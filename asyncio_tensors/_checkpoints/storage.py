"""What the writer and the reader for torch.distributed.checkpoint share.

torch is imported on first use, so these classes follow its interfaces without deriving from them.
"""

import os
import re
import threading
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._api import Operation, ProactorPool
from .._core import Limits, Overflow, require
from .._io import BUCKETS, Access, folder_at, local_path, public_options, url_scheme
from .steps import Step
from .tensors import numpy_dtype

BATCH_BYTES = 2 << 30
"""Tensors may be made on request, so only this much of them is asked for at a time."""


def import_torch(module: str = "torch") -> Any:
    return require(module, "torch", "asyncio_tensors.dcp")


def done(value: object) -> Any:
    future = import_torch().futures.Future()
    future.set_result(value)
    return future


def is_opaque(tensor: Any) -> bool:
    """Whether only torch can get at its values, as with a subclass that wraps other tensors."""
    torch = import_torch()
    return (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or numpy_dtype(tensor.dtype) is None
    )


def is_addressable(tensor: Any) -> bool:
    """Whether the engine can read and write its memory as it is."""
    if is_opaque(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.device.type in ("cpu", "cuda", "meta")  # the last is refused, by name


class _Access(Access):
    """Credentials go through the pipe to torch's saving process, and into no other pickle."""

    def for_a_process(self) -> Any:
        return _Access, (None, self.storage_options)

    def __reduce__(self) -> Any:
        options = self.storage_options or {}
        public = public_options(options) == options and not re.search("[@?]", repr(options))
        return self.for_a_process() if public else super().__reduce__()


ForkingPickler.register(_Access, _Access.for_a_process)


class _PerThread(threading.local):
    """torch runs each save on one thread, and may begin the next before it has ended."""

    folder: Step | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PerThread, ()


class Storage:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None,
        limits: Limits | None,
        pool: ProactorPool | None,
    ) -> None:
        self._limits = limits
        self._access, self._pool = _Access(None, storage_options).copy(), pool
        self._latest = Step(folder_at(folder, self._access))
        self._own = _PerThread()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    @property
    def _folder(self) -> Step:
        return self._own.folder or self._latest

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Turn to another folder, as torch's `checkpoint_id=` does."""
        if checkpoint_id:
            self._latest = self._own.folder = Step(folder_at(checkpoint_id, self._access))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Whether it is a path or a bucket's URL."""
        return local_path(checkpoint_id) is not None or url_scheme(str(checkpoint_id)) in BUCKETS

    def _operation(self, kind: str, overflow: Overflow = "error") -> Operation:
        return Operation(kind, self._pool, self._limits, None, overflow)
