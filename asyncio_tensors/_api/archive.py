"""`open_archive`: any part of any tensor, in any order."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

import numpy.typing as npt

from .._core import (
    Array,
    Casts,
    FormatError,
    Limits,
    Overflow,
    StoredTensor,
    TensorSpec,
    check_name,
    without_marks,
)
from .._devices import Operand, operand
from .._engine import ON_HOST, Cursor, Transfer, read_tensor
from .._formats import Format, expected_format
from .._io import Access, Opener, Source
from .._native import RowFiles
from .._reading import TRAILING, DictLoad, RecordStream, pairs_in, read_rows, source_opener
from .._runtime import Cancelled, Future, Place, cancel_and_wait, pace
from .devices import DeviceChoice, DeviceLike
from .handle import Handle
from .loading import SourceLike
from .operation import Operation, Progress
from .pool import ProactorPool

T = TypeVar("T")


def _close_all(mappings: Iterable[RowFiles]) -> None:
    for files in mappings:
        files.close()


class Archive(Handle):
    """Random access to a source's tensors, from `open_archive`. Many tasks may read at once.

    It holds the version of a file or object that it opened. Unless its source is tied to a loop,
    it may be used from any loop or thread. Closing it stops the reads in flight.
    """

    _kind = "archive"

    def __init__(
        self,
        _options: tuple[ProactorPool | None, Limits | None, Progress],
        _opener: Opener[Source],
        _format: Format | None,
    ) -> None:
        super().__init__(Operation("bytes_read", *_options))
        self._options = _options
        self._opener = _opener
        self._format = _format
        self._records: RecordStream | None = None
        self._tensors: dict[str, StoredTensor] = {}
        self._specs: dict[str, TensorSpec] = {}
        self._unreadable: dict[str, str] = {}
        self._lock = threading.Lock()
        self._reads: set[Future[Any]] = set()
        self._process = os.getpid()

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The tensors that can be read, by name, in the file's order."""
        self._opened()
        return MappingProxyType(self._specs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's own strings: safetensors' metadata, HDF5's root attributes, GGUF's keys."""
        self._opened()
        return MappingProxyType(self._metadata)

    @property
    def unreadable(self) -> Mapping[str, str]:
        """What the file holds and `specs` lacks, by the tensor's name, each with the reason."""
        self._opened()
        return MappingProxyType(self._unreadable)

    @property
    def format(self) -> str:
        """Its format's name, such as "safetensors", "torch" or "gguf"."""
        return self._opened().index.format

    @property
    def packed(self) -> Mapping[str, str]:
        """The tensors that come as their bytes, in uint8, each with its type, such as "Q4_K"."""
        return MappingProxyType(self._opened().index.packed)

    def _opened(self) -> RecordStream:
        if self._records is None:
            raise self._not_open()
        return self._records

    def _check_scheduler(self) -> None:
        if (
            self._opener.place is Place.CALLER_LOOP
            or self._scheduler is None
            or self._process != os.getpid()
        ):
            super()._check_scheduler()

    async def _read_index(self) -> None:
        proactor = self._operation.proactor
        source = await self._opener.open(proactor)
        records = self._records = RecordStream(self._operation.transfer(), source, self._format)
        await proactor.on_loop_if(not source.local, records.make_seekable, "an archive")
        self._index = await records.read_index()
        records.source.mappings = {}
        for tensor in self._index.tensors:
            self._tensors[tensor.name] = tensor
            if tensor.error is None:
                self._specs[tensor.name] = tensor.spec
            else:
                self._unreadable[tensor.name] = tensor.error
            await pace()
        self._unreadable = {**self._index.left_out, **self._unreadable}
        if records.stray:
            self._unreadable[TRAILING] = f"are not read: {records.stray[0]}"
        self._pairs, self._metadata = pairs_in(self._index), self._index.metadata
        for name, pair in self._pairs.items():
            self._specs.pop(pair.offsets.name, None)
            try:
                self._specs[name] = pair.spec
            except FormatError as error:
                self._specs.pop(name, None)
                self._unreadable[name] = f"cannot be read, since {error}"
            await pace()
        if self._pairs:
            self._metadata = without_marks(self._metadata)

    async def _open(self) -> None:
        self._operation.pool.check_open()
        try:
            await self._operation.execute(self._opener.place, self._read_index)
        except BaseException:
            records, self._records = self._records, None
            if records is not None:
                await records.aclose()
            raise

    async def _close(self, error: BaseException | None) -> None:
        with self._lock:
            reads = list(self._reads)
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._opened().aclose)
            steps.push_async_callback(self._unmap)
            await cancel_and_wait(reads)

    async def _unmap(self) -> None:
        if mappings := self._opened().source.mappings:
            await self._operation.proactor.offload_shielded(_close_all, mappings.values())

    async def read(
        self,
        name: str,
        *,
        region: object = None,
        out: Array | None = None,
        device: DeviceLike = None,
        dtype: npt.DTypeLike | None = None,
        cast: bool = False,
        overflow: Overflow = "error",
    ) -> Array:
        """Read the tensor called `name`. The other arguments are those of `load`.

        Raises:
            KeyError: There is no tensor of that name.
        """
        self._check_usable()
        source, choice, casts = self._opened().source, DeviceChoice(device), Casts.exactly(dtype)
        check_name(name)
        if name not in self._tensors:
            raise KeyError(self._opened().no_tensor([name], self._tensors))
        target = None if out is None else operand(out, "out", writable=True, cast=cast)
        async with Operation("bytes_read", *self._options, overflow) as operation:
            destination = await choice.open(operation, casts)
            if target is not None:
                await operation.locate([target], destination if choice.given else None)
            cursor, tensor = Cursor(source, operation.pool), self._tensors[name]

            async def read(transfer: Transfer) -> Array:
                if target is None and name in self._pairs:
                    return await read_rows(transfer, cursor, self._pairs[name], destination, region)
                return await read_tensor(transfer, cursor, tensor, destination, target, region)

            return await self._run(operation, partial(operation.with_transfer, read))

    async def _fill(
        self,
        operation: Operation,
        outs: Mapping[str, Operand],
        regions: Mapping[str, object],
        until: Future[Any] | None = None,
    ) -> None:
        """Read tensors, or `regions` of them, into `outs`, as one plan. `until` cancels it."""
        records = self._opened()
        load = DictLoad(records, outs, outs, regions, ON_HOST)

        async def work() -> None:
            async with operation.transfer() as records.transfer:
                await load.from_index(self._index)

        await self._run(operation, work, until)

    async def _run(
        self,
        operation: Operation,
        work: Callable[[], Awaitable[T]],
        until: Future[Any] | None = None,
    ) -> T:
        if not self._opened().source.local:  # its connections live on that loop
            operation.proactor = self._operation.proactor
        with self._lock:
            self._check_usable()
            task = operation.start(self._opener.place, work)
            self._reads.add(task)
        if until is not None:
            until.on_done(task.cancel)
        try:
            return await operation.wait(task)
        except Cancelled:
            self._check_usable()
            raise
        finally:
            with self._lock:
                self._reads.discard(task)


def open_archive(
    source: SourceLike,
    *,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Archive:
    """An archive of `source`, to use with `async with`. Opening reads the headers only.

    The source must be able to seek. `progress` follows each `read` by itself. The other arguments
    are those of `load`.
    """
    opener = source_opener(source, Access(headers, storage_options))
    return Archive((pool, limits, progress), opener, expected_format(format))
