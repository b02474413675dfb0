"""`bench`: each stage of a load by itself, and then the load."""

import math
import mmap
import os
from argparse import Namespace
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from .._api import Device, copy, load, load_dict, open_device, pinned_empty
from .._core import Array, Index, LibraryCodec, StoredTensor
from .._engine import Box, boxes
from .._io import RangeSource
from .._runtime import host_empty, scratch, together, wait_or_cancel
from . import terminal
from .contents import Contents, descriptor
from .process import run_transfer

_ROUNDS = 3
_READ_BYTES = 16 << 20
_LINK_BYTES = 64 << 20
_TELLING_BYTES = 32 << 20


@dataclass
class _Sample:
    """The first tensors; or, if the very first is too large, its `region`."""

    tensors: list[StoredTensor]
    region: Box | None
    nbytes: int


def _sample(contents: Contents, index: Index, most: int) -> _Sample:
    readable = [each for each in index.stored if each.error is None and each.layout.nbytes]
    if not readable:
        raise ValueError(f"{contents.label} has no values to load")
    sample = _Sample([], None, 0)
    for tensor in readable:
        dtype, shape, nbytes, fortran = tensor.layout
        if sample.nbytes + nbytes > most and shape:
            if sample.tensors and sample.nbytes >= most // 2:
                break
            box = next(boxes(shape[::-1] if fortran else shape, dtype.itemsize, most))
            nbytes = math.prod(each.stop for each in box) * dtype.itemsize
            return _Sample([tensor], box[::-1] if fortran else box, nbytes)
        sample.tensors.append(tensor)
        sample.nbytes += nbytes
    return sample


def _stored_bytes(contents: Contents, index: Index, sample: _Sample) -> tuple[int, int]:
    """About where the sample's bytes begin and end."""
    size = contents.records.source.size or 0
    total = sum(tensor.layout.nbytes for tensor in index.stored)
    if any(isinstance(tensor.blob.codec, LibraryCodec) for tensor in sample.tensors):
        return 0, max(1, size * sample.nbytes // total)
    stored = sum(each.end - each.start for each in sample.tensors)
    stored = stored * sample.nbytes // sum(each.layout.nbytes for each in sample.tensors)
    start = min(tensor.start for tensor in sample.tensors)
    return start, min(size, start + max(1, stored))


def _evict(descriptors: list[int]) -> None:
    for fd in descriptors:
        os.fsync(fd)  # pages that are yet to be written would stay
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


class _Bench:
    def __init__(self, contents: Contents, options: Namespace) -> None:
        self._transfer = contents.records.transfer
        self._proactor = self._transfer.proactor
        index, source = contents.index, contents.records.source
        assert index is not None
        assert isinstance(source, RangeSource)
        self._source = source
        self._given = "/dev/stdin" if options.source == "-" else options.source
        files = contents.files if options.cold else []
        self._cold = [fd for fd in map(descriptor, files) if fd is not None]
        if options.cold and not (len(self._cold) == len(files) and hasattr(os, "posix_fadvise")):
            raise ValueError(
                "--cold needs a local file, or no more shards than can be open at once, and a "
                "system that can drop them from memory"
            )
        self.sample = _sample(contents, index, options.sample)
        self._every = len(self.sample.tensors) == len(index.stored)
        self._start, self._stop = _stored_bytes(contents, index, self.sample)

    async def best(self, work: Callable[[], Awaitable[object]]) -> float:
        times = []
        for _ in range(_ROUNDS):
            await wait_or_cancel(self._proactor.workers.submit(_evict, self._cold))
            began = perf_counter()
            result = await work()
            times.append(perf_counter() - began)
            del result  # freeing it is no part of the work
        return min(times)

    async def read(self) -> float:
        """The stored bytes, with no format, into buffers that are used again and again."""
        lanes = self._source.lanes if self._cold or not self._source.local else self._proactor.cores
        share = max(_READ_BYTES, -(-(self._stop - self._start) // lanes))
        starts = range(self._start, self._stop, share)
        buffers = [scratch(min(_READ_BYTES, self._stop - start)) for start in starts]

        async def lane(number: int) -> None:
            stop = min(starts[number] + share, self._stop)
            for offset in range(starts[number], stop, _READ_BYTES):
                await self._source.read_ranges([(offset, buffers[number][: stop - offset])], number)

        return await self.best(partial(together, [partial(lane, n) for n in range(len(starts))]))

    async def memory(self) -> float:
        """New arrays, each page of which the system must find and clear."""

        def touch(sizes: deque[int], kept: list[Array]) -> None:
            while sizes:
                try:
                    array = host_empty((sizes.pop(),))
                except IndexError:  # another thread was first
                    return
                array[:: mmap.PAGESIZE] = 0
                kept.append(array)

        async def work() -> list[Array]:
            kept: list[Array] = []
            whole, rest = divmod(self.sample.nbytes, _READ_BYTES)
            job = partial(
                self._proactor.workers.submit, touch, deque([_READ_BYTES] * whole + [rest]), kept
            )
            await together([partial(wait_or_cancel, job()) for _ in range(self._proactor.cores)])
            return kept

        return await self.best(work)

    async def link(self, device: Device) -> float:
        """From page-locked memory to the device."""
        nbytes, submit = min(_LINK_BYTES, self.sample.nbytes), self._proactor.waiters.submit
        block = await wait_or_cancel(submit(pinned_empty, nbytes, "u1"))
        block.fill(1)
        target = await wait_or_cancel(submit(device.empty, nbytes, "u1"))
        return await self.best(partial(copy, target, block)) * self.sample.nbytes / nbytes

    async def load(self, device: Device | None, out: Array = None) -> Array:
        """The public call, from opening the source to closing it."""
        names, limits = [tensor.name for tensor in self.sample.tensors], self._transfer.limits
        if (region := self.sample.region) is not None:
            call = partial(load, self._given, names[0], region=region)
            return await call(out=out, device=device, limits=limits)
        wanted = None if self._every else names
        return await load_dict(self._given, wanted, out=out, device=device, limits=limits)


def _describe(device: Device) -> str:
    backend = device._backend
    if backend.staged and backend.gpu is None:
        return f"{device.name} (threads and host memory, simulating a device)"
    return device.name


async def _measure(options: Namespace, contents: Contents) -> list[str]:
    device = await open_device(options.device)
    if contents.records.opened.size is None:
        raise ValueError(f"{contents.label} can be read only once, and bench reads it again")
    if contents.is_row_folder:
        raise ValueError(f"{contents.label} is a folder of rows; name one of its files")
    bench = _Bench(contents, options)
    local, read = contents.records.source.local, await bench.read()
    origin = "the network" if not local else "the disk" if options.cold else "the page cache"
    stages = {"read": (read, f"the stored bytes from {origin}")}
    # What a load into used memory takes beyond the reading is the work of the format.
    into_used = await bench.best(partial(bench.load, None, await bench.load(None)))
    stages["decode"] = (
        max(0, into_used - read),
        "headers, checksums, inflating; by difference",
    )
    if device._backend.gpu is None:
        stages["memory"] = (await bench.memory(), "new pages for the results")
    if device._backend.staged:
        stages["upload"] = (await bench.link(device), f"copies to {device.name}")
    reached = await bench.best(partial(bench.load, device))
    total = sum(tensor.layout.nbytes for tensor in await contents.tensors())
    nbytes = bench.sample.nbytes
    share = terminal.size(nbytes) + (f" of {terminal.size(total)}" if nbytes < total else "")
    title = f"{contents.format.name}, {share}, to {_describe(device)}"
    cores = terminal.counted(contents.records.transfer.proactor.cores, "core")
    return [f"{title}; {cores}, best of {_ROUNDS}", *_report(stages, reached, nbytes)]


def _report(stages: dict[str, tuple[float, str]], reached: float, nbytes: int) -> Iterator[str]:
    rows = [("stage", "time", "rate", "")]
    for name, (seconds, about) in {**stages, "load": (reached, "what the library reaches")}.items():
        rate = f"{terminal.size(nbytes / seconds)}/s" if seconds > reached / 20 else "-"
        rows.append((name, f"{seconds * 1000:,.1f} ms", rate, about))
    yield from terminal.table(rows)
    slowest = max(stages, key=lambda name: stages[name][0])
    share = stages[slowest][0] / reached
    verdict = f"reaches {share:.0%} of its rate" if share < 1 else "keeps up with it"
    in_turn = 1000 * sum(seconds for seconds, _ in stages.values())
    yield f"bottleneck: {slowest}; the load {verdict}; the stages add up to {in_turn:,.1f} ms"
    if nbytes < _TELLING_BYTES:
        yield "so small a sample shows fixed costs more than rates"


def run(options: Namespace) -> int:
    terminal.show(run_transfer(options, partial(_measure, options), options.source, progress=False))
    return 0
