"""HDF5. h5py gives the index and decodes what is not contiguous; the engine reads the rest.

h5py has one lock for the whole process, so a call of it never waits for a source. If bytes are
missing it fails, they are fetched, and the call is made again. Each call is kept short for that.
"""

import math
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from .._core import (
    NOTHING,
    Blob,
    DType,
    FormatError,
    HostArray,
    Index,
    LibraryCodec,
    Limits,
    Shape,
    StoredTensor,
    TensorIOError,
    TensorSpec,
    TruncatedError,
    check_tensor_count,
    checked_layout,
    index_of,
    quote,
    require,
)
from .._runtime import Cancelled, job_checkpoint
from .base import Encoder, Format, Library, LibraryFile, Steps, WriteOptions
from .hdf5_skeleton import Hdf5Encoder, without_handles

T = TypeVar("T")

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_DEPTH = 256
_MAX_LINKS = 16  # as many in a row as HDF5 follows
_STRING_CLASS = 3  # H5T_STRING
_RETRIED_BYTES = 256 << 10
"""A larger read of several chunks is split when bytes are missing, and not made again whole."""
_EXTERNAL = object()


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


def _keys(group: Any) -> list[str | bytes]:
    return list(group)


def _keras_dtype(dataset: Any) -> DType | None:
    """Keras stores bfloat16 and float8 as opaque bytes, and names the dtype in an attribute."""
    stored = dataset.dtype
    if stored.kind != "V" or stored.names is not None or stored.shape:
        return None
    name = _strings(dataset.attrs).get("dtype", "")
    kind = getattr(ml_dtypes, name, None) if name.startswith(("bfloat", "float8")) else None
    return np.dtype(kind) if kind and np.dtype(kind).itemsize == stored.itemsize else None


def _halves(picks: Sequence[range], chunks: Shape) -> tuple[int, range, range] | None:
    """The first axis that spans several chunks, cut between two of them."""
    for axis, (pick, chunk) in enumerate(zip(picks, chunks, strict=True)):
        if (first := pick[0] // chunk) < (last := pick[-1] // chunk):
            count = len(range(pick.start, (first + last + 1) // 2 * chunk, pick.step))
            return axis, pick[:count], pick[count:]
    return None


class _Group(NamedTuple):
    handle: Any
    number: object


class _Member(NamedTuple):
    """What a name stands for: a group, a tensor, why it is left out, or nothing."""

    found: _Group | StoredTensor | str | None
    has_attributes: bool = False


class _File:
    def __init__(self, file: LibraryFile, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._root: Any = None
        self._close: Callable[[], object] = bool
        self._offsets: set[int] = set()

    def _attempt(self, call: Callable[..., T], *args: object) -> list[T]:
        """The result, or none if bytes were missing. HDF5 hides some failed reads."""
        job_checkpoint()
        try:
            result = call(*args)
        except Exception:
            if self._file.missing is None:
                raise
        if self._file.missing is not None:
            return []
        self._file.release()
        return [result]

    def _step(self, call: Callable[..., T], *args: object) -> Steps[T]:
        while not (result := self._attempt(call, *args)):
            yield
        return result[0]

    def _blamed(self, what: str, steps: Steps[T]) -> Steps[T]:
        try:
            with without_handles():
                return (yield from steps)
        except (TensorIOError, MemoryError, Cancelled):
            raise
        except Exception as error:  # h5py has no error class of its own
            if self._file.failure is not None:
                raise self._file.failure from None
            kind = TruncatedError if "truncated" in str(error) else FormatError
            raise kind(f"h5py cannot read {what}: {quote(str(error), 300)}") from None

    def _follow(self, member: Any, path: str | bytes) -> Any:
        """What a path leads to, or None. HDF5 would follow an external link back to this file."""
        raw = path if isinstance(path, bytes) else path.encode("utf-8", "surrogateescape")
        h5py, parts, links = self._h5py, deque(raw.split(b"/")), 0
        while parts:
            if (part := parts.popleft()) in (b"", b"."):
                continue
            if not isinstance(member, h5py.Group) or not member.id.links.exists(part):
                return None
            kind = member.id.links.get_info(part).type
            if kind == h5py.h5l.TYPE_HARD:
                member = member[part]
                continue
            if kind != h5py.h5l.TYPE_SOFT:
                return _EXTERNAL
            if (links := links + 1) > _MAX_LINKS:
                return None
            target = member.id.links.get_val(part)
            parts.extendleft(reversed(target.split(b"/")))
            member = self._root if target.startswith(b"/") else member
        return member

    def _group(self, handle: Any) -> _Group:
        return _Group(handle, self._h5py.h5g.get_objinfo(handle.id).objno)

    def _subgroup(self, group: _Group, key: str | bytes) -> _Group | None:
        try:
            member = self._follow(group.handle, key)
        except (KeyError, RuntimeError):
            return None
        return self._group(member) if isinstance(member, self._h5py.Group) else None

    def _reach(self, group: _Group, known: dict[object, int], depth: int = 0) -> Steps[int]:
        """No more than the names under a group. Each group is listed once, however often linked."""
        if group.number not in known and depth < _MAX_DEPTH:
            known[group.number] = count = 0
            for key in (yield from self._step(_keys, group.handle)):
                inner = yield from self._step(self._subgroup, group, key)
                count += 1 + ((yield from self._reach(inner, known, depth + 1)) if inner else 0)
            known[group.number] = count
        return known.get(group.number, 0)

    def _member(self, group: _Group, key: str | bytes, name: str) -> _Member:
        try:
            member = self._follow(group.handle, key)
        except (KeyError, RuntimeError) as error:
            if self._file.failure is not None:
                raise
            why = f"cannot be read: {quote(str(error), 300)}"
            return _Member(StoredTensor.at(name, NOTHING, self._start, why))
        if member is None:
            return _Member(None)
        if member is _EXTERNAL:
            return _Member("is a link to another file, which is never opened")
        count = len(member.attrs)
        if isinstance(member, self._h5py.Group):
            return _Member(self._group(member), count > 0)
        if not isinstance(member, self._h5py.Dataset):
            return _Member(None, count > 0)
        try:
            if member.dtype.hasobject:
                return _Member("holds values of varying length or references", count > 0)
        except (TypeError, ValueError):
            return _Member("has a type that NumPy lacks", count > 0)
        if member.shape is None:
            return _Member("has neither a shape nor values", count > 0)
        named = _keras_dtype(member)
        return _Member(self._stored(name, member, named), count > (named is not None))

    def _walk(
        self, limits: Limits, left_out: dict[str, str], skipped: list[str]
    ) -> Steps[list[StoredTensor]]:
        """Every dataset under every name, without leaving the file or going round in circles."""
        root = yield from self._step(self._group, self._root)
        path = [("", root, iter((yield from self._step(_keys, self._root))))]
        seen: set[object] | None = set()
        tensors: list[StoredTensor] = []
        count = 0
        while path:
            prefix, group, keys = path[-1]
            if (key := next(keys, None)) is None:
                path.pop()
                continue
            count += 1
            check_tensor_count(limits, count // 2)  # groups count too: links can multiply them
            name = prefix + (_text(key) or "")
            found, has_attributes = yield from self._step(self._member, group, key, name)
            is_root = isinstance(found, _Group) and found.number == root.number
            if has_attributes and name != "name" and not is_root:  # /name is ONE's
                skipped.append(f"the attributes of {quote(name)}")
            if isinstance(found, str):
                left_out[name] = found
            elif isinstance(found, StoredTensor):
                tensors.append(found)
                check_tensor_count(limits, len(tensors))
            elif found is not None and all(found.number != above.number for _, above, _ in path):
                if len(path) > _MAX_DEPTH:
                    raise FormatError(f"groups are nested more than {_MAX_DEPTH} deep")
                if seen is not None and found.number in seen:  # a few links give countless names
                    check_tensor_count(limits, (yield from self._reach(root, {})) // 2)
                    seen = None
                elif seen is not None:
                    seen.add(found.number)
                path.append((name + "/", found, iter((yield from self._step(_keys, found.handle)))))
        return tensors

    def _why_elsewhere(self, dataset: Any) -> str | None:
        """Why its values are not all in this file, through any virtual datasets; or None."""
        elsewhere, level = "keeps its values in other files, which are never opened", [dataset]
        for _ in range(_MAX_LINKS):
            sources = {
                (source.file_name, source.dset_name)
                for each in level
                if each.is_virtual
                for source in each.virtual_sources()
            }
            if any(each.external for each in level) or any(file != "." for file, _ in sources):
                return elsewhere
            if any("%" in name for _, name in sources):
                return "is a virtual dataset over a pattern of names, which is not followed"
            members = [self._follow(self._root, name) for _, name in sources]
            if any(member is _EXTERNAL for member in members):
                return elsewhere
            if not (level := [each for each in members if isinstance(each, self._h5py.Dataset)]):
                return None
        return "is a virtual dataset whose sources go round in a circle"

    def _stored(self, name: str, dataset: Any, named: DType | None) -> StoredTensor:
        dtype = dataset.dtype
        layout = checked_layout(named or dtype.base, dataset.shape + dtype.shape)
        if why := self._why_elsewhere(dataset):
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
        chunks = dataset.chunks or (1,) * len(dataset.shape)
        read = partial(self._read, name, dataset.ref, layout.dtype, chunks)
        codec = LibraryCodec(read, chunks[0] if chunks else 1, dataset.fletcher32)
        return StoredTensor(name, layout, Blob(self._start, 0, codec if layout.nbytes else None))

    def _missing_filter(self, dataset: Any) -> int | None:
        settings = dataset.id.get_create_plist()
        codes = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
        missing: list[int] = [code for code in codes if not self._h5py.h5z.filter_avail(code)]
        return missing[0] if missing else None

    def _decode(self, reference: Any, picks: Sequence[range]) -> HostArray:
        dataset = self._root[reference]
        slices = tuple(slice(pick.start, pick[-1] + 1, pick.step) for pick in picks)
        try:
            return np.asarray(dataset[slices or ...], dataset.dtype.base)
        except OSError:
            if self._file.failure is not None or (code := self._missing_filter(dataset)) is None:
                raise
        raise OSError(  # with h5py's error as its context, this would keep handles alive
            f"it needs the HDF5 filter {code}, which is not installed; the package "
            "hdf5plugin has the common ones, for import or for HDF5_PLUGIN_PATH"
        )

    def _values(
        self, reference: Any, picks: Sequence[range], chunks: Shape, itemsize: int
    ) -> Steps[HostArray]:
        covered = math.prod(
            max(pick[-1] + 1 - pick[0], chunk) for pick, chunk in zip(picks, chunks, strict=True)
        )
        if covered * itemsize <= _RETRIED_BYTES or (halves := _halves(picks, chunks)) is None:
            return (yield from self._step(self._decode, reference, picks))
        if whole := self._attempt(self._decode, reference, picks):
            return whole[0]
        self._file.missing = None
        axis, parts = halves[0], []
        for half in halves[1:]:
            own = [*picks[:axis], half, *picks[axis + 1 :]]
            parts.append((yield from self._values(reference, own, chunks, itemsize)))
        return np.concatenate(parts, axis, dtype=parts[0].dtype)

    def _read(
        self, name: str, reference: Any, dtype: DType, chunks: Shape, slices: tuple[slice, ...]
    ) -> Awaitable[HostArray]:
        def steps() -> Steps[HostArray]:
            picks = [range(each.start, each.stop, each.step) for each in slices[: len(chunks)]]
            values = yield from self._values(reference, picks, chunks, dtype.itemsize)
            inner: Any = (..., *slices[len(chunks) :])  # the axes of an array dtype
            return np.asarray(values[inner]).view(dtype)

        return self._file.run(self._blamed(f"tensor {quote(name)}", steps()))

    def _with_names(self, tensors: list[StoredTensor]) -> list[StoredTensor]:
        """Samsung ONE numbers its tensors under /value, and names them in attributes of /name."""
        keys = [stored.name.removeprefix("value/") for stored in tensors]
        numbered = all(key.isascii() and key.isdigit() and len(key) < 19 for key in keys)
        if not numbered or not all(stored.name.startswith("value/") for stored in tensors):
            return tensors
        ordered = sorted(zip(keys, tensors, strict=True), key=lambda pair: int(pair[0]))
        group = self._follow(self._root, "name")
        names = {} if group is None or group is _EXTERNAL else _strings(group.attrs)
        if len({names[key] for key in keys if key in names}) == len(keys):
            return [stored._replace(name=names[key]) for key, stored in ordered]
        return [stored for _, stored in ordered]

    def _open(self) -> None:
        self.close()
        opened = self._h5py.File(self._file, "r")
        self._close = weakref.finalize(self, opened.close)  # at exit too
        self._root = opened["/"]  # an older h5py lists a file by name, and a group as it was made

    def _index(self, limits: Limits) -> Steps[Index]:
        left_out: dict[str, str] = {}
        skipped: list[str] = []
        yield from self._step(self._open)
        tensors = yield from self._walk(limits, left_out, skipped)
        tensors = yield from self._step(self._with_names, tensors)
        metadata = yield from self._step(lambda: _strings(self._root.attrs))
        keys = yield from self._step(lambda: [_text(key) for key in self._root.attrs])
        skipped += (f"attribute {quote(key)}" for key in keys if key not in metadata)
        return index_of(
            Hdf5.name, tensors, self._size, metadata=metadata, left_out=left_out, skipped=skipped
        )

    def index(self, limits: Limits) -> Steps[Index]:
        self._h5py = require("h5py", "hdf5", "HDF5")
        return (yield from self._blamed("the file", self._index(limits)))

    def close(self) -> None:
        self._root = None
        self._close()


class Hdf5(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".hdf")
    needs_seeking = has_library = needs_specs = True
    options = ("metadata", "layout")
    later_starts = tuple(512 << step for step in range(16))  # up to 16 MiB

    def recognises(self, head: bytes) -> bool:
        return head.startswith((SIGNATURE, b"MATLAB 7.3"))

    def library(self, file: LibraryFile, start: int, size: int) -> Library:
        return _File(file, start, size)

    def encoder(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> Encoder:
        with without_handles():
            return Hdf5Encoder(self.declared(specs), options, any_order=any_order)
