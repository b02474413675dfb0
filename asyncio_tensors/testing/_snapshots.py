"""What the `tensor_golden` fixture gives. Its files are laid out in docs/specifications.md."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._api import open_archive, save
from .._core import (
    DType,
    FormatError,
    HostArray,
    Ragged,
    TensorSpec,
    decode_text,
    dtype_code,
    encode_text,
    is_text,
    quote_path,
)
from .._formats import WriteOptions, by_name
from .._reading import Message
from .._runtime import block_on
from ._compare import Tolerance, differences, given_like, report
from ._values import Sparse, is_literal, on_host

_VERSION_KEY, _TREE_KEY = "asyncio_tensors.golden", "asyncio_tensors.tree"


def _plain(value: Any, name: str) -> Any:
    """With dicts, lists, keys that are text, and tensors on the host."""
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, str) else f"<{key!r}>" for key in value)
        items = {
            key: _plain(each, f"{name}[{key!r}]")
            for key, each in zip(keys, value.values(), strict=True)
        }
        return Message(items, value.metadata) if isinstance(value, Message) else items
    if isinstance(value, (list, tuple)):
        return [_plain(each, f"{name}[{index}]") for index, each in enumerate(value)]
    return value if is_literal(value) else on_host(value, name)


def _numbered(items: Iterable[Any]) -> dict[str, Any]:
    return {f"arr_{index}": item for index, item in enumerate(items)}


def _as_rows(values: dict[str, Any]) -> dict[str, Any] | None:
    """If these are one `Ragged` or text: what the list of its rows would have been stored as."""
    if type(values) is not dict or [*values] != ["arr_0"]:
        return None
    rows = given_like(values["arr_0"], [], "actual")
    return _numbered(rows) if isinstance(rows, list) and rows is not values["arr_0"] else None


def _mismatch(values: dict[str, Any], stored: dict[str, Any], tolerance: Tolerance) -> str:
    """How they differ, if they do.

    A file does not tell a lone tensor from a list of one, so either reading of it may match.
    """
    if not (text := report(differences(values, stored, tolerance, "actual"))):
        return ""
    ours, theirs = _as_rows(values), _as_rows(stored)
    if ours is not None and theirs is None:
        by_rows = report(differences(ours, stored, tolerance, "actual"))
    elif theirs is not None and ours is None:
        by_rows = report(differences(values, theirs, tolerance, "actual"))
    else:
        return text
    return text if by_rows and values.keys() == stored.keys() else by_rows


def _is_storable(name: str, value: Any) -> bool:
    with suppress(ValueError):
        if isinstance(value, np.ndarray) and not is_text(value.dtype):
            specs = [TensorSpec(name, value.dtype, value.shape)]
            by_name("safetensors").encoder(specs, WriteOptions(), any_order=True)
            return True
    return False


def _described(dtype: DType) -> Any:
    """As JSON that `np.dtype` takes."""
    if dtype.subdtype is not None:
        return [_described(dtype.base), dtype.shape]
    if dtype.names is None or dtype.fields is None:
        return dtype_code(dtype)
    offsets = [dtype.fields[name][1] for name in dtype.names]
    formats = [_described(dtype[name]) for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": formats,
        "offsets": offsets,
        "itemsize": dtype.itemsize,
    }


def _dtype(node: Any) -> DType:
    if isinstance(node, dict):
        node = {**node, "formats": list(map(_dtype, node["formats"]))}
    dtype: DType = np.dtype((_dtype(node[0]), tuple(node[1])) if isinstance(node, list) else node)
    return dtype


def _encoded(value: Any, arrays: dict[str, HostArray]) -> Any:
    """As JSON, whose tensors are added to `arrays`."""
    node = partial(_encoded, arrays=arrays)
    if isinstance(value, dict):
        tree = {"map": {key: node(each) for key, each in value.items()}}
        return tree | {"metadata": value.metadata} if isinstance(value, Message) else tree
    if isinstance(value, list):
        return [*map(node, value)]
    if isinstance(value, Ragged):
        return {"ragged": node(value.values), "offsets": node(value.offsets)}
    if isinstance(value, Sparse):
        return {"sparse": node(value.values), "indices": node(value.indices), "shape": value.shape}
    if isinstance(value, bytes):
        return {"bytes": node(np.frombuffer(value, np.uint8))}
    if not isinstance(value, np.ndarray):
        return value
    if is_text(value.dtype):
        return {"text": node(encode_text(value)), "shape": value.shape}
    if _is_storable(name := str(len(arrays)), value):
        arrays[name] = value
        return {"tensor": name}
    arrays[name] = np.frombuffer(value.tobytes(), np.uint8)
    return {"tensor": name, "dtype": _described(value.dtype), "shape": value.shape}


def _decoded(node: Any, arrays: Mapping[str, HostArray]) -> Any:
    value = partial(_decoded, arrays=arrays)
    match node:
        case list():
            return [*map(value, node)]
        case {"map": children}:
            items = {key: value(each) for key, each in children.items()}
            return Message(items, node["metadata"]) if "metadata" in node else items
        case {"ragged": values, "offsets": offsets}:
            return Ragged(value(values), value(offsets))
        case {"sparse": values, "indices": indices, "shape": shape}:
            return Sparse(tuple(shape), value(indices), value(values))
        case {"bytes": data}:
            return value(data).tobytes()
        case {"text": rows, "shape": shape}:
            return decode_text(value(rows)).reshape(shape)
        case {"tensor": name, "dtype": dtype, "shape": shape}:
            return np.ndarray(shape, _dtype(dtype), arrays[name])
        case {"tensor": name}:
            return arrays[name]
    return node


async def _write(path: Path, values: dict[str, Any]) -> None:
    if type(values) is dict and all(_is_storable(name, value) for name, value in values.items()):
        await save(path, values)
    else:
        arrays: dict[str, HostArray] = {}
        tree = json.dumps(_encoded(values, arrays))
        await save(path, arrays, metadata={_VERSION_KEY: "3", _TREE_KEY: tree})


async def _read(path: Path) -> Any:
    async with open_archive(path) as archive:
        arrays = {name: await archive.read(name) for name in [*archive.specs, *archive.unreadable]}
        version = archive.metadata.get(_VERSION_KEY)
        if version not in (None, "2", "3"):
            raise FormatError(
                f"{quote_path(str(path))} is of a later version; upgrade asyncio_tensors"
            )
        return _decoded(json.loads(archive.metadata[_TREE_KEY]), arrays) if version else arrays


class Snapshots:
    """Compares tensors with golden files.

    `locate` gives the file for a call's `name`. `updates` is a folder that all the workers of a
    run with `--update-tensors` share.
    """

    def __init__(self, locate: Callable[[str | None], Path], *, updates: Path | None) -> None:
        self._locate, self._updates = locate, updates
        self._used: set[str | None] = set()

    def __call__(
        self,
        actual: object,
        name: str | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        equal_nan: bool = False,
    ) -> None:
        """Compare `actual` with the test's golden file, which `pytest --update-tensors` writes.

        A missing file fails the test. An update leaves a file that already matches, and fails if
        two devices or loops disagree. This blocks.

        Args:
            name: Tells apart the files of several calls in one test.
            rtol, atol, equal_nan: As for `assert_close`.
        """
        __tracebackhide__ = True
        tolerance = Tolerance(rtol, atol, equal_nan)
        if name in self._used:
            raise ValueError(f"each call of tensor_golden needs its own name; {name!r} was used")
        self._used.add(name)
        if not isinstance(actual, Mapping):
            actual = _numbered(actual if isinstance(actual, (list, tuple)) else [actual])
        values = _plain(actual, "actual")
        path = self._locate(name)
        label = quote_path(str(path))
        if self._updates is not None:
            self._update(self._updates, path, values, tolerance)
            return
        try:
            expected = block_on(_read, path)
        except FileNotFoundError:
            message = f"{label} does not exist; to write it, run pytest --update-tensors"
            raise AssertionError(message) from None
        if text := _mismatch(values, expected, tolerance):
            raise AssertionError(f"{text}\nto replace {label}, run pytest --update-tensors")

    def _update(
        self, updates: Path, path: Path, values: dict[str, Any], tolerance: Tolerance
    ) -> None:
        """The first of the tests that share a file decides its values. The rest must agree."""
        __tracebackhide__ = True
        label = quote_path(str(path))
        if text := _mismatch(values, values, tolerance):
            raise AssertionError(f"{text}\n{label} was not written: nothing could match it")
        kept: Any = None
        with suppress(FileNotFoundError, FormatError):
            kept = block_on(_read, path)
        unchanged = kept is not None and not _mismatch(values, kept, tolerance)
        first = updates / hashlib.sha256(os.fsencode(path)).hexdigest()
        with tempfile.TemporaryDirectory(dir=updates) as folder:
            block_on(_write, draft := Path(folder, path.name), kept if unchanged else values)
            try:
                os.link(draft, first)
            except FileExistsError:
                if text := _mismatch(values, block_on(_read, first), tolerance):
                    raise AssertionError(
                        f"{text}\n{label} is shared with another device or loop of this run, "
                        "which gave other values"
                    ) from None
                return
        if not unchanged:
            path.parent.mkdir(parents=True, exist_ok=True)
            block_on(_write, path, values)
