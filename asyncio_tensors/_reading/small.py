"""Reads npy files of up to 4 MiB, many to a job, since a hop costs more than such a file does.

A first job reads the smallest whole, and the headers of the others, whose values a second reads
into their arrays. No file stays open in between. This decides nothing: for a file that is not
plainly one record, or on any error, it gives None, and the engine reads it or says what is wrong.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
from anyio.lowlevel import checkpoint_if_cancelled

from .._core import HostArray, Layout, Limits, Span, view_of
from .._devices import Operand
from .._formats import NPY, Format
from .._io import local_path
from .._native import ReadFiles, copy_bytes
from .._runtime import (
    SHARED_BYTES,
    LoopScheduler,
    Proactor,
    current_scheduler,
    host_empty,
    pace,
    scratch,
)

Path: TypeAlias = str | bytes | None
Found: TypeAlias = dict[int, HostArray | None]

_LEAST_FILES, _MOST_FILES, _MOST_LARGER_FILES = 16, 256, 16
"""For one job."""
_WHOLE_BYTES, _HEAD_BYTES = 32 << 10, 1 << 10
_FILES_PER_PACE = 32


def small_path(source: object, format: Format | None, out: Operand | None) -> Path:
    """Its path, if it may be read here."""
    suits = format in (None, NPY) and not (out and out.backend and out.backend.staged)
    return local_path(source) if suits else None


class _Larger(NamedTuple):
    """A file whose header is known."""

    place: int
    path: Path
    header: tuple[int, Layout]


class _Batch(ReadFiles):
    first: int
    paths: Sequence[Path]
    larger: Sequence[tuple[_Larger, HostArray]] = ()


def _as_stored(span: Span, layout: Layout) -> Span:
    return (span.transposed() if layout.fortran else span).merged()


def _is_allocated(array: object) -> bool:
    """Whether NumPy itself owns its memory, which then cannot be a mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array is None


class SmallFiles:
    """Gives jobs for `paths`, of which None is skipped, and turns each that is done into arrays.

    Args:
        outs: For each file, an array on the host to fill, or None.
        depth: How many jobs will be in flight, which share the files if those are few.
    """

    def __init__(
        self, paths: Iterator[Path], outs: Sequence[Operand | None], limits: Limits, depth: int
    ) -> None:
        self._paths, self._outs, self._limits = paths, outs, limits
        self._count = min(max(_LEAST_FILES, -(-len(outs) // depth)), _MOST_FILES)
        self._begun = 0
        self._larger: deque[_Larger] = deque()

    def job(self) -> _Batch | None:
        """The next, if there is one now. Decoding may add more."""
        if self._larger:
            count = min(len(self._larger), _MOST_LARGER_FILES)
            return self._job_for([self._larger.popleft() for _ in range(count)])
        if not (paths := list(islice(self._paths, self._count))):
            return None
        batch = _Batch(paths, scratch(min(len(paths) * _WHOLE_BYTES, SHARED_BYTES)))
        batch.first, batch.paths = self._begun, paths
        self._begun += len(paths)
        return batch

    def _job_for(self, files: list[_Larger]) -> _Batch:
        arrays, rests = [], []
        for place, _, (start, layout) in files:
            dtype, shape, _, fortran = layout
            if (out := self._outs[place]) is None:
                array = host_empty(shape[::-1], dtype).T if fortran else host_empty(shape, dtype)
            arrays.append(array if out is None else out.array)
            span = _as_stored(Span.of(array) if out is None else out.span, layout)
            rests.append((start, span.view()))
        batch = _Batch([file.path for file in files], scratch(len(files) * _HEAD_BYTES), rests)
        batch.larger = list(zip(files, arrays, strict=True))
        return batch

    async def decode(self, batch: _Batch) -> Found:
        """The files that it has settled, by their place: each an array, or None for the engine."""
        found: Found = {}
        buffer, parse, limits = batch.buffer, NPY.parse_cached, self._limits
        if batch.larger:
            for (file, array), (at, length, _) in zip(batch.larger, batch.files(), strict=True):
                same = parse(buffer[at : at + length], limits) == file.header
                found[file.place] = array if same else None
            return found
        files, allowed = list(batch.files()), limits.max_tensor_bytes
        block = None
        for place, (at, length, size) in enumerate(files, batch.first):
            if not (place + 1) % _FILES_PER_PACE:
                await pace()
            found[place] = None
            if (header := parse(buffer[at : at + length], limits)) is None:
                continue
            start, (dtype, shape, nbytes, fortran) = header
            if start + nbytes != size or not nbytes or (allowed is not None and nbytes > allowed):
                continue
            if (out := self._outs[place]) is not None:
                fits = (out.dtype, out.shape) == (dtype, shape)
                if not fits or not (target := _as_stored(out.span, header[1])).flat:
                    continue
            if length < size or start % 16:
                del found[place]
                self._larger.append(_Larger(place, batch.paths[place - batch.first], header))
            elif out is not None and _is_allocated(out.array):
                target.view()[:], found[place] = buffer[at + start : at + size], out.array
            elif out is not None:  # it may be a mapped file that has shrunk
                copy_bytes(target.view(), buffer[at + start : at + size])
                found[place] = out.array
            else:
                if block is None:  # of the size that is needed; NumPy's copy would drop the GIL
                    used = max(at + length for at, length, _ in files)
                    view_of(block := host_empty((used,)))[:] = buffer[:used]
                found[place] = np.ndarray(
                    shape, dtype, block, at + start, None, "F" if fortran else "C"
                )
        return found


async def load_small(
    proactor: Proactor, path: Path, out: Operand | None, limits: Limits
) -> HostArray | None:
    """The array in one file, or None."""
    files, found = SmallFiles(iter([path]), [out], limits, 1), None
    if on_loop := isinstance(current_scheduler(), LoopScheduler):
        await checkpoint_if_cancelled()  # the job may be done before a scope's turn comes
    while not found and (job := files.job()):
        found = await files.decode(await proactor.perform(job) if on_loop else job.run())
    return found[0] if found else None
