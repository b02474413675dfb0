"""HDF5. h5py gives the index and decodes what is not contiguous; the engine reads the rest."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._core import (
    NOTHING,
    Blob,
    FormatError,
    HostArray,
    Index,
    LibraryCodec,
    Limits,
    StoredTensor,
    TensorIOError,
    TensorSpec,
    TruncatedError,
    check_tensor_count,
    checked_layout,
    index_of,
    quote,
    require,
    yield_gil,
)
from .base import Encoder, Format, Library, WriteOptions
from .hdf5_skeleton import Hdf5Encoder, without_handles

T = TypeVar("T")

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_DEPTH = 256
_STRING_CLASS = 3  # H5T_STRING


def _text(value: object) -> str | None:
    """Bytes that are not UTF-8 become escapes, so that two names never turn into one."""
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogateescape")
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else None


def _strings(attributes: Any) -> dict[str, str]:
    strings = {}
    for key in attributes:
        found = attributes.get_id(key)
        # HDF5 can crash on reading other values of variable length, if they are damaged.
        if found.shape == () and found.get_type().get_class() == _STRING_CLASS:
            text = _text(attributes[key])
            if text is not None:
                strings[_text(key) or ""] = text
    return strings


def _close(file: Any, root: Any) -> None:
    file.stop()
    root.close()


class _File:
    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._root: Any = None
        self._offsets: set[int] = set()
        self._skipped: list[str] = []

    def _blamed(self, what: str, call: Callable[..., T], *args: object) -> T:
        try:
            return without_handles(call, *args)
        except Exception as error:  # h5py has no error class of its own
            if isinstance(error, (TensorIOError, MemoryError)):
                raise
            if self._file.failure is not None:
                raise self._file.failure from None
            kind = TruncatedError if "truncated" in str(error) else FormatError
            raise kind(f"h5py cannot read {what}: {quote(str(error), 300)}") from None

    def _reach(self, group: Any, known: dict[Any, int], depth: int = 0) -> int:
        """No more than the names under a group. Each group is listed once, however often linked."""
        if group.id not in known and depth < _MAX_DEPTH:
            known[group.id] = count = 0
            for key in group:
                count += 1
                link = group.id.links.get_info(key if isinstance(key, bytes) else key.encode()).type
                if link in (self._h5py.h5l.TYPE_HARD, self._h5py.h5l.TYPE_SOFT):
                    with suppress(KeyError, RuntimeError):
                        if isinstance(member := group[key], self._h5py.Group):
                            count += self._reach(member, known, depth + 1)
            known[group.id] = count
        return known.get(group.id, 0)

    def _datasets(self, limits: Limits) -> Iterator[tuple[str, Any]]:
        """Every dataset under every name, without leaving the file or going round in circles.

        An object that cannot be opened is given as the reason why.
        """
        h5py, count = self._h5py, 0
        path = [("", self._root, iter(self._root))]
        seen: set[int] | None = set()
        while path:
            prefix, group, keys = path[-1]
            key = next(keys, None)
            if key is None:
                path.pop()
                continue
            count += 1
            check_tensor_count(limits, count // 2)  # groups count too: links can multiply them
            yield_gil()
            raw = key if isinstance(key, bytes) else key.encode()
            link, name = group.id.links.get_info(raw).type, prefix + (_text(key) or "")
            if link not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
                self._skipped.append(f"the external link {quote(name)}")
                continue
            try:
                member = group[key]
            except (KeyError, RuntimeError) as error:
                if self._file.failure is not None:
                    raise
                if link == h5py.h5l.TYPE_HARD:  # a soft link may lead nowhere
                    yield name, str(error)
                continue
            if name != "name" and member != self._root and len(member.attrs):  # /name is ONE's
                self._skipped.append(f"the attributes of {quote(name)}")
            if isinstance(member, h5py.Dataset):
                yield name, member
            elif isinstance(member, h5py.Group) and all(member != above for _, above, _ in path):
                if len(path) > _MAX_DEPTH:
                    raise FormatError(f"groups are nested more than {_MAX_DEPTH} deep")
                if (
                    seen is not None and hash(member) in seen
                ):  # a few links can give countless names
                    check_tensor_count(limits, self._reach(self._root, {}) // 2)
                    seen = None
                elif seen is not None:
                    seen.add(hash(member))
                path.append((name + "/", member, iter(member)))

    def _stored(self, name: str, dataset: Any) -> StoredTensor | None:
        if isinstance(dataset, str):
            why = f"cannot be read: {quote(dataset, 300)}"
            return StoredTensor.at(name, NOTHING, self._start, why)
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError):
            return None
        if dataset.shape is None or dtype.hasobject:  # no values, or strings of any length
            return None
        layout = checked_layout(dtype.base, dataset.shape + dtype.shape)
        if dataset.is_virtual or dataset.external:
            why = "keeps its values in other files, which are never opened"
            return StoredTensor.at(name, layout, self._start, why)
        offset = dataset.id.get_offset()
        if (
            offset is not None
            and offset not in self._offsets
            and dataset.id.get_storage_size() == layout.nbytes
            and dataset.id.get_type() == self._h5py.h5t.py_create(dtype, logical=True)
        ):
            self._offsets.add(offset)
            if self._start + offset + layout.nbytes > self._size:
                raise TruncatedError(f"the values of {quote(name)} lie past the end of the file")
            return StoredTensor.at(name, layout, self._start + offset)
        read = partial(self._blamed, f"tensor {quote(name)}", self._read, dataset.ref)
        codec = LibraryCodec(read, dataset.chunks[0] if dataset.chunks else 1, dataset.fletcher32)
        return StoredTensor(name, layout, Blob(self._start, 0, codec if layout.nbytes else None))

    def _missing_filter(self, dataset: Any) -> int | None:
        settings = dataset.id.get_create_plist()
        codes = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
        missing: list[int] = [code for code in codes if not self._h5py.h5z.filter_avail(code)]
        return missing[0] if missing else None

    def _read(self, reference: Any, slices: tuple[slice, ...]) -> HostArray:
        dataset = self._root[reference]
        rank = len(dataset.shape)
        try:
            values = np.asarray(dataset[slices[:rank] or ...], dataset.dtype.base)
        except OSError:
            if self._file.failure is not None or (code := self._missing_filter(dataset)) is None:
                raise
        else:
            inner: Any = (..., *slices[rank:])  # the axes of an array dtype
            return np.asarray(values[inner])
        raise OSError(  # with h5py's error as its context, this would keep handles alive
            f"it needs the HDF5 filter {code}, which is not installed; the package "
            "hdf5plugin has the common ones, for import or for HDF5_PLUGIN_PATH"
        )

    def _with_names(self, tensors: list[StoredTensor]) -> list[StoredTensor]:
        """Samsung ONE numbers its tensors under /value, and names them in attributes of /name."""
        keys = [stored.name.removeprefix("value/") for stored in tensors]
        numbered = all(key.isascii() and key.isdigit() and len(key) < 19 for key in keys)
        if not numbered or not all(stored.name.startswith("value/") for stored in tensors):
            return tensors
        ordered = sorted(zip(keys, tensors, strict=True), key=lambda pair: int(pair[0]))
        names = _strings(self._root["name"].attrs) if "name" in self._root else {}
        if len({names[key] for key in keys if key in names}) == len(keys):
            return [stored._replace(name=names[key]) for key, stored in ordered]
        return [stored for _, stored in ordered]

    def _index(self, limits: Limits) -> Index:
        opened = self._h5py.File(self._file, "r")
        self._close = weakref.finalize(self, _close, self._file, opened)  # at exit too
        self._root = opened["/"]  # an older h5py lists a file by name, and a group as it was made
        tensors = []
        for name, dataset in self._datasets(limits):
            if (stored := self._stored(name, dataset)) is None:
                self._skipped.append(f"dataset {quote(name)}")
            else:
                tensors.append(stored)
                check_tensor_count(limits, len(tensors))
        tensors, metadata = self._with_names(tensors), _strings(self._root.attrs)
        others = (key for key in map(_text, self._root.attrs) if key not in metadata)
        self._skipped += (f"attribute {quote(key)}" for key in others)
        return index_of(Hdf5.name, tensors, self._size, metadata=metadata, skipped=self._skipped)

    def index(self, limits: Limits) -> Index:
        self._h5py = require("h5py", "hdf5", "HDF5")
        return self._blamed("the file", self._index, limits)

    def close(self) -> None:
        if self._root is not None:
            self._root = None  # the handle must be dropped on this thread
            self._close()


class Hdf5(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".hdf")
    needs_seeking = has_library = needs_specs = True
    options = ("metadata", "layout")
    later_starts = tuple(512 << step for step in range(16))  # up to 16 MiB

    def recognises(self, head: bytes) -> bool:
        return head.startswith((SIGNATURE, b"MATLAB 7.3"))

    def library(self, file: Any, start: int, size: int) -> Library:
        return _File(file, start, size)

    def encoder(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> Encoder:
        make = partial(Hdf5Encoder, any_order=any_order)
        return without_handles(make, self.declared(specs), options)
