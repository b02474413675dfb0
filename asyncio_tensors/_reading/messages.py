"""Messages: whole safetensors files, one after another or between npy records."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .._core import (
    Array,
    TensorSpec,
    TruncatedError,
    check_header_bytes,
    check_tensor_bytes,
    packed_type,
    variables,
    without_marks,
)
from .._engine import SMALL_BYTES, Destination, EndOfDataError
from .._formats import NPY, SAFETENSORS, SNIFF_BYTES, WriteOptions
from .._runtime import pace
from .headers import parse_header, with_source_name
from .records import CACHED_HEADER_BYTES, RecordStream, cached_index
from .variables import assembled, host_outs


class Message(dict[str, Array]):
    """Named `tensors` that were sent together: a dict, with two attributes.

    Attributes:
        metadata: The strings that were sent with them.
        request: In a handler of `asgi_app`, the `ingest.Request`; else None.
    """

    __slots__ = {
        "metadata": "The strings that were sent with them.",
        "request": "In a handler of `asgi_app`, the `ingest.Request`; else None.",
    }

    def __init__(
        self, tensors: Mapping[str, Array] | Any = (), metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(tensors)
        self.metadata = dict(metadata or {})
        self.request: Any = None

    def __repr__(self) -> str:
        return f"Message({super().__repr__()}, metadata={self.metadata!r})"


def is_message(head: memoryview) -> bool:
    return SAFETENSORS.recognises(bytes(head[:SNIFF_BYTES]))


class IncomingMessage:
    """The message at a record stream's position. Call `read_header`, and then `read` or `skip`."""

    def __init__(self, records: RecordStream) -> None:
        self._records = records
        self.start = self._origin = records.cursor.position

    async def read_header(self) -> None:
        records, cursor = self._records, self._records.cursor
        source, limits = records.source, records.transfer.limits
        length = int.from_bytes(cursor.buffered[:8], "little")
        if length > CACHED_HEADER_BYTES:
            self._index, self._origin = await parse_header(records.transfer, cursor, SAFETENSORS), 0
        else:
            try:
                with with_source_name(source, self.start):
                    check_header_bytes(limits, length, length)
                    header = bytes(await cursor.take(self.start, 8 + length))
                    self._index = cached_index(header, limits)
            except EndOfDataError as cut:
                raise self._truncated(cut.offset) from None
        self.end = self._origin + self._index.end
        self.nbytes, self.count = self.end - cursor.position, len(self._index.tensors)
        if records.shared is not None:
            records.place_shared(self.end)
            self.end = cursor.position
        if source.size is not None and self.end > source.size:
            raise self._truncated(source.size)
        with with_source_name(source, self.start):
            check_tensor_bytes(limits, None, self.nbytes, verified=source.size is not None)

    def _truncated(self, end: int) -> TruncatedError:
        return TruncatedError(
            f"{self._records.source.label}: the data ends at offset {end:,}, inside the message "
            f"that starts at offset {self.start:,}"
        )

    async def await_bytes(self, nbytes: int) -> None:
        """Wait for the first bytes of its values."""
        if self._records.shared is not None:
            return
        data = await self._records.cursor.need(nbytes := min(nbytes, self.nbytes))
        if len(data) < nbytes:
            raise self._truncated(self._records.cursor.position + len(data))

    async def read(self, destination: Destination) -> Message:
        """Read the message. On a device, it is complete once the transfer's copies are."""
        records, index = self._records, self._index
        parts, read = variables(index.metadata), None
        if destination.casts is not None:
            destination = replace(destination, casts=replace(destination.casts, floats_only=True))
        for stored in index.tensors:
            if stored.error or stored.blob.checksum or not destination.takes_as_stored:
                records.check(stored, destination)
        if destination.takes_as_stored and self.nbytes <= SMALL_BYTES and not records.shared:
            await self.await_bytes(self.nbytes)
            read = records.copy_buffered(index.tensors, destination, self._origin)
        if read is not None:
            arrays = {each.name: array for each, array in zip(index.tensors, read, strict=True)}
        else:
            tensors = []
            for each in index.stored:
                blob = each.blob._replace(offset=each.blob.offset + self._origin)
                tensors.append(each._replace(blob=blob))
                await pace()
            outs = await host_outs(records, tensors, parts)
            read = await records.read_values(tensors, destination, outs)
            by_name = {each.name: array for each, array in zip(tensors, read, strict=True)}
            arrays = {each.name: by_name[each.name] for each in index.tensors}
        await self.skip()
        return Message(
            await assembled(records, arrays, parts, index), without_marks(index.metadata)
        )

    async def skip(self) -> None:
        await self._records.skip_to(self.end, NPY)


def message_head(
    specs: Sequence[TensorSpec], metadata: Mapping[str, str]
) -> tuple[bytes, Sequence[TensorSpec]]:
    """The header for these tensors, and the order in which they follow it."""
    packed = tuple([packed_type(spec.dtype) for spec in specs])  # which equal specs may differ in
    return _head(tuple(specs), tuple(metadata.items()), packed)


@lru_cache(maxsize=64)
def _head(
    specs: tuple[TensorSpec, ...], metadata: tuple[tuple[str, str], ...], _: object
) -> tuple[bytes, Sequence[TensorSpec]]:
    encoder = SAFETENSORS.encoder(specs, WriteOptions(dict(metadata)), any_order=True)
    return encoder.start(rewritable=False), encoder.order or ()
