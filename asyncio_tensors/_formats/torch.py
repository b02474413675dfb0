"""What `torch.save` writes: a pickle that describes tensors as views of storages, and those.

Since torch 1.6 they are members of a zip archive. Before, they followed five pickles.
"""

import sys
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    NOTHING,
    Blob,
    Checksum,
    ChecksumError,
    Compressed,
    DType,
    FormatError,
    Index,
    Layout,
    LimitError,
    Limits,
    Packed,
    StoredTensor,
    TruncatedError,
    advising,
    c_strides,
    check_header_bytes,
    check_tensor_count,
    checked_layout,
    index_of,
    prefixed,
    quote,
    yield_gil,
)
from .base import Parser, Want
from .pickles import Global, Node, Persistent, Unpickled, read_pickle
from .zips import LOCAL, Member, Opening, ZipFormat

_PICKLE_LIMIT = 256 << 20
_FIRST_WINDOW = 128 << 10
_READS_PER_STEP = 1024
_MAX_DEPTH = 100
_EXPANSION, _FREE_BYTES = 64, 1 << 30
"""Views may add up to this many times their storages, and this much more."""

_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_STARTS = (
    (b"L%d" % _MAGIC)[:10],
    *(b"\x80%c\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20" % protocol for protocol in (2, 3)),
    *(b"\x80%c\x95\x0d\0\0\0\0\0\0" % protocol for protocol in (4, 5)),
)
_STORAGES = {
    "Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bfloat16", "Long": "i8", "Int": "i4",
    "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?", "ComplexDouble": "c16",
    "ComplexFloat": "c8", "Untyped": "u1", "QInt32": "i4", "QInt8": "i1", "QUInt8": "u1",
    "QUInt4x2": "u1", "QUInt2x4": "u1",
}  # fmt: skip
_DTYPES = {
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
}  # fmt: skip
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_OTHER_KINDS = {
    "_rebuild_qtensor": "is quantized",
    "_rebuild_sparse_tensor": "is sparse",
    "_rebuild_nested_tensor": "is a nested tensor",
    "_rebuild_meta_tensor_no_storage": "is on the meta device, and has no values",
    "_rebuild_wrapper_subclass": "is a subclass with no storage of its own, such as a DTensor",
}
_NO_STORAGE = "has a storage that the file lacks"
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class _Storage(NamedTuple):
    """One storage's bytes.

    `nbytes` counts the whole storage. A tensor's own offset counts from `skip`.
    """

    key: str
    dtype: DType | None
    nbytes: int
    skip: int = 0

    @staticmethod
    def of(value: Any) -> "_Storage | None":
        match value.id if type(value) is Persistent else None:
            case ("storage", Global(_, kind), str(key), _, int(count), *view) if count >= 0:
                code = _STORAGES.get(kind.removesuffix("Storage"))
                size = np.dtype(code or "u1").itemsize
                storage = _Storage(key, np.dtype(code) if code else None, count * size)
                match view:
                    case [(_, int(skip), _)] if skip >= 0:  # a view of a storage, before torch 0.4
                        return storage._replace(skip=skip * size)
                return storage
        return None


class _View(NamedTuple):
    """A tensor, with its offset and strides in bytes."""

    storage: _Storage
    layout: Layout
    offset: int
    strides: tuple[int, ...] | None
    reach: int
    packed: Packed | None


class _UnsupportedError(Exception):
    """A kind of tensor that is skipped. Its text says why."""


def _sizes(value: Any) -> tuple[int, ...]:
    if type(value) is Node and value.maker == Global("torch", "Size") and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or not all(
        type(each) is int and 0 <= each <= sys.maxsize for each in value[:65]
    ):
        raise FormatError("its shape, strides or offset are not sizes")
    return tuple(value[:65])


def _view(maker: str, args: tuple[Any, ...]) -> _View:
    typed = maker == _PLAIN[2]
    if len(args) < (7 if typed else 4) or (storage := _Storage.of(args[0])) is None:
        raise FormatError("its storage is not described")
    dtype, pairs = storage.dtype, False
    if typed:
        name = args[6].name if type(args[6]) is Global else ""
        if not (pairs := name == "float4_e2m1fn_x2") and name not in _DTYPES:
            raise _UnsupportedError(f"has the dtype {quote(name)}, unknown to NumPy")
        dtype = np.dtype("u1" if pairs else name)
    if dtype is None:
        raise _UnsupportedError("has an unknown kind of storage")
    for flags in args[6 + typed :][:1]:
        if type(flags) is Node and any(each is True for each in flags.pairs[1:16:2]):
            raise _UnsupportedError("is a lazy view; save it after resolve_conj() or resolve_neg()")
    [offset], layout = _sizes([args[1]]), checked_layout(dtype, _sizes(args[2]))
    shape, size = layout.shape, dtype.itemsize
    steps = [step * size for step in _sizes(args[3])]
    if len(steps) != len(shape):
        raise FormatError(f"it has {len(shape)} axes, but {len(steps)} strides")
    packed = Packed("F4", 2 * layout.nbytes) if pairs else None
    if not layout.nbytes:
        return _View(storage, layout, 0, None, 0, packed)
    offset = storage.skip + offset * size
    strides = tuple(step * (count > 1) for count, step in zip(shape, steps, strict=True))
    reach = size + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    for fortran, dense in enumerate((c_strides(shape, size), c_strides(shape[::-1], size)[::-1])):
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)):
            return _View(
                storage, layout._replace(fortran=bool(fortran)), offset, None, reach, packed
            )
    return _View(storage, layout, offset, strides, reach, packed)


def _tensor(node: Node) -> _View | None:
    """The view that a node describes; None if it is not a tensor of any kind."""
    maker, args = node.maker, node.args
    for _ in range(4):
        if type(maker) is not Global:
            return None
        if maker.module.startswith("numpy") and maker.name in ("_reconstruct", "_frombuffer"):
            raise _UnsupportedError("is a NumPy array inside the pickle")
        if not (maker.module.startswith("torch") and maker.name.startswith("_rebuild_")):
            return None
        if maker.name in _PLAIN:
            return _view(maker.name, args)
        if maker.name in _WRAPPERS and args and type(args[0]) is Node:
            maker, args = args[0].maker, args[0].args
        elif maker.name.startswith("_rebuild_from_type") and args[2:] and type(args[2]) is tuple:
            maker, args = args[0], args[2]
        else:
            break
    name = maker.name if type(maker) is Global else ""
    raise _UnsupportedError(_OTHER_KINDS.get(name, f"is made by the unknown {quote(name)}"))


def _entries(node: Node) -> Iterator[tuple[str, Any]]:
    for place, key in enumerate(node.pairs[::2]):
        short = type(key) is int and key.bit_length() <= 128
        plain = short or key is None or type(key) in (str, bool, float)
        yield str(key if plain else place), node.pairs[2 * place + 1]


def _children(value: Any) -> Iterator[tuple[str, str, Any]]:
    """Each part of a container or an object: what joins its name to the parent's, and its name."""
    if type(value) is not Node:
        yield from (("/", str(place), item) for place, item in enumerate(value))
        return
    args, state = value.args, value.state
    yield from (("/", key, item) for key, item in _entries(value))
    if len(args) == 1 and type(args[0]) in (list, Node):  # as a set, a Counter or a deque is made
        match args[0]:
            case [[_, _], *_] if value.maker == Global("collections", "OrderedDict"):  # Python 2's
                pairs = [each for pair in args[0] if type(pair) is list for each in pair[:2]]
                yield from _children(Node(pairs=pairs[: len(pairs) // 2 * 2]))
            case _:
                yield "", "", args[0]
        args = ()
    yield from _children([*args, *value.items])
    for part in state if type(state) is tuple and len(state) == 2 else [state]:  # a dict, and slots
        if type(part) is not Node or part.maker is not None:
            yield "", "", part
            continue
        for key, item in _entries(part):
            if key in _MODULE_PARTS and type(item) is Node:  # named as its state_dict would
                yield from ((".", name, each) for name, each in _entries(item))
            elif key != "_metadata":
                yield "/", key, item


class _Tree:
    """Names the tensors in a pickle's value.

    Attributes:
        found: By name, each tensor, or why it cannot be read.
    """

    def __init__(self, pickle: Unpickled, limits: Limits) -> None:
        self.found: dict[str, _View | str] = {}
        self.left_out: dict[str, str] = {}
        self.has_other_values = False
        self._limits = limits
        self._reached: set[str] = set()
        self._closed: set[int] = set()  # containers that are being walked, or that hold no tensor
        self._count = self._characters = 0
        self._steps = 20_000 + 4 * pickle.end  # the memo can give one container countless names
        self._walk(pickle.value, None, 0)
        self.storages: dict[str, _Storage] = {}
        for storage in filter(None, map(_Storage.of, pickle.persistents)):
            self.storages.setdefault(storage.key, storage)
            yield_gil()
        for key in sorted(self.storages.keys() - self._reached):
            self.left_out[f"storage {key}"] = "belongs to a tensor that has no name"

    def _note_storages(self, value: Any, depth: int) -> None:
        """Note the storages of a tensor that is skipped, and so has been named already."""
        self._step()
        if storage := _Storage.of(value):
            self._reached.add(storage.key)
        elif depth < 8 and type(value) in (tuple, Node):
            for part in value.args if type(value) is Node else value:
                self._note_storages(part, depth + 1)

    def _step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise FormatError("its pickle refers to the same containers too many times")
        yield_gil()

    def _name(self, path: Any) -> str:
        parts: list[str] = []
        while path is not None:
            path, joint, key = path
            parts += key, joint
        self._count += 1
        self._characters += sum(map(len, parts))
        check_tensor_count(self._limits, self._count)
        check_header_bytes(self._limits, self._characters, _PICKLE_LIMIT, "the names have")
        return "".join(parts[-2::-1]) if parts else "arr_0"

    def _is_leaf(self, value: Any, path: Any) -> bool:
        found: _View | str | None
        try:
            if _Storage.of(value):
                raise _UnsupportedError("is a bare storage")
            found = _tensor(value) if type(value) is Node else None
        except _UnsupportedError as why:
            self.left_out[self._name(path)] = str(why)
            self._note_storages(value, 0)
            return True
        except FormatError as error:
            found = f"is damaged: {error}"
            self._note_storages(value, 0)
        if found is None:
            return False
        if not isinstance(found, str):
            self._reached.add(found.storage.key)
        if self.found.setdefault(name := self._name(path), found) is not found:
            self.left_out[name] = "is there twice, and only the first one is read"
        return True

    def _walk(self, value: Any, path: Any, depth: int) -> None:
        """Name the tensors in a value. `path` is its parent's, a joint and a key."""
        self._step()
        if id(value) in self._closed or self._is_leaf(value, path):
            return
        if type(value) not in (list, tuple, Node):
            self.has_other_values |= value is not None
            return
        if depth == _MAX_DEPTH:
            raise FormatError(f"its containers are nested more than {_MAX_DEPTH} deep")
        self._closed.add(id(value))
        before = self._count
        for joint, key, item in _children(value):
            self._walk(item, (path, joint, key) if joint else path, depth + 1)
        if self._count > before:
            self._closed.remove(id(value))


def _plain_size(blob: Blob) -> int:
    return blob.codec.plain_size if isinstance(blob.codec, Compressed) else blob.size


def _check_expansion(tensors: list[StoredTensor], limits: Limits) -> None:
    """Zero strides and shared storages let a small file describe any amount of memory."""
    total = sum(each.layout.nbytes for each in tensors)
    held = sum(map(_plain_size, {each.blob for each in tensors}))
    if total > max(_EXPANSION * held + _FREE_BYTES, limits.max_tensor_bytes or 0):
        error = LimitError(f"its views expand {held:,} bytes to {total:,}; to allow it, ")
        raise advising(error, "limits", f"pass limits=Limits(max_tensor_bytes={total})")


def _stored(name: str, view: _View | str, blobs: dict[str, Blob | str], order: str) -> StoredTensor:
    blob = view if isinstance(view, str) else blobs[view.storage.key]
    if isinstance(view, str) or isinstance(blob, str):
        return StoredTensor.at(name, NOTHING, 0, str(blob))
    size = _plain_size(blob)
    if view.offset + view.reach > size:
        why = f"is damaged: it reaches byte {view.offset + view.reach:,} of a storage of {size:,}"
        return StoredTensor.at(name, NOTHING, 0, why)
    swapped = order != sys.byteorder and view.layout.dtype.itemsize > 1
    return StoredTensor(
        name, view.layout, blob, view.offset, view.strides, None, view.packed, swapped
    )


def _index(
    tree: _Tree, blobs: dict[str, Blob | str], order: str, end: int, limits: Limits
) -> Index:
    tensors = []
    for name, view in tree.found.items():
        tensors.append(_stored(name, view, blobs, order))
        yield_gil()
    _check_expansion(tensors, limits)
    skipped = ["its values that are not tensors"] * tree.has_other_values
    return index_of(Torch.name, tensors, end, left_out=tree.left_out, skipped=skipped)


def _content(member: Member, limits: Limits) -> Generator[Want, Any, bytes]:
    check_header_bytes(limits, member.size, _PICKLE_LIMIT)
    try:
        opening = Opening(member, bytes((yield member.offset, LOCAL.size)))
        yield from opening.need(member.size)
    except FormatError as error:
        raise prefixed(f"member {quote(member.name)}", error) from None
    if member.crc not in (0, found := zlib.crc32(opening.data)):
        raise ChecksumError(
            f"member {quote(member.name)} is damaged: expected the CRC-32 {member.crc:08x}, "
            f"found {found:08x}"
        )
    return bytes(opening.data)


def _blob(member: Member, head: bytes) -> Blob | str:
    try:
        opening = Opening(member, head)
        opening.check_sizes()
    except FormatError as error:
        return f"cannot be read: {error}"
    checksum = Checksum(member.crc) if member.crc else None  # torch can be told to write none
    return Blob(opening.offset, member.stored, opening.codec, checksum)


def _pickles(start: int, size: int, limits: Limits) -> Generator[Want, Any, list[Unpickled]]:
    """The five of a legacy file. Their length shows only as they are read."""
    found: list[Unpickled] = []
    most = _PICKLE_LIMIT if limits.max_header_bytes is None else limits.max_header_bytes
    window = _FIRST_WINDOW
    while True:
        data = bytes((yield start, min(window, size - start, most)))
        try:
            while len(found) < 5:
                found.append(read_pickle(data, found[-1].end if found else 0, limits))
                if type(found[0].value) is not int or found[0].value != _MAGIC:
                    raise FormatError("this is a pickle, but not one that torch.save wrote")
            return found
        except TruncatedError:
            if len(data) == size - start:
                raise
            check_header_bytes(limits, len(data) + 1, _PICKLE_LIMIT, "the header has at least")
            window *= 8


def _legacy(start: int, size: int, limits: Limits) -> Parser:
    *_, body, keys = yield from _pickles(start, size, limits)
    tree, end = _Tree(body, limits), start + keys.end
    blobs: dict[str, Blob | str] = dict.fromkeys(tree.storages, _NO_STORAGE)
    counts = []
    key: Any
    for key in keys.value if type(keys.value) is list else [0]:
        storage = tree.storages.get(key) if isinstance(key, str) else None
        if storage is None or storage.dtype is None or type(blobs[key]) is Blob:
            raise FormatError("its list of storages does not fit its tensors")
        if end + 8 <= size:  # else the file's size is found to be short
            counts.append((end, storage.nbytes // storage.dtype.itemsize))
        blobs[key], end = Blob(end + 8, storage.nbytes), end + 8 + storage.nbytes
        if end > sys.maxsize:
            raise FormatError(f"the storage {quote(key)} is too large for any file")
    for first in range(0, len(counts), _READS_PER_STEP):
        batch = counts[first : first + _READS_PER_STEP]
        heads = yield [(offset, 8) for offset, _ in batch]
        for (offset, count), head in zip(batch, heads, strict=True):
            if (found := int.from_bytes(head, "little")) != count:
                raise FormatError(
                    f"the storage at offset {offset:,} has {found:,} values, expected {count:,}"
                )
    return _index(tree, blobs, "little", end, limits)


def _folder(members: Sequence[Member]) -> str | None:
    names = (each.name for each in members if not each.name.startswith("__MACOSX/"))
    return next((name[:-8] for name in names if name.endswith("/data.pkl")), None)


class Torch(ZipFormat):
    name = "torch"
    shardable = True

    def recognises(self, head: bytes) -> bool:
        return super().recognises(head) or head.startswith(_LEGACY_STARTS)

    def claims(self, members: Sequence[Member]) -> bool:
        return bool(_folder(members))

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        if super().recognises(bytes((yield start, min(4, size - start)))):
            return (yield from super().parse(start, size, limits))
        return (yield from _legacy(start, size, limits))

    def parse_members(self, members: Sequence[Member], size: int, limits: Limits) -> Parser:
        if not (folder := _folder(members)):
            raise FormatError("expected torch, found a zip archive with no data.pkl")
        named = {each.name.removeprefix(folder): each for each in members}
        order = "little"
        if "byteorder" in named:
            order = (yield from _content(named["byteorder"], limits)).decode("latin-1")
            if order not in ("little", "big"):
                raise FormatError(f"expected the byte order little or big, found {quote(order)}")
        pickle = yield from _content(named["data.pkl"], limits)
        tree = _Tree(read_pickle(pickle, 0, limits), limits)
        blobs: dict[str, Blob | str] = dict.fromkeys(tree.storages, _NO_STORAGE)
        held = [(named[f"data/{key}"], key) for key in blobs if f"data/{key}" in named]
        held.sort(key=lambda each: each[0].offset)
        for first in range(0, len(held), _READS_PER_STEP):
            batch = held[first : first + _READS_PER_STEP]
            heads = yield [(member.offset, LOCAL.size) for member, _ in batch]
            for (member, key), head in zip(batch, heads, strict=True):
                blobs[key] = _blob(member, bytes(head))
        for name in named:
            if name.startswith("constants/") and not name.endswith("/"):
                tree.left_out[name] = "is a constant of TorchScript's code"
        return _index(tree, blobs, order, size, limits)
