"""Reads rows of varying length and text, each of which is stored as values and offsets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from io import UnsupportedOperation
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._core import (
    TEXT,
    Array,
    FormatError,
    HostArray,
    Index,
    Layout,
    Region,
    StoredTensor,
    TensorSpec,
    Variable,
    assemble,
    check_tensor_bytes,
    offsets_of,
    quote,
    stored_shape_of_text,
    trusted_spec,
    variables,
)
from .._devices import Operand
from .._engine import ON_HOST, Cursor, Destination, Transfer, check_tensor, read_tensors
from .headers import with_source_name
from .records import RecordStream

T = TypeVar("T")

_INLINE_BYTES = 16 << 10


class Pair(NamedTuple):
    """The two stored tensors of one."""

    values: StoredTensor
    offsets: StoredTensor
    how: Variable
    metadata: Mapping[str, str]

    @property
    def spec(self) -> TensorSpec:
        """Text has its own shape, and a `Ragged` None for its second axis."""
        name, values, offsets = self.values.name, self.values.layout, self.offsets.layout
        damaged = f"the rows of tensor {quote(name)} are damaged"
        if offsets.dtype.kind not in "iu" or len(offsets.shape) != 1 or not offsets.nbytes:
            raise FormatError(f"{damaged}: their offsets are {offsets.dtype} {offsets.shape}")
        count = offsets.shape[0] - 1
        if not values.shape:
            raise FormatError(f"{damaged}: their values have no axis")
        if not self.how.text:
            return trusted_spec(name, values.dtype, (count, None, *values.shape[1:]))  # type: ignore[arg-type]
        shape, text = stored_shape_of_text(name, self.metadata, count)
        if shape is None:
            raise FormatError(f"{damaged}: {count:,} strings cannot have the shape {quote(text)}")
        return trusted_spec(name, TEXT, shape)

    def destination(self, asked: Destination) -> Destination:
        """Where its values go. Text stays on the host, and cannot be cast."""
        if self.how.text and asked.casts is not None:
            asked.casts.dtype_of(self.values.name, TEXT)
        return ON_HOST if self.how.text else asked


def pairs_in(
    index: Index, wanted: Collection[str] | None = None, outs: Collection[str] = ()
) -> dict[str, Pair]:
    """Those that are `wanted`. One whose offsets are too, or that has an out, stays as stored."""
    marked = {
        name: how
        for name, how in variables(index.metadata).items()
        if (wanted is None or (name in wanted and how.offsets not in wanted))
        and name not in outs
        and how.offsets not in outs
    }
    stored = {each.name: each for each in index.tensors} if marked else {}
    return {
        name: Pair(stored[name], stored[how.offsets], how, index.metadata)
        for name, how in marked.items()
        if name in stored and how.offsets in stored and name != how.offsets
    }


async def off_loop_if_large(
    transfer: Transfer, nbytes: int, function: Callable[..., T], *args: object
) -> T:
    if nbytes <= _INLINE_BYTES:
        return function(*args)
    return await transfer.proactor.offload(function, *args)


async def host_outs(
    records: RecordStream, tensors: Sequence[StoredTensor], parts: Mapping[str, Variable]
) -> dict[str, Operand]:
    """Offsets and text stay on the host, whatever the device."""
    names = {how.offsets for how in parts.values()} | {n for n, how in parts.items() if how.text}
    chosen = [each for each in tensors if each.name in names] if names else []
    for stored in chosen:
        records.check(stored)
    arrays = await ON_HOST.allocate(records.transfer, [each.layout for each in chosen])
    return {each.name: ON_HOST.own(array) for each, array in zip(chosen, arrays, strict=True)}


async def assembled(
    records: RecordStream, arrays: dict[str, Array], parts: Mapping[str, Variable], index: Index
) -> dict[str, Array]:
    if not parts:
        return arrays
    nbytes = sum(arrays[name].nbytes for name in arrays)
    await records.transfer.drain()
    with with_source_name(records.source):
        return await off_loop_if_large(
            records.transfer, nbytes, assemble, arrays, parts, index.metadata
        )


def _row_numbers(region: Region, shape: Sequence[int]) -> HostArray:
    """Which rows a region takes, counting them in C order."""
    numbers = np.zeros((), np.int64)
    for axis, pick in enumerate(region.picks):
        places = np.arange(pick.start, pick.stop, pick.step)
        if not axis and region.rows is not None:
            places = region.rows[places]
        numbers = numbers[..., None] * shape[axis] + places
    return numbers.reshape(-1)


async def _edges(
    transfer: Transfer, cursor: Cursor, offsets: StoredTensor, rows: HostArray
) -> tuple[HostArray, HostArray]:
    """Where the values of these rows start and stop."""
    first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
    nearby = last - first < 512 * len(rows) or not len(rows)  # a page or less for each
    index = slice(first, last + 2) if nearby else np.concatenate((rows, rows + 1))
    region = Region.of(index, offsets.layout.shape)
    check_tensor(cursor.source, transfer.limits, offsets, None, region)
    async with transfer.counting("") as quiet:
        [found] = await read_tensors(quiet, cursor, [offsets], ON_HOST, {}, {offsets.name: region})
    found = found.astype(np.int64)
    if nearby:
        return found[rows - first], found[rows - first + 1]
    return found[: len(rows)], found[len(rows) :]


async def read_rows(
    transfer: Transfer, cursor: Cursor, pair: Pair, destination: Destination, index: object
) -> Any:
    """The rows or strings that `index` takes, reading only their bytes; for None, all of them."""
    source, values, name = cursor.source, pair.values, pair.values.name
    if source.size is None:
        raise UnsupportedOperation(f"{source.label} cannot seek, which a region of rows needs")
    with with_source_name(source):
        shape = pair.spec.shape[: None if pair.how.text else 1]
    region, destination = (
        Region.of(() if index is None else index, shape),
        pair.destination(destination),
    )
    if not pair.how.text and (len(region.shape) > 1 or (region.shape and region.axes != (0,))):
        raise IndexError(f"tensor {quote(name)} has rows of varying length, and takes one index")
    check_tensor(
        source, transfer.limits, values, destination, Region.of(slice(0), values.layout.shape)
    )
    rows = await transfer.proactor.offload(_row_numbers, region, shape)
    starts, stops = await _edges(transfer, cursor, pair.offsets, rows)
    if ((starts < 0) | (starts > stops) | (stops > values.layout.shape[0])).any():
        raise FormatError(
            f"{source.label}: the rows of tensor {quote(name)} are damaged: offsets must not fall, "
            f"and must lie within the {values.layout.shape[0]:,} values"
        )
    offsets, inner = offsets_of(stops - starts), values.layout.shape[1:]
    layout = Layout.of(values.layout.dtype, (int(offsets[-1]), *inner))
    with with_source_name(source):
        verified = values.plain and layout.nbytes <= values.blob.size
        check_tensor_bytes(transfer.limits, name, layout.nbytes, verified=verified)
    transfer.meter.expect(transfer.meter.done + layout.nbytes)
    [flat] = await destination.allocate(
        transfer, [destination.layout(values._replace(layout=layout))]
    )
    breaks = [0, *(np.flatnonzero(starts[1:] != stops[:-1]) + 1).tolist(), len(rows)]
    for first, end in pairwise(breaks if len(rows) else ()):  # rows that follow one another
        out = destination.own(flat[offsets[first] : offsets[end]])
        run = Region.of(slice(starts[first], stops[end - 1]), values.layout.shape)
        await read_tensors(transfer, cursor, [values], destination, {name: out}, {name: run})
    await transfer.drain()
    parts = {name: flat, pair.how.offsets: offsets}
    with with_source_name(source):
        joined = await transfer.proactor.offload(assemble, parts, {name: pair.how}, {})
    if pair.how.text:
        return joined[name].reshape(region.shape)
    return joined[name] if region.shape else flat
