"""HDF5. h5py gives the index and decodes what is not contiguous; the engine reads the rest.

h5py has one lock for the whole process, so a call of it never waits for a source. If bytes are
missing it fails, they are fetched, and the call is made again. Each call is kept short for that.

Hard and soft links are followed, and so are virtual datasets within the file. No other file is
opened. A user block of up to 16 MiB is ignored; one that is larger, or begins as JSON or another
format does, needs `format="hdf5"`.

Samsung ONE's layout has datasets `/value/0`, `/value/1` and so on, with their names as attributes
of the group `/name`. Reading gives those names in numeric order. Writing adds `:0` to each name
that has no colon.
"""

import json
import math
import re
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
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
    Layout,
    LibraryCodec,
    LimitError,
    Limits,
    Shape,
    StoredTensor,
    TruncatedError,
    Variable,
    check_tensor_count,
    checked_layout,
    index_of,
    quote,
    require,
    variables,
)
from .._runtime import Cancelled, job_checkpoint
from .base import Format, LibraryFile, Steps
from .hdf5_attributes import Attributes, read_attributes, text_of
from .hdf5_rows import Rows, address_of, filters_of, varying_dtype
from .hdf5_skeleton import Hdf5Encoder, without_handles
from .hdf5_structures import SIGNATURE, CheckedFile, Structures
from .metadata import free_name

T = TypeVar("T")
Slices = tuple[slice, ...]

_MAX_DEPTH = 256
_MAX_LINKS = 16  # as many in a row as HDF5 follows
_METADATA_LIMIT = 100_000_000
_RETRIED_BYTES = 256 << 10
"""A larger read of several chunks is split when bytes are missing, and not made again whole."""
_CHUNKS_PER_CALL = 4096
"""The library takes some kilobytes for each chunk of a read, and cannot be cancelled in one."""
_COUNTING_FILTERS = (5, 6)
"""N-bit and scale-offset, which read as many values as their settings say."""
_EXTERNAL = object()


def _keras_dtype(dataset: Any, name: str) -> DType | None:
    """Keras stores bfloat16 and float8 as opaque bytes, and names the dtype in an attribute."""
    stored = dataset.dtype
    if stored.kind != "V" or stored.names is not None or stored.shape:
        return None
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
    number: int


class _Skipped(NamedTuple):
    """Something that has no values, and what it is."""

    what: str


class _Member(NamedTuple):
    """What a name stands for; as a string, why that is left out."""

    found: _Group | StoredTensor | Rows | _Skipped | str
    attributes: Attributes | None = None


class _Contents:
    """What a walk of the file has found. `room` is for the text of its attributes."""

    def __init__(self, room: int) -> None:
        self.tensors: list[StoredTensor] = []
        self.offsets: dict[str, tuple[StoredTensor, Rows]] = {}
        self.left_out: dict[str, str] = {}
        self.skipped: list[str] = []
        self._reshaped: list[tuple[str, str]] = []
        self._attributes: dict[str, dict[str, str]] = {}
        self._room = room
        self._marks_lost = False

    def add_attributes(self, name: str, attributes: Attributes) -> None:
        whose = quote(name or "/")
        for key, why in attributes.skipped.items():
            what = f"the attribute {quote(key)}" if key else "the list of attributes"
            self.skipped.append(f"{what} of {whose}, which {why}")
            self._marks_lost |= not name and (not key or key.startswith("asyncio_tensors."))
        nbytes = sum(len(name) + len(key) + len(text) for key, text in attributes.texts.items())
        if name and nbytes > self._room:
            self.skipped.append(f"the attributes of {whose}, which are past max_header_bytes")
        elif nbytes:
            self._room -= nbytes
            self._attributes.setdefault(name, {}).update(attributes.texts)
            if name or attributes.encoded:
                self._reshaped.append((name, f"the attributes of {whose}"))

    def _name_as_one_does(self) -> None:
        """Samsung ONE numbers its tensors under /value, and names them in attributes of /name."""
        keys = [stored.name.removeprefix("value/") for stored in self.tensors]
        numbered = all(key.isascii() and key.isdigit() and len(key) < 19 for key in keys)
        if self.offsets or not numbered or not all("/" in each.name for each in self.tensors):
            return
        ordered = sorted(zip(keys, self.tensors, strict=True), key=lambda pair: int(pair[0]))
        names = self._attributes.get("name", {})
        if len({names[key] for key in keys if key in names}) == len(set(keys)) == len(keys):
            self.tensors = [stored._replace(name=names.pop(key)) for key, stored in ordered]
        else:
            self.tensors = [stored for _, stored in ordered]

    def index(self, end: int) -> Index:
        self._name_as_one_does()
        metadata = self._attributes.pop("", {})
        for name, texts in self._attributes.items():
            for key, text in texts.items():
                metadata[free_name(f"{name}@{key}", metadata)] = text
            job_checkpoint()
        tensors, names = [], {*self.left_out, *(each.name for each in self.tensors)}
        marked = variables(metadata)
        for stored in self.tensors:
            name = stored.name
            if self._marks_lost and f"{name}.offsets" in names and name not in marked:
                why = "has offsets, but the attribute that tells text from numbers is damaged"
                stored = stored._replace(error=why)
            tensors.append(stored)
            if name in self.offsets:
                offsets, rows = self.offsets[name]
                what = "strings" if rows.text else "rows"
                self._reshaped.append((name, f"the {what} of {quote(name)}"))
                how = Variable(free_name(f"{name}.offsets", names), rows.text)
                names.add(how.offsets)
                tensors.append(offsets._replace(name=how.offsets))
                metadata[how.key(name)] = how.offsets
                if rows.text and len(rows.shape) != 1:
                    metadata[f"asyncio_tensors.shape.{name}"] = json.dumps(rows.shape)
            job_checkpoint()
        index = index_of(
            Hdf5.name, tensors, end, metadata=metadata, left_out=self.left_out, skipped=self.skipped
        )
        return replace(index, reshaped=self._reshaped)


class _File:
    def __init__(self, file: LibraryFile, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._structures = Structures(file, size - start)
        self._checked = CheckedFile(file, self._structures)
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
        except (LimitError, TruncatedError, MemoryError, Cancelled):
            raise
        except Exception as error:  # h5py has no error class of its own
            kind = TruncatedError if "truncated" in str(error) else FormatError
            raise kind(f"{what} {self._damage(error)}") from None

    def _damage(self, error: Exception) -> str:
        """Why a part of the file cannot be read. Raises if the file is not to blame."""
        if self._file.failure is not None:
            raise self._file.failure from None
        if isinstance(error, Cancelled):
            raise error
        why = (
            str(error)
            if isinstance(error, FormatError)
            else f"h5py says {quote(str(error) or error, 300)}"
        )
        return f"cannot be read: {why}"

    def _follow(self, member: Any, path: str | bytes) -> Any:
        """What a path leads to, or None. HDF5 would follow an external link back to this file."""
        raw = path if isinstance(path, bytes) else path.encode("utf-8", "surrogateescape")
        h5py, parts, links = self._h5py, deque(raw.split(b"/")), 0
        while parts:
            if (part := parts.popleft()) in (b"", b"."):
                continue
            if not isinstance(member, h5py.Group) or not member.id.links.exists(part):
                return None
            link = member.id.links.get_info(part)
            if (kind := link.type) == h5py.h5l.TYPE_HARD:
                self._structures.check_object(link.u)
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
        return _Group(handle, address_of(self._h5py, handle))

    def _subgroup(self, group: _Group, key: str | bytes) -> _Group | None:
        try:
            member = self._follow(group.handle, key)
        except Exception as error:
            self._damage(error)
            return None
        return self._group(member) if isinstance(member, self._h5py.Group) else None

    def _reach(self, group: _Group, known: dict[int, int], depth: int = 0) -> Steps[int]:
        """No more than the names under a group. Each group is listed once, however often linked."""
        if group.number not in known and depth < _MAX_DEPTH:
            known[group.number] = count = 0
            for key in (yield from self._step(list[str | bytes], group.handle)):
                inner = yield from self._step(self._subgroup, group, key)
                count += 1 + ((yield from self._reach(inner, known, depth + 1)) if inner else 0)
            known[group.number] = count
        return known.get(group.number, 0)

    def _attributes(self, handle: Any) -> Attributes:
        return read_attributes(self._h5py, self._structures, handle, self._damage)

    def _dataset(
        self, name: str, dataset: Any, attributes: Attributes
    ) -> StoredTensor | Rows | _Skipped | str:
        if dataset.shape is None:
            return _Skipped("a dataset with neither a shape nor values")
        try:
            varying = varying_dtype(self._h5py, dataset.id.get_type())
            if varying is None and dataset.dtype.hasobject:
                return "holds references, or values of varying length inside others"
            attributes.add_labels("enum", dataset.dtype)
        except (TypeError, ValueError):
            return "has a type that NumPy lacks"
        if varying is None:
            if (named := _keras_dtype(dataset, attributes.texts.get("dtype", ""))) is not None:
                del attributes.texts["dtype"]
            return self._stored(name, dataset, named)
        if not isinstance(varying, str) and len(dataset.shape) > 1:
            return "has rows of varying length along more than one axis"
        reopen = partial(self._reopen, dataset.ref)
        return Rows(self._h5py, self._structures, self._step, reopen, varying)

    def _reopen(self, reference: Any) -> Any:
        return self._root[reference]

    def _unreadable(self, name: str, error: Exception) -> StoredTensor:
        return StoredTensor.at(name, NOTHING, self._start, self._damage(error))

    def _member(self, group: _Group, key: str | bytes, name: str) -> _Member:
        try:
            member = self._follow(group.handle, key)
            if member is None:
                return _Member(_Skipped("a link that leads nowhere"))
            if member is _EXTERNAL:
                return _Member("is a link to another file, which is never opened")
            attributes = self._attributes(member)
            if isinstance(member, self._h5py.Group):
                return _Member(self._group(member), attributes)
            if isinstance(member, self._h5py.Dataset):
                return _Member(self._dataset(name, member, attributes), attributes)
            return _Member(_Skipped("a named type"), attributes)
        except TruncatedError:
            raise
        except Exception as error:
            return _Member(self._unreadable(name, error))

    def _through_library(
        self,
        name: str,
        layout: Layout,
        steps: Callable[[Slices], Steps[HostArray]],
        rows: int = 1,
        checked: bool = False,
    ) -> StoredTensor:
        """A tensor that is read on the library's thread. The last two are as in `LibraryCodec`."""

        def read(slices: Slices) -> Awaitable[HostArray]:
            return self._file.run(self._blamed(f"tensor {quote(name)}", steps(slices)))

        codec = LibraryCodec(read, rows, checked) if layout.nbytes else None
        return StoredTensor(name, layout, Blob(self._start, 0, codec))

    def _add_rows(self, contents: _Contents, name: str, rows: Rows) -> Steps[None]:
        def stored(dtype: DType, count: int, read: Callable[..., Steps[HostArray]]) -> StoredTensor:
            def steps(slices: Slices) -> Steps[HostArray]:
                values = yield from read(slices[0].start, slices[0].stop)
                return values[(slice(None, None, slices[0].step), *slices[1:])]

            return self._through_library(
                name, checked_layout(dtype.base, (count, *dtype.shape)), steps
            )

        try:
            yield from rows.count_values()
            contents.tensors.append(stored(rows.dtype, rows.total, rows.values))
        except Exception as error:
            contents.tensors.append(self._unreadable(name, error))
        else:
            contents.offsets[name] = stored(np.dtype("i8"), rows.count + 1, rows.offsets), rows

    def _walk(self, limits: Limits, contents: _Contents) -> Steps[None]:
        """Every dataset under every name, without leaving the file or going round in circles."""
        root = yield from self._step(self._group, self._root)
        contents.add_attributes("", (yield from self._step(self._attributes, self._root)))
        path = [("", root, iter((yield from self._step(list[str | bytes], self._root))))]
        seen: set[int] | None = set()
        count = 0
        while path:
            prefix, group, keys = path[-1]
            if (key := next(keys, None)) is None:
                path.pop()
                continue
            count += 1
            check_tensor_count(limits, count // 2)  # groups count too: links can multiply them
            name = prefix + text_of(key)
            found, attributes = yield from self._step(self._member, group, key, name)
            if isinstance(found, _Group) and any(found.number == up.number for _, up, _ in path):
                continue
            if attributes is not None:
                contents.add_attributes(name, attributes)
            if isinstance(found, str):
                contents.left_out[name] = found
            elif isinstance(found, _Skipped):
                contents.skipped.append(f"{quote(name)}, {found.what}")
            elif isinstance(found, StoredTensor):
                contents.tensors.append(found)
            elif isinstance(found, Rows):
                yield from self._add_rows(contents, name, found)
            else:
                if len(path) > _MAX_DEPTH:
                    raise FormatError(f"groups are nested more than {_MAX_DEPTH} deep")
                if seen is not None and found.number in seen:  # a few links give countless names
                    check_tensor_count(limits, (yield from self._reach(root, {})) // 2)
                    seen = None
                elif seen is not None:
                    seen.add(found.number)
                inner = yield from self._step(list[str | bytes], found.handle)
                if not inner and not (attributes and attributes.texts):
                    contents.skipped.append(f"{quote(name)}, an empty group")
                path.append((name + "/", found, iter(inner)))
            check_tensor_count(limits, len(contents.tensors))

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
        chunks = dataset.chunks or ()
        for code, _, values, _ in filters_of(dataset.id.get_create_plist()) if chunks else ():
            if code in _COUNTING_FILTERS and values[2:3] != (math.prod(chunks),):
                raise FormatError(f"the settings of its filter {code} are damaged")
        reference, rank = dataset.ref, len(dataset.shape)

        def steps(slices: Slices) -> Steps[HostArray]:
            picks = [range(each.start, each.stop, each.step) for each in slices[:rank]]
            values = yield from self._values(reference, picks, chunks, layout.dtype.itemsize)
            inner: Any = (..., *slices[rank:])  # the axes of an array dtype
            return np.asarray(values[inner]).view(layout.dtype)

        return self._through_library(
            name, layout, steps, chunks[0] if chunks else 1, dataset.fletcher32
        )

    def _missing_filter(self, dataset: Any) -> int | None:
        codes = (code for code, *_ in filters_of(dataset.id.get_create_plist()))
        return next((code for code in codes if not self._h5py.h5z.filter_avail(code)), None)

    def _decode(self, reference: Any, picks: Sequence[range]) -> HostArray:
        dataset = self._root[reference]
        slices = tuple(slice(pick.start, pick[-1] + 1, pick.step) for pick in picks)
        try:
            self._checked.checks_heaps = False
            return np.asarray(dataset[slices or ...], dataset.dtype.base)
        except OSError:
            if self._file.failure is not None or (code := self._missing_filter(dataset)) is None:
                raise
        finally:
            self._checked.checks_heaps = True
        raise FormatError(  # with h5py's error as its context, this would keep handles alive
            f"it needs the HDF5 filter {code}, which is not installed; the package "
            "hdf5plugin has the common ones, for import or for HDF5_PLUGIN_PATH"
        )

    def _values(
        self, reference: Any, picks: Sequence[range], chunked: Shape, itemsize: int
    ) -> Steps[HostArray]:
        chunks = chunked or (1,) * len(picks)
        covered = math.prod(
            max(pick[-1] + 1 - pick[0], chunk) for pick, chunk in zip(picks, chunks, strict=True)
        )
        many = chunked and covered > _CHUNKS_PER_CALL * math.prod(chunks)
        small = covered * itemsize <= _RETRIED_BYTES and not many
        if small or (halves := _halves(picks, chunks)) is None:
            return (yield from self._step(self._decode, reference, picks))
        if whole := not many and self._attempt(self._decode, reference, picks):
            return whole[0]
        self._file.missing = None
        axis, parts = halves[0], []
        for half in halves[1:]:
            own = [*picks[:axis], half, *picks[axis + 1 :]]
            parts.append((yield from self._values(reference, own, chunked, itemsize)))
        return np.concatenate(parts, axis, dtype=parts[0].dtype)

    def _open(self) -> None:
        self.close()
        self._structures.find_superblock()
        opened = self._h5py.File(self._checked, "r")
        self._close = weakref.finalize(self, opened.close)  # at exit too
        self._root = opened["/"]  # an older h5py lists a file by name, and a group as it was made

    def _index(self, limits: Limits) -> Steps[Index]:
        room = limits.max_header_bytes
        contents = _Contents(_METADATA_LIMIT if room is None else room)
        yield from self._step(self._open)
        yield from self._walk(limits, contents)
        return contents.index(self._size)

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
    signature = re.compile(re.escape(SIGNATURE) + rb"|MATLAB 7\.3")
    encoder = Hdf5Encoder
    library = _File
