"""Names the tensors in a pickle of torch's, and makes the index of a file from them.

A key that is not a string is named as it prints, or else `<key N>` by its position. A whole module
gives its state dict, and then other tensors among its attributes, but no buffers that are not
persistent. The constants of TorchScript's code are `CONSTANTS.c0` and so on.
"""

import sys
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from .._core import (
    NOTHING,
    Blob,
    Compressed,
    FormatError,
    HostArray,
    Index,
    Layout,
    LibraryCodec,
    LimitError,
    Limits,
    StoredTensor,
    advising,
    check_header_bytes,
    check_tensor_count,
    index_of,
    quote,
    yield_gil,
)
from .metadata import free_name
from .pickled_numpy import PickledNumpy, UnsupportedError
from .pickled_values import (
    MAX_DEPTH,
    Keys,
    Path,
    Values,
    attribute_dicts,
    class_of,
    is_dict,
    path_name,
    unwrapped,
)
from .pickles import Node, Unpickled
from .torch_tensors import Described, Storage, Tensors, View

TORCH = "torch"
PICKLE_LIMIT = 256 << 20
_EXPANSION, _FREE_BYTES = 64, 1 << 30
"""Views may add up to this many times their storages, and this much more."""
_NO_STORAGE = "has a storage that the file lacks"
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")

Found = View | HostArray | str
"""A tensor, or why it cannot be read."""


class _Role(IntEnum):
    """How a value is reached. What it holds has the same role, or a higher one."""

    STATE = 0
    ATTRIBUTE = 1  # of a module or a tensor, and no part of a state dict
    TRANSIENT = 2  # a buffer that its module declares not persistent


Child = tuple[str, str, Any, _Role]
"""What joins a part's name to its parent's, its key, its value and its role."""


def _is_scripted(value: Any) -> bool:
    kind = class_of(value) if type(value) is Node else None
    return kind is not None and kind.module.startswith("__torch__") and is_dict(value.state)


def _identity(found: Found) -> object:
    return found if isinstance(found, (View, str)) else id(found)


class Tree:
    """The tensors and plain values in a pickle's value. Their names go on from `path`.

    Attributes:
        found: The tensors, by name.
        storages: All that the pickle refers to, by key.
    """

    def __init__(self, pickle: Unpickled, limits: Limits, path: Path = None) -> None:
        self.found: dict[str, Found] = {}
        self.left_out: dict[str, str] = {}
        self.skipped: list[str] = []
        self._limits, self._nbytes = limits, pickle.end
        numpy = PickledNumpy()
        self._keys, self._tensors = Keys(numpy), Tensors(numpy, pickle.end)
        self._attributes: list[tuple[str, Found]] = []
        self._named: set[object] = set()
        self._reached: set[str] = set()
        self._closed: set[int] = set()  # containers that are being walked, or that hold no tensor
        self._count = self._characters = 0
        self._steps = 20_000 + 4 * pickle.end  # the memo can give one container countless names
        self._walk(pickle.value, path, _Role.STATE, 0)
        for name, found in self._attributes:
            if _identity(found) not in self._named:  # as an LSTM lists its parameters again
                self._keep(name, found)
            yield_gil()
        self.storages: dict[str, Storage] = {}
        for storage in filter(None, map(Storage.of, pickle.persistents)):
            self.storages.setdefault(storage.key, storage)
            yield_gil()
        for key in sorted(self.storages.keys() - self._reached):
            self.left_out[f"storage {key}"] = "belongs to a tensor that has no name"
        values = Values(pickle.value, pickle.end, self._tensors.known, numpy, path)
        self.metadata = values.metadata
        self.skipped += values.skipped

    def _module(self, state: Node) -> Iterator[Child]:
        """The parts of a module, named as in its state dict."""
        entries = list(self._keys.entries(state))
        marked = unwrapped(dict(entries).get("_non_persistent_buffers_set"))
        self._step(len(marked := marked if type(marked) is list else []))
        transient = {each for each in marked if type(each) is str}
        for key, item in entries:
            if key in _MODULE_PARTS and type(item) is Node:
                for name, each in self._keys.entries(item):
                    apart = key == "_buffers" and name in transient
                    yield ".", name, each, _Role.TRANSIENT if apart else _Role.STATE
            else:
                yield "/", key, item, _Role.ATTRIBUTE

    def _state(self, state: Any, role: _Role) -> Iterator[Child]:
        for part in attribute_dicts(state):
            if not is_dict(part):
                yield "", "", part, role
            elif any(key in _MODULE_PARTS for key in part.pairs[::2]):
                yield from self._module(part)
            else:
                entries = self._keys.entries(part)
                yield from (("/", key, item, role) for key, item in entries if key != "_metadata")

    def _children(self, value: Any) -> Iterator[Child]:
        if type(value) is not Node:
            yield from (("/", str(place), item, _Role.STATE) for place, item in enumerate(value))
            return
        if _is_scripted(value):
            for key, item in self._keys.entries(value.state):
                own = _is_scripted(item) or self._tensors.of(item)
                yield (".", key, item, _Role.STATE) if own else ("/", key, item, _Role.ATTRIBUTE)
            return
        args, kind = value.args, class_of(value)
        yield from (("/", key, item, _Role.STATE) for key, item in self._keys.entries(value))
        if kind and kind.module == "torch.fx.graph_module" and args and is_dict(args[0]):
            yield from self._module(args[0])
            args = ()
        elif len(args) == 1 and type(args[0]) in (list, Node):  # as many a container is made
            yield "", "", args[0], _Role.STATE
            args = ()
        yield from self._children([*args, *value.items])
        yield from self._state(value.state, _Role.STATE)

    def _note_storages(self, value: Any, depth: int) -> None:
        """Note the storages of a tensor that cannot be read, and so has been named already."""
        self._step()
        if storage := Storage.of(value):
            self._reached.add(storage.key)
        elif depth < 8 and type(value) in (tuple, Node):
            for part in value.args if type(value) is Node else value:
                self._note_storages(part, depth + 1)

    def _step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise FormatError("its pickle refers to the same containers too many times")
        yield_gil()

    def _name(self, path: Path) -> str:
        name = path_name(path)
        self._count += 1
        self._characters += len(name)
        check_tensor_count(self._limits, self._count)
        check_header_bytes(self._limits, self._characters, PICKLE_LIMIT, "the names have")
        return name

    def _keep(self, name: str, found: Found) -> None:
        if _identity(self.found.setdefault(name, found)) != _identity(found):
            self.left_out[name] = "is there twice, and only the first one is read"

    def _add(self, value: Any, tensor: Described, path: Path, role: _Role) -> None:
        name, found = self._name(path), tensor.found
        if isinstance(found, View):
            self._reached.add(found.storage.key)
        else:
            self._note_storages(value, 0)
        if role is _Role.TRANSIENT:
            self.skipped.append(f"{quote(name)}, a buffer that is not persistent")
        elif isinstance(found, UnsupportedError):
            self.left_out[name] = str(found)
        else:
            kept: Found = f"is damaged: {found}" if isinstance(found, FormatError) else found
            if role is _Role.ATTRIBUTE:
                self._attributes.append((name, kept))
                return
            self._keep(name, kept)
        if isinstance(found, (View, np.ndarray)):
            self._named.add(_identity(found))

    def _walk(self, value: Any, path: Path, role: _Role, depth: int) -> None:
        """Name the tensors in a value."""
        self._step()
        before = self._count
        if id(value) in self._closed:
            return
        if tensor := self._tensors.of(value):
            self._add(value, tensor, path, role)
            if tensor.attributes is None:
                return
            children = self._state(tensor.attributes, _Role.ATTRIBUTE)
        elif type(value) in (list, tuple, Node):
            children = self._children(unwrapped(value))
        else:
            return
        if depth == MAX_DEPTH:
            raise FormatError(f"its containers are nested more than {MAX_DEPTH} deep")
        self._closed.add(id(value))
        for joint, key, item, own in children:
            self._walk(item, (path, joint, key) if joint else path, max(role, own), depth + 1)
        if self._count > before:
            self._closed.remove(id(value))

    def add_constants(self, constants: "Tree", folder: str) -> None:
        """Add those of TorchScript's code, as it names them. Their storages are in `folder`."""
        for place, found in constants.found.items():
            name = free_name(f"CONSTANTS.c{place}", self.found)
            if isinstance(found, View):
                if not found.layout.shape:
                    self.skipped.append(f"{quote(name)}, a number in its code")
                    continue
                storage = found.storage._replace(key=folder + found.storage.key)
                self.storages[storage.key], found = storage, found._replace(storage=storage)
            self.found[name] = found
            yield_gil()
        self.left_out |= {f"CONSTANTS.c{place}": why for place, why in constants.left_out.items()}

    def index(self, blobs: Mapping[str, Blob | str], order: str, pickle: Blob, end: int) -> Index:
        """`blobs` has each storage's bytes, or why they cannot be read. `order` is theirs."""
        tensors = []
        for name, found in self.found.items():
            if isinstance(found, np.ndarray):
                tensors.append(_held(name, found, pickle))
            else:
                tensors.append(_stored(name, found, blobs, order))
            yield_gil()
        check_expansion(tensors, self._nbytes, self._limits)
        return index_of(
            TORCH,
            tensors,
            end,
            metadata=self.metadata,
            left_out=self.left_out,
            skipped=self.skipped,
        )


def _plain_size(blob: Blob) -> int:
    return blob.codec.plain_size if isinstance(blob.codec, Compressed) else blob.size


def check_expansion(tensors: list[StoredTensor], pickled: int, limits: Limits) -> None:
    """Zero strides and shared storages let a small file describe any amount of memory."""
    total = sum(each.layout.nbytes for each in tensors)
    held = pickled + sum(map(_plain_size, {each.blob for each in tensors}))
    if total > max(_EXPANSION * held + _FREE_BYTES, limits.max_tensor_bytes or 0):
        error = LimitError(f"its views expand {held:,} bytes to {total:,}; to allow it, ")
        raise advising(error, "limits", f"pass limits=Limits(max_tensor_bytes={total})")


def _stored(
    name: str, view: View | str, blobs: Mapping[str, Blob | str], order: str
) -> StoredTensor:
    blob = view if isinstance(view, str) else blobs.get(view.storage.key, _NO_STORAGE)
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


async def _part(array: HostArray, slices: tuple[slice, ...]) -> HostArray:
    return array[slices] if slices else array


def _held(name: str, array: HostArray, pickle: Blob) -> StoredTensor:
    """A tensor whose values came with the pickle, and were verified with it."""
    codec = LibraryCodec(partial(_part, array), 1, pickle.checksum is not None)
    blob = Blob(pickle.offset, 0, codec if array.nbytes else None)
    return StoredTensor(name, Layout.of(array.dtype, array.shape), blob)
