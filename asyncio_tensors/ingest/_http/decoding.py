"""Turns a request's body into tensors. Each is checked from its header, before it takes memory."""

from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache

from ..._api import Operation
from ..._core import (
    DType,
    FormatError,
    MismatchError,
    Ragged,
    Shape,
    TensorSpec,
    check_tensor_bytes,
    check_tensor_count,
    is_text,
    is_variable_spec,
    listing,
    quote,
    variables,
    without_marks,
)
from ..._engine import Destination, read_tensors
from ..._formats import SNIFF_BYTES, Format, LongHeaders, by_content
from ..._io import MemorySource, Opener, PieceSource, Source, Spool
from ..._reading import RecordStream, assembled, host_outs, with_records
from ..._runtime import Place, Proactor, pace
from .._columns import Tensors, check_names, common_count, count_rows, variable_rows, wrong_rows
from .body import LABEL, Body

_FORMATS = ("npy", "npz", "safetensors")
_TENSORS_PER_LOOK = 16
"""How many are checked before the clock is read."""


@lru_cache(maxsize=64)
def _format_of(head: bytes) -> Format:
    if not head:
        raise FormatError(f"{LABEL} has no body")
    format = by_content(head, None)
    if format.name not in _FORMATS:
        raise FormatError(f"expected one of {', '.join(_FORMATS)}, found {format.name}")
    return format


class Decoding:
    """One request's tensors, as far as their headers have been seen."""

    def __init__(
        self,
        body: Body,
        operation: Operation,
        destination: Destination,
        specs: Mapping[str, TensorSpec] | None,
    ) -> None:
        self.body = body
        self.operation = operation
        self.destination = destination
        self.nbytes = 0
        self.metadata: Mapping[str, str] = {}
        self._offsets: set[str] = set()
        self.specs = specs
        self._names: dict[str, None] = {}
        self._rows: dict[str, int | None] = {}

    def declare(self, name: str, dtype: DType, shape: Shape, nbytes: int) -> None:
        specs, names = self.specs, self._names
        if name in names:
            raise FormatError(f"{LABEL} has the tensor {quote(name)} twice")
        check_tensor_count(self.operation.limits, len(names) + 1)
        names[name] = None
        if specs is not None and name not in self._offsets:
            if name not in specs:
                raise MismatchError(f"expected the tensors {listing(specs)}, found {quote(name)}")
            if not is_variable_spec(specs[name]):  # the others are checked by `fitted`
                self._rows[name] = count_rows(specs[name], dtype, shape)
                common_count(self._rows)
        self.nbytes += nbytes
        self.body.check_size(self.nbytes)
        check_tensor_bytes(self.operation.limits, name, nbytes, verified=False)

    def text_dtype(self, name: str) -> DType | None:
        """The dtype of this tensor's spec, if it is one of strings."""
        spec = (self.specs or {}).get(name)
        return spec.dtype if spec is not None and spec.dtype.kind in "SUT" else None

    def check_complete(self) -> None:
        if self.specs is not None:
            check_names(self.specs, [name for name in self._names if name not in self._offsets])

    def fitted(self, tensors: Tensors) -> Tensors:
        """With rows of varying length as a `Ragged`, and text as text, where the specs say so."""
        for name, spec in (self.specs or {}).items():
            if is_variable_spec(spec):
                rows, self._rows[name] = variable_rows(spec, tensors[name])
                if self._rows[name] is not None or is_text(spec.dtype):
                    tensors[name] = rows.reshape(()) if self._rows[name] is None else rows
                common_count(self._rows)
            elif isinstance(tensors[name], Ragged) or is_text(tensors[name].dtype):
                raise wrong_rows(spec, tensors[name])
        return tensors

    async def from_stream(
        self, format: Format | None, read: Callable[[RecordStream], Awaitable[Tensors]]
    ) -> Tensors:
        """`read` the rest of the body as it arrives. It must use up every byte."""
        body = self.body
        async with self.operation.transfer() as transfer:
            source = PieceSource(body.pull, LABEL, transfer.proactor)
            records = RecordStream(transfer, source, format)
            records.cursor.buffered = body.at_hand()  # the first piece is not copied
            tensors = await read(records)
            if not self._has_ended(records) and await records.cursor.need(1):
                raise FormatError(f"{LABEL} has bytes after its last tensor")
            return tensors

    def _has_ended(self, records: RecordStream) -> bool:
        return self.body.ended and not records.cursor.available()

    async def _spooled(self, proactor: Proactor) -> Source:
        """A body that has come in one piece stays in memory."""
        first = self.body.at_hand()
        await self.body.cover(len(first))
        if self.body.ended:
            return MemorySource(first, LABEL).on(proactor)
        spool = await Spool.create(LABEL, proactor)
        try:
            await spool.append(first)
            while piece := await self.body.pull():
                await self.body.cover(spool.size + len(piece))  # the folder may be in memory
                await spool.append(piece)
        except BaseException:
            await spool.aclose()
            raise
        return spool

    async def _read_file(self, records: RecordStream) -> Tensors:
        tensors: Tensors = {}
        unused, long = iter(self.specs or ()), LongHeaders(self.operation.limits)
        if records.source.size is not None or not records.take_cached_file_header():
            await records.peek()
        while records.pending:
            index, parts = records.index, {}
            listed, stored = index.tensors, index.stored
            if repeats := records.repeats:  # npy has no names, so the specs give theirs in order
                long.add(stored[0].start - records.boundary)
                listed = stored = [stored[0]._replace(name=next(unused, stored[0].name))]
            elif index.metadata:
                parts, self.metadata = variables(index.metadata), without_marks(index.metadata)
                self._offsets = {how.offsets for how in parts.values()}
            for tensor in listed:
                self.declare(tensor.name, *tensor.layout[:3])
                records.check(tensor, self.destination)
                tensors[tensor.name] = None
                if not len(tensors) % _TENSORS_PER_LOOK:
                    await pace()
            if not repeats:
                self.check_complete()
            await self.body.cover(self.nbytes)
            if parts and not self.destination.takes_as_stored:
                outs = await host_outs(records, stored, parts)
                arrays = await read_tensors(
                    records.transfer, records.cursor, stored, self.destination, outs
                )
            else:
                arrays = await records.read(stored, self.destination)
            for tensor, array in zip(stored, arrays, strict=True):
                tensors[tensor.name] = array
            if parts:
                tensors = await assembled(records, tensors, parts, index)
            if not repeats:
                return tensors
            records.take()
            if not self._has_ended(records):
                await records.peek()
        self.check_complete()
        return tensors

    async def file(self) -> tuple[str, Tensors]:
        """The name of the body's format, and its tensors."""
        format = _format_of(await self.body.peek(SNIFF_BYTES))
        if not format.needs_seeking:
            return format.name, await self.from_stream(format, self._read_file)
        opener = Opener(self._spooled, Place.CALLER_LOOP)  # a zip archive's index is at its end
        tensors = await self.operation.with_transfer(with_records, opener, self._read_file, format)
        return format.name, tensors
