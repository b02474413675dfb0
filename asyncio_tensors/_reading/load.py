"""Reads one tensor, or a set of them, from a source."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from .._core import (
    Array,
    Casts,
    EndOfTensors,
    Index,
    Region,
    StoredTensor,
    listing,
    quote,
    reasons,
)
from .._devices import Operand
from .._engine import (
    Destination,
    Overlaps,
    Transfer,
    out_mismatch,
    part_layout,
    read_tensor,
    read_tensors,
)
from .._formats import Format
from .._io import Opener, RemoteSource, Source
from .._runtime import pace
from .batches import is_small, next_batch, place_runs, take_buffered
from .file_prefetch import FilePrefetch
from .frames import Framer
from .records import RecordStream, with_records
from .runs import Run
from .variables import assembled, host_outs, pairs_in, read_rows

_SLICE = 1024
"""How many tensors are handled between two looks at the clock."""
_BATCH_BYTES = 64 << 20


async def _only(records: RecordStream) -> StoredTensor:
    stored = await records.begin()
    source = records.source
    if stored is None:
        held = f" that can be read: {reasons(records.index.left_out)}" * bool(
            records.index.left_out
        )
        raise EndOfTensors(f"{source.label}: the file holds no tensor{held}")
    if source.whole and records.repeats and records.index.end != source.size:
        records.take()
        if await records.peek() is None:  # it raises if what follows is no record
            return stored
        raise ValueError(
            f"{source.label} holds more than one record; give a name such as 'arr_0', "
            "or use load_dict or open_reader"
        )
    parts = {pair.offsets.name for pair in pairs_in(records.index).values()}
    tensors = [each for each in records.index.tensors if each.name not in parts] or [stored]
    if len(tensors) > 1:
        names = [each.name for each in tensors]
        raise ValueError(
            f"{source.label} holds {len(names):,} tensors ({listing(names)}); give a name, "
            "or use load_dict"
        )
    if not tensors[0].error:
        records.require_all(f"give the name {quote(tensors[0].name)}")
    return tensors[0]


async def _named(records: RecordStream, name: str) -> StoredTensor:
    stored = await records.begin()
    passed = []
    while stored is not None and stored.name != name:
        passed.append(records.take().name)
        stored = await records.peek()
    if stored is None:
        raise KeyError(records.no_tensor([name], passed))
    return stored


async def load_one(
    transfer: Transfer,
    opener: Opener[Source],
    format: Format | None,
    destination: Destination,
    out: Operand | None,
    name: str | None = None,
    region: object = None,
) -> Array:
    """The tensor called `name`; or else the only one, or the next of a stream."""

    async def read(records: RecordStream) -> Array:
        stored = await (_only(records) if name is None else _named(records, name))
        own = stored.name
        if out is None and records.index.metadata and pairs_in(records.index, [own]):
            casts = destination.casts
            if casts is not None and casts.common is not None:  # which is not for the offsets
                casts = Casts(None, {own: casts.common}, floats_only=False)
            to = replace(destination, casts=casts)
            array = (await _read_named(records, to, {}, {own: None}, {own: region}))[own]
        else:
            array = await read_tensor(transfer, records.cursor, stored, destination, out, region)
            await records.finish_record()
        return array

    names = None if name is None else [name]
    return await with_records(transfer, opener, read, format, no_overread=True, names=names)


async def _read_named(
    records: RecordStream,
    destination: Destination,
    outs: Mapping[str, Operand],
    wanted: dict[str, None] | None,
    regions: Mapping[str, object],
) -> dict[str, Array]:
    if not (index := records.index).metadata:  # which alone joins tensors
        return await DictLoad(records, wanted, outs, regions, destination).run()
    pairs = {
        n: p for n, p in pairs_in(index, wanted, outs).items() if p.offsets.name not in regions
    }
    cut = {name: pair for name, pair in pairs.items() if regions.get(name) is not None}
    parts = {name: pair.how for name, pair in pairs.items() if name not in cut}
    for pair in pairs.values():
        pair.destination(destination)
    if wanted is not None:
        wanted = {**wanted, **dict.fromkeys(how.offsets for how in parts.values())}
    if parts:
        outs = {**outs, **await host_outs(records, index.tensors, parts)}
    # Those that are cut are checked with the rest, and read afterwards.
    nothing = dict.fromkeys([*cut, *(pair.offsets.name for pair in cut.values())], slice(0))
    arrays = await DictLoad(records, wanted, outs, {**regions, **nothing}, destination).run()
    for name, pair in cut.items():
        arrays.pop(pair.offsets.name, None)
        arrays[name] = await read_rows(
            records.transfer, records.cursor, pair, destination, regions[name]
        )
    return await assembled(records, arrays, parts, index)


async def load_named(
    transfer: Transfer,
    opener: Opener[Source],
    format: Format | None,
    destination: Destination,
    outs: Mapping[str, Operand],
    names: Sequence[str] | None,
    regions: Mapping[str, object],
    skip_unreadable: bool,
) -> dict[str, Array]:
    """The tensors called `names`, or all, or their `regions`. Those in `outs` fill them."""
    wanted = None if names is None else dict.fromkeys(names)

    async def read(records: RecordStream) -> dict[str, Array]:
        await records.begin()
        if wanted is None:
            records.require_all()
        arrays = await _read_named(records, destination, outs, wanted, regions)
        source = records.source
        if wanted is None and isinstance(source, RemoteSource) and source.size is None:
            await records.check_end()  # a body of unknown length shows only now what else it holds
            records.require_all()
        return arrays

    return await with_records(
        transfer,
        opener,
        read,
        format,
        no_overread=names is not None,
        names=wanted,
        skip_unreadable=skip_unreadable,
    )


def _firsts(items: Sequence[object]) -> list[int]:
    """Where each object first occurs."""
    places = range(len(items) - 1, -1, -1)
    return sorted(dict(zip(map(id, reversed(items)), places, strict=True)).values())


class DictLoad:
    """One read of many tensors, in which all is checked before anything is written."""

    def __init__(
        self,
        records: RecordStream,
        wanted: Collection[str] | None,
        outs: Mapping[str, Operand],
        indices: Mapping[str, object],
        destination: Destination,
    ) -> None:
        self._indices = indices
        self._regions: dict[str, Region] = {}
        casts = destination.casts
        self._named = [*indices, *(casts.by_name if casts else ())]
        self._records = records
        self._wanted = wanted
        self._outs = self._targets = outs
        self._overlaps: Overlaps[str] | None = None
        self._destination = destination
        self._arrays: dict[str, Array] = {}
        self._seen: list[str] = []

    async def run(self) -> dict[str, Array]:
        records = self._records
        await records.begin()
        if records.is_one_record:
            tied = await self._load_index(records.index)
        elif self._outs and records.source.size is not None:  # see every header before any write
            tied = await self._load_index(await records.read_index())
        else:
            await self._set_apart(self._outs)
            tied = await self._load_records()
        await records.finish_record()
        return await self._deliver(tied)

    async def from_index(self, index: Index) -> dict[str, Array]:
        """As `run`, for a source whose headers have all been read."""
        return await self._deliver(await self._load_index(index))

    async def _deliver(self, tied: list[str]) -> dict[str, Array]:
        records = self._records
        if self._overlaps is not None and self._overlaps.private:
            await self._overlaps.deliver(records.transfer, self._arrays)
            tied += [name for name in self._overlaps.private if name in self._arrays]
        self._arrays.update((name, self._outs[name].array) for name in tied)
        if self._wanted is None:
            return self._arrays
        return {name: self._arrays[name] for name in self._wanted}

    async def _set_apart(self, outs: Mapping[str, Operand]) -> None:
        if len(outs) > 1:
            self._overlaps = Overlaps(outs, lambda name: f"out[{quote(name)}]")
            await self._overlaps.find()
            self._targets = {**outs, **self._overlaps.private}

    async def _select(self, tensors: Sequence[StoredTensor]) -> Sequence[StoredTensor]:
        if self._wanted is None:
            return tensors
        selected = []
        for first in range(0, len(tensors), _SLICE):
            selected += [
                each for each in tensors[first : first + _SLICE] if each.name in self._wanted
            ]
            await pace()
        return selected

    def _region(self, stored: StoredTensor) -> Region | None:
        name = stored.name
        if self._indices.get(name) is not None and not stored.error and name not in self._regions:
            try:
                self._regions[name] = Region.of(self._indices[name], stored.layout.shape)
            except IndexError as error:
                raise IndexError(f"regions[{quote(name)}]: {error}") from None
        return self._regions.get(name)

    def _check_outs(self, tensors: Iterable[StoredTensor]) -> None:
        faults = []
        for stored in tensors:
            if (out := self._outs.get(stored.name)) is not None:
                self._records.check(stored, None, region := self._region(stored))
                if fault := out_mismatch(out, stored, self._destination, region):
                    faults.append(fault)
        if faults:
            more = f"; and {len(faults) - 8:,} more" if len(faults) > 8 else ""
            raise ValueError(f"{self._records.source.label}: {'; '.join(faults[:8])}{more}")

    def _require(self, tensors: Iterable[StoredTensor]) -> list[str]:
        """Raise for names that are not there; return those of outs that another one fills."""
        outs, present = self._outs, self._arrays
        filled = {out.memory for name, out in outs.items() if name in present and out.span.nbytes}
        asked = self._wanted or dict.fromkeys([*outs, *self._named])
        absent = [name for name in asked if name not in present]
        tied = [name for name in absent if name in outs and outs[name].memory in filled]
        if len(tied) < len(absent):
            lost = [name for name in absent if name not in tied]
            message = self._records.no_tensor(lost, self._seen)
            try:
                self._check_outs(tensors)
            except ValueError as error:
                message += f". Also, {error}"
            raise KeyError(message)
        return tied

    async def _load_index(self, index: Index) -> list[str]:
        records, listed, total = self._records, await self._select(index.tensors), 0
        for first in range(0, len(listed), _SLICE):
            names, layouts, _, _, _, errors, packed, _ = zip(
                *(part := listed[first : first + _SLICE]), strict=True
            )
            self._arrays.update(dict.fromkeys(names))
            if self._indices:
                total += sum([part_layout(each, self._region(each)).nbytes for each in part])
            else:
                total += sum([layout.nbytes for layout in layouts])
            # Tensors of one blob and one layout pass or fail together.
            special = self._outs or self._named or any(errors) or any(packed)
            if not special and part[0].blob is part[-1].blob:
                part = [part[place] for place in _firsts(layouts)]
            for stored in part:
                if stored.name not in self._outs:
                    records.check(stored, self._destination, self._regions.get(stored.name))
            await pace()
        stored_order = listed if index.stored is index.tensors else await self._select(index.stored)
        if self._wanted is not None or self._outs or self._named:
            self._seen = [each.name for each in index.tensors]
        tied = self._require(stored_order)
        if self._outs:
            self._check_outs(stored_order)
            await self._set_apart({n: out for n, out in self._outs.items() if n in self._arrays})
        records.transfer.meter.expect(total)
        await self._read(stored_order)
        return tied

    async def _read(self, tensors: Sequence[StoredTensor]) -> None:
        transfer, cursor = self._records.transfer, self._records.cursor
        arrays = await read_tensors(
            transfer, cursor, tensors, self._destination, self._targets, self._regions
        )
        for first in range(0, len(tensors), _SLICE):
            part = slice(first, first + _SLICE)
            self._arrays.update(
                zip([each.name for each in tensors[part]], arrays[part], strict=True)
            )
            await pace()

    async def _count_ahead(self) -> None:
        """Refuse too many records before any takes memory, where their size hints at that."""
        records = self._records
        size, most = records.source.size, records.transfer.limits.max_tensors
        if size is None:
            return
        ahead = RecordStream(records.transfer, records.source, records.format)
        count, stride = 0, records.stride
        while count + (size - ahead.boundary) // stride > most and (run := await ahead.skip_run()):
            count, stride = count + run.number, run.stride
            records.check_count(count)

    async def _load_records(self) -> list[str]:
        records, wanted, arrays = self._records, self._wanted, self._arrays
        framer = Framer(records, self._destination)
        if wanted is None:
            await self._count_ahead()
        while wanted is None or len(arrays) < len(wanted):
            stored = await records.peek()
            if stored is None:
                break
            if len(self._seen) < 100:
                self._seen.append(stored.name)
            if wanted is not None and stored.name not in wanted:
                records.take()
                continue
            self._check_outs([stored])
            if stored.name not in self._outs:
                records.check(stored, self._destination, self._region(stored))
            if wanted is None and not self._outs and not self._named:
                await self._read_runs(framer)
            else:
                await self._read([records.take()])
            records.check_count(len(arrays))
        return self._require(())

    async def _read_runs(self, framer: Framer) -> None:
        records, stored = self._records, self._records.pending[0]
        if await (prefetch := FilePrefetch(_BATCH_BYTES)).begin_pending(framer):
            try:
                while prefetch.active:
                    runs = prefetch.turn(_BATCH_BYTES)
                    await (self._keep(runs) if runs else prefetch.wait())
            finally:
                await prefetch.aclose()
        elif is_small(stored):
            await records.buffer(stored, stored.layout.nbytes)
            await place_runs(records, self._destination, runs := take_buffered(framer))
            await self._keep(runs)
        else:
            batch = await next_batch(framer, self._destination, _BATCH_BYTES)
            await batch.allocate()
            await self._keep(await batch.read())

    async def _keep(self, runs: list[Run]) -> None:
        self._records.check_count(self._records.count)
        for run in runs:
            for start in range(0, run.count, _SLICE):
                self._arrays.update(map(run.item, range(start, min(start + _SLICE, run.count))))
                await pace()
