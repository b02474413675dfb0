"""Turns a request's body into tensors. Each is checked from its header, before it takes memory."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from .._api.call import Call
from .._api.load import from_source
from .._core.dtypes import DType, Shape
from .._core.errors import FormatError
from .._core.limits import check_tensor_bytes, check_tensor_count
from .._core.spec import TensorSpec
from .._core.text import listing, quote
from .._formats import by_content
from .._formats.base import SNIFF_BYTES, Format
from .._formats.npy import LongHeaders
from .._runtime.pacing import Pacer
from .._runtime.proactor import Proactor
from .._streams.base import Source
from .._streams.opener import Opener, at_once
from .._streams.sources import PieceSource
from .._streams.spool import Spool
from .._transfer.placement import Destination
from .._transfer.records import Records
from ._exchange import LABEL, Body
from ._faults import MismatchError
from ._rows import Tensors, check_names, common_count, count_rows

_FORMATS = ("npy", "npz", "safetensors")


class Decoding:
    """One request's tensors, as far as their headers have been seen."""

    def __init__(
        self,
        body: Body,
        call: Call,
        destination: Destination,
        specs: Mapping[str, TensorSpec] | None,
    ) -> None:
        self.body = body
        self.call = call
        self.destination = destination
        self.nbytes = 0
        self._specs = specs
        self._counts: dict[str, int | None] = {}

    def declare(self, name: str, dtype: DType, shape: Shape, nbytes: int) -> None:
        specs, counts = self._specs, self._counts
        if name in counts:
            raise FormatError(f"{LABEL} has the tensor {quote(name)} twice")
        check_tensor_count(self.call.limits, len(counts) + 1)
        counts[name] = None
        if specs is not None:
            if name not in specs:
                raise MismatchError(f"expected the tensors {listing(specs)}, found {quote(name)}")
            counts[name] = count_rows(specs[name], dtype, shape)
            common_count(counts)
        self.nbytes += nbytes
        self.body.check_size(self.nbytes)
        check_tensor_bytes(self.call.limits, name, nbytes, verified=False)

    def check_complete(self) -> None:
        if self._specs is not None:
            check_names(self._specs, self._counts)

    async def from_stream(
        self, format: Format | None, read: Callable[[Records], Awaitable[Tensors]]
    ) -> Tensors:
        """`read` the rest of the body as it arrives. It must use up every byte."""

        async def read_all(records: Records) -> Tensors:
            tensors = await read(records)
            if await records.cursor.need(1):
                raise FormatError(f"{LABEL} has bytes after its last tensor")
            return tensors

        opener: Opener[Source] = at_once(partial(PieceSource, self.body.pull, LABEL))
        return await self.call.with_transfer(from_source, opener, format, False, read_all)

    async def _spooled(self, proactor: Proactor) -> Source:
        spool = await Spool.create(LABEL, proactor)
        try:
            while piece := await self.body.pull():
                await self.body.cover(spool.size + len(piece))  # the folder may be in memory
                await spool.append(piece)
        except BaseException:
            await spool.aclose()
            raise
        return spool

    async def _read_file(self, records: Records) -> Tensors:
        tensors: Tensors = {}
        unused, pacer = iter(self._specs or ()), Pacer()
        long = LongHeaders(self.call.limits)
        while await records.upcoming() is not None:
            assert records.format is not None
            if records.format.repeats:  # npy has no names, so the specs give theirs in order
                record = records.pending[0]
                record.name = next(unused, record.name)
                long.add(record.offset - records.boundary)
            for extent in records.header.extents:
                self.declare(extent.name, *extent.layout[:3])
                records.check(extent, self.destination.backend)
                tensors[extent.name] = None
                await pacer.step()
            if not records.format.repeats:
                self.check_complete()
            await self.body.cover(self.nbytes)
            extents = [records.drop() for _ in range(len(records.pending))]
            arrays = await records.read(extents, [None] * len(extents), self.destination)
            tensors.update(zip((extent.name for extent in extents), arrays, strict=True))
        self.check_complete()
        return tensors

    async def file(self) -> tuple[str, Tensors]:
        """The name of the body's format, and its tensors."""
        head = await self.body.peek(SNIFF_BYTES)
        if not head:
            raise FormatError(f"{LABEL} has no body")
        format = by_content(head, None)
        if format.name not in _FORMATS:
            raise FormatError(f"expected one of {', '.join(_FORMATS)}, found {format.name}")
        if not format.needs_seeking:
            return format.name, await self.from_stream(format, self._read_file)
        opener = Opener(self._spooled)  # a zip archive's index is at its end
        tensors = await self.call.with_transfer(from_source, opener, format, False, self._read_file)
        return format.name, tensors
