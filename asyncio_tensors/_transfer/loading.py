"""Reads one tensor, or a set of them, from an open source."""

from collections.abc import Iterable, Mapping, Sequence

from .._core.dtypes import Array
from .._core.errors import EndOfTensors
from .._core.regions import Region
from .._core.text import listing, no_tensor
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import Extent
from .._runtime.pacing import Pacer
from .context import Transfer
from .cursor import Cursor
from .placement import Destination, mismatch
from .records import Records, is_small
from .runs import place_runs
from .tensors import check_extent, read_tensors, result_layout

_BATCH_TENSORS = 2048
_UNVERIFIED_BATCH_BYTES = 64 << 20
"""How much is allocated ahead of a source that cannot show that it has the bytes."""


async def _only(records: Records) -> Extent:
    extent = await records.begin()
    source = records.source
    if extent is None:
        raise EndOfTensors(f"{source.label}: the file holds no tensor")
    names = [each.name for each in records.header.extents]
    if source.whole and records.header.end != source.size:
        records.drop()
        await records.upcoming()  # raises if what follows is no record
        raise ValueError(
            f"{source.label} holds more than one record; give a name such as 'arr_0', "
            "or use load_dict or open_reader"
        )
    if len(names) > 1:
        raise ValueError(
            f"{source.label} holds {len(names):,} tensors ({listing(names)}); give a name, "
            "or use load_dict"
        )
    return extent


async def _named(records: Records, name: str) -> Extent:
    extent = await records.begin()
    passed = []
    while extent is not None and extent.name != name:
        passed.append(records.drop().name)
        extent = await records.upcoming()
    if extent is None:
        raise KeyError(no_tensor(records.source.label, [name], passed))
    return extent


async def read_one(
    transfer: Transfer,
    cursor: Cursor,
    extent: Extent,
    index: object,
    out: Operand | None,
    destination: Destination,
) -> Array:
    """A tensor, or the region `index` of it."""
    source = cursor.source
    region = None if index is None or extent.refusal else Region.of(index, extent.layout.shape)
    backend = destination.backend if out is None else None
    check_extent(source, transfer.limits, extent, backend, region)
    layout = result_layout(extent, region)
    if out is not None and (fault := mismatch(out, extent.name, layout.dtype, layout.shape)):
        raise ValueError(f"{source.label}: {fault}")
    transfer.meter.expect(layout.nbytes)
    return (await read_tensors(transfer, cursor, [extent], [out], destination, region))[0]


async def load_one(
    records: Records,
    name: str | None,
    out: Operand | None,
    destination: Destination,
    region: object = None,
) -> Array:
    records.wanted = None if name is None else [name]
    extent = await (_only(records) if name is None else _named(records, name))
    array = await read_one(records.transfer, records.cursor, extent, region, out, destination)
    await records.finish_record()
    return array


def _check(
    records: Records,
    extents: Iterable[Extent],
    outs: Mapping[str, Operand],
    destination: Destination,
) -> None:
    faults = []
    for extent in extents:
        out = outs.get(extent.name)
        records.check(extent, destination.backend if out is None else None)
        if out is not None and (fault := mismatch(out, extent.name, *extent.layout[:2])):
            faults.append(fault)
    if faults:
        more = f"; and {len(faults) - 8:,} more" if len(faults) > 8 else ""
        raise ValueError(f"{records.source.label}: {'; '.join(faults[:8])}{more}")


def _memory(out: Operand) -> object:
    return out.span.gpu, out.span.address, out.span.shape, out.span.strides, out.dtype


class _DictLoad:
    def __init__(
        self,
        records: Records,
        names: Sequence[str] | None,
        outs: Mapping[str, Operand],
        destination: Destination,
    ) -> None:
        self._records = records
        self._wanted = None if names is None else dict.fromkeys(names)
        records.wanted = self._wanted
        self._outs = outs
        self._destination = destination
        self._arrays: dict[str, Array] = {}
        self._seen: list[str] = []
        self._pacer = Pacer()

    async def run(self) -> dict[str, Array]:
        records = self._records
        await records.begin()
        source, header = records.source, records.header
        assert records.format is not None
        if not records.format.repeats or header.end == source.size:
            await self._load_index(header.extents, header.stored)
        elif self._outs and source.size is not None:  # see every header before writing anything
            extents = await records.index()
            await self._load_index(extents, extents)
        else:
            await self._load_records()
        await records.finish_record()
        return self._arrays

    async def _select(self, extents: Sequence[Extent]) -> Sequence[Extent]:
        selected = []
        for extent in extents:
            if self._wanted is None or extent.name in self._wanted:
                selected.append(extent)
            await self._pacer.step()
        return selected

    def _require(self, present: Mapping[str, object], extents: Iterable[Extent]) -> list[str]:
        """Raise for names that are not `present`; return those of outs that another one fills."""
        outs = self._outs
        filled = {_memory(out) for name, out in outs.items() if name in present and out.span.nbytes}
        absent = [name for name in self._wanted or outs if name not in present]
        tied = [name for name in absent if name in outs and _memory(outs[name]) in filled]
        if len(tied) < len(absent):
            lost = [name for name in absent if name not in tied]
            message = no_tensor(self._records.source.label, lost, self._seen)
            try:
                _check(
                    self._records, (e for e in extents if e.name in outs), outs, self._destination
                )
            except ValueError as error:
                message += f". Also, {error}"
            raise KeyError(message)
        return tied

    async def _load_index(self, listed: Sequence[Extent], stored: Sequence[Extent]) -> None:
        records, arrays = self._records, self._arrays
        total = 0
        for extent in listed:
            self._seen.append(extent.name)
            if self._wanted is None or extent.name in self._wanted:
                arrays[extent.name] = None
                total += extent.layout.nbytes
                if extent.name not in self._outs:
                    records.check(extent, self._destination.backend)
            await self._pacer.step()
        stored = await self._select(stored)
        tied = self._require(arrays, stored)
        if self._outs:
            _check(records, stored, self._outs, self._destination)
        records.transfer.meter.expect(total)
        batch: list[Extent] = []
        room = _UNVERIFIED_BATCH_BYTES if records.source.size is None else total
        size = 0
        for extent in stored:
            if batch and (size + extent.layout.nbytes > room or len(batch) == _BATCH_TENSORS):
                await self._read(batch)
                batch, size = [], 0
            batch.append(extent)
            size += extent.layout.nbytes
        await self._read(batch)
        self._finish(tied)

    async def _read(self, extents: Sequence[Extent]) -> None:
        outs = [self._outs.get(extent.name) for extent in extents]
        arrays = await self._records.read(extents, outs, self._destination)
        self._arrays.update(zip((extent.name for extent in extents), arrays, strict=True))

    async def _load_records(self) -> None:
        records, wanted, arrays = self._records, self._wanted, self._arrays
        if wanted is None:
            await records.count_ahead()
        while wanted is None or len(arrays) < len(wanted):
            extent = await records.upcoming()
            if extent is None:
                break
            if len(self._seen) < 100:
                self._seen.append(extent.name)
            if wanted is not None and extent.name not in wanted:
                records.drop()
                continue
            _check(records, [extent], self._outs, self._destination)
            if wanted is None and not self._outs and is_small(extent):
                await self._read_small(extent)
            else:
                await self._read([records.drop()])
            records.check_count(len(arrays))
        self._finish(self._require(arrays, ()))

    async def _read_small(self, extent: Extent) -> None:
        records = self._records
        await records.buffer(extent, extent.layout.nbytes)
        runs = records.take_buffered(self._destination.backend)
        if self._destination.backend is not HOST:
            await place_runs(records.transfer, self._destination, runs)
        for run in runs:
            for start in range(0, run.count, 1024):
                self._arrays.update(map(run.item, range(start, min(start + 1024, run.count))))
                await self._pacer.step()

    def _finish(self, tied: Iterable[str]) -> None:
        self._arrays.update((name, self._outs[name].array) for name in tied)
        if self._wanted is not None:
            self._arrays = {name: self._arrays[name] for name in self._wanted}


async def load_named(
    records: Records,
    names: Sequence[str] | None,
    outs: Mapping[str, Operand],
    destination: Destination,
) -> dict[str, Array]:
    """The tensors called `names`, or all. Those in `outs` are read into them."""
    return await _DictLoad(records, names, outs, destination).run()
