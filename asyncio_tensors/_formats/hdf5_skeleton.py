"""Writes HDF5: h5py lays out a file of empty datasets in memory, and the engine fills them."""

import io
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from .._core import Layout, TensorSpec, is_extension, quote, require, view_of
from .._runtime import job_checkpoint
from .base import Encoder, Record, WriteOptions, declared, unstorable, utf8

_PAGE = 4096


@contextmanager
def without_handles() -> Iterator[None]:
    """An error carries none of h5py's handles out of this block.

    If a handle to a Python file outlives the interpreter, HDF5 crashes at exit.
    """
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


class _SparseFile(io.RawIOBase):
    """Holds only the pages that were written."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def between(self, start: int, stop: int) -> bytes:
        pages = range(start // _PAGE, -(-stop // _PAGE))
        data = b"".join(self._pages.get(page, bytes(_PAGE)) for page in pages)
        return data[start % _PAGE :][: max(0, stop - start)]

    def readinto(self, buffer: Any) -> int:
        view = view_of(buffer).cast("B")
        view[:] = self.between(self._position, self._position + len(view))
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        data = rest = bytes(buffer)
        while rest:
            page, start = divmod(self._position, _PAGE)
            piece, rest = rest[: _PAGE - start], rest[_PAGE - start :]
            self._pages[page][start : start + len(piece)] = piece
            self._position += len(piece)
        self.size = max(self.size, self._position)
        return len(data)


def _check_paths(specs: Sequence[TensorSpec]) -> None:
    names = {spec.name for spec in specs}
    for spec in specs:
        parts = spec.name.split("/")
        if b"\0" in utf8(spec.name) or "" in parts or "." in parts:
            raise ValueError(f"{quote(spec.name)} cannot be the path of an HDF5 dataset")
        for depth in range(1, len(parts)):
            if (above := "/".join(parts[:depth])) in names:
                raise ValueError(f"{quote(above)} cannot be a tensor and hold {quote(spec.name)}")


def _one_names(specs: Sequence[TensorSpec]) -> list[bytes]:
    names = [utf8(spec.name if ":" in spec.name else spec.name + ":0") for spec in specs]
    if len(set(names)) < len(names) or any(b"\0" in name for name in names):
        raise ValueError(
            'with ":0" added to those without a colon, the names must be distinct text'
        )
    return names


def _write_name(h5py: Any, group: Any, key: str, name: bytes) -> None:
    # ONE declares the string null-terminated, yet exactly as long as the name. Unless that is also
    # the type in memory, HDF5 drops the last character to make room for a terminator.
    kind = h5py.h5t.C_S1.copy()
    kind.set_size(len(name))
    kind.set_strpad(h5py.h5t.STR_NULLTERM)
    attribute = h5py.h5a.create(group.id, key.encode(), kind, h5py.h5s.create(h5py.h5s.SCALAR))
    attribute.write(np.array(name), mtype=kind)


def _reserve(h5py: Any, root: Any, path: str, spec: TensorSpec, *, ordered: bool) -> int | None:
    """Create a dataset whose room is allocated but not written, and return its offset."""
    try:
        kind = h5py.h5t.py_create(spec.dtype, logical=True)
    except (TypeError, ValueError):
        kind = None
    if kind is None or spec.dtype.hasobject or is_extension(spec.dtype) or kind.dtype != spec.dtype:
        raise unstorable("HDF5", spec)
    *groups, leaf = path.split("/")
    for name in groups:
        root = root[name] if name in root else root.create_group(name, track_order=ordered)
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    plist.set_obj_track_times(False)
    space = h5py.h5s.create_simple(spec.shape)
    root[leaf] = dataset = h5py.Dataset(h5py.h5d.create(root.id, None, kind, space, dcpl=plist))
    offset: int | None = dataset.id.get_offset()
    return offset if spec.nbytes else None


class Hdf5Encoder(Encoder):
    @without_handles()
    def __init__(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> None:
        specs = declared("hdf5", specs)
        h5py = require("h5py", "hdf5", "HDF5")
        if options.layout not in (None, "one"):
            raise ValueError(f'layout must be None or "one", not {quote(options.layout)}')
        for key, value in options.metadata.items():
            if not key or b"\0" in utf8(key):
                raise ValueError(f"{quote(key)} cannot be the name of an HDF5 attribute")
            if b"\0" in utf8(value):
                raise ValueError(f"an HDF5 attribute cannot hold the NUL in metadata {quote(key)}")
        one = options.layout == "one"
        names = _one_names(specs) if one else []
        if not one:
            _check_paths(specs)
        self._file = _SparseFile()
        self._specs = {spec.name: spec for spec in specs}
        self._offsets: dict[str, int] = {}
        with h5py.File(self._file, "w", track_order=not one) as root:
            root.attrs.update(options.metadata)
            if one:
                root.create_group("name")
                root.create_group("value")
            for index, spec in enumerate(specs):
                path = f"value/{index}" if one else spec.name
                if (offset := _reserve(h5py, root, path, spec, ordered=not one)) is not None:
                    self._offsets[spec.name] = offset
                if names:
                    _write_name(h5py, root["name"], str(index), names[index])
                job_checkpoint()
        self.order = (
            sorted(specs, key=lambda s: self._offsets.get(s.name, 0)) if any_order else specs
        )

    def start(self, *, rewritable: bool) -> bytes:
        offsets = [self._offsets[s.name] for s in self.order or () if s.name in self._offsets]
        if not rewritable and any(later < first for first, later in pairwise(offsets)):
            raise io.UnsupportedOperation("HDF5 stores these tensors in another order")
        return b""

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        dtype = self._specs[spec.name].dtype
        if dtype != spec.dtype and dtype.kind not in "iufc":
            raise ValueError(f"tensor {quote(spec.name)} is declared as {dtype}, not {spec.dtype}")
        layout = Layout(dtype, spec.shape, spec.nbytes)
        offset = self._offsets.get(spec.name, position)
        if offset < position:  # HDF5 puts small datasets in gaps
            return Record(b"", layout, back_at=offset)
        return Record(self._file.between(position, offset), layout)

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        return self._file.between(position, self._file.size), []
