"""A temporary file that is written front to back, and read in any order."""

import tempfile
from functools import partial
from typing import Any, Self

from .._runtime.proactor import Proactor
from .._runtime.tasks import join
from .file_store import FileStore
from .opener import on_worker
from .sources import StoreSource


class Spool(StoreSource):
    """It has no name, so that nothing is left however the process ends."""

    def __init__(self, label: str) -> None:
        file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file = FileStore(file, label)
        super().__init__(self._file, owned=True)

    @classmethod
    async def create(cls, label: str, proactor: Proactor) -> Self:
        return await on_worker(partial(cls, label)).open(proactor)

    async def append(self, piece: memoryview) -> None:
        await join(self.proactor.workers.submit(self._file.write, self.size, [piece]))
        self.size += len(piece)
