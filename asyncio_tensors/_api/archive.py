"""`open_archive`: any part of any tensor, in any order."""

import os
import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from .._core.dtypes import Array
from .._core.limits import Limits
from .._core.spec import TensorSpec, check_name
from .._core.text import no_tensor
from .._devices.operands import operand
from .._formats.base import Extent, Format
from .._runtime.futures import Withdrawn
from .._runtime.pacing import Pacer
from .._runtime.tasks import Task, stop
from .._streams.base import Source
from .._streams.opener import Opener
from .._streams.remote import Access
from .._streams.resolve import resolve_source
from .._transfer.cursor import Cursor
from .._transfer.loading import read_one
from .._transfer.records import Records
from .call import Call
from .devices import DeviceChoice, DeviceLike
from .handle import Handle
from .load import SourceLike, expected_format
from .pool import ProactorPool
from .progress import Progress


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
        super().__init__()
        self._options = _options
        self._call = Call("bytes_read", *_options)
        self._opener = _opener
        self._format = _format
        self._records: Records | None = None
        self._extents: dict[str, Extent] = {}
        self._specs: dict[str, TensorSpec] = {}
        self._lock = threading.Lock()
        self._reads: set[Task[Any]] = set()
        self._process = os.getpid()

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The tensors that can be read, by name, in the file's order."""
        self._opened()
        return MappingProxyType(self._specs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's own strings: safetensors' metadata, or those of HDF5's root attributes."""
        return MappingProxyType(self._opened().header.metadata)

    def _opened(self) -> Records:
        if self._records is None:
            raise self._not_open()
        return self._records

    def _check_home(self) -> None:
        if self._opener.tied or self._home is None or self._process != os.getpid():
            super()._check_home()

    async def _read_index(self) -> None:
        call = self._call
        source = await self._opener.open(call.proactor)
        records = self._records = Records(call.transfer(), source, self._format, frugal=False)
        await records.make_seekable("an archive")
        pacer = Pacer()
        for extent in await records.index():
            self._extents[extent.name] = extent
            if extent.refusal is None:
                self._specs[extent.name] = TensorSpec(extent.name, *extent.layout[:2])
            await pacer.step()

    async def _open(self) -> None:
        self._call.pool.check_open()
        try:
            await self._call.run(self._read_index, tied=self._opener.tied)
        except BaseException:
            records, self._records = self._records, None
            if records is not None:
                await records.aclose()
            raise

    async def _close(self, error: BaseException | None) -> None:
        with self._lock:
            reads = list(self._reads)
        try:
            await stop(reads)
        finally:
            await self._opened().aclose()

    async def read(
        self,
        name: str,
        *,
        region: object = None,
        out: Array | None = None,
        device: DeviceLike = None,
    ) -> Array:
        """Read a tensor, as `load` does.

        Args:
            region: NumPy's basic indexing, such as `np.s_[:, 256:512]`. Only the bytes that it
                needs are read, and the result has its shape.
            out: An array to fill and return. It must match in shape, dtype and device.
            device: Where the result goes; by default, where `out` is, or else into NumPy.

        Raises:
            KeyError: There is no tensor of that name.
        """
        self._check_usable()
        source, choice = self._opened().source, DeviceChoice(device)
        check_name(name)
        if name not in self._extents:
            raise KeyError(no_tensor(source.label, [name], self._extents))
        target = None if out is None else operand(out, "out", writable=True)
        async with Call("bytes_read", *self._options) as call:
            destination = await choice.open(call)
            if target is not None:
                await call.locate([target], destination if choice.given else None)
            if not source.local:  # its connections live on that loop
                call.proactor = self._call.proactor
            cursor, extent = Cursor(source, call.pool), self._extents[name]
            work = call.bound(read_one, cursor, extent, region, target, destination)
            with self._lock:
                self._check_usable()
                task = call.start(work, tied=self._opener.tied)
                self._reads.add(task)
            try:
                return await call.join(task)
            except Withdrawn:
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
    opener = resolve_source(source, Access(headers, storage_options))
    return Archive((pool, limits, progress), opener, expected_format(format))
