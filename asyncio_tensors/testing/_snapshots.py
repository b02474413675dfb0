"""What the `tensor_golden` fixture gives. Its files are laid out in docs/testing.md."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._api import open_archive, save
from .._core import DType, FormatError, HostArray, TensorSpec, dtype_code, quote_path
from .._formats import WriteOptions, by_name
from .._runtime import block_on
from ._compare import Tolerance, differences, on_host, report

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+\[\]-]")
_MOST_CHARACTERS = 100
_VERSION_KEY, _TREE_KEY = "asyncio_tensors.golden", "asyncio_tensors.tree"


def _file_part(text: str) -> str:
    """Text that is changed to suit a path ends in a hash, which keeps it distinct."""
    safe = _UNSAFE.sub("_", text)[:_MOST_CHARACTERS]
    if safe == text:
        return text
    return f"{safe}~{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


def _plain(value: Any, name: str) -> Any:
    """With dicts, lists, keys that are text, and arrays on the host."""
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, str) else f"<{key!r}>" for key in value)
        return {
            key: _plain(each, f"{name}[{key!r}]")
            for key, each in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, (list, tuple)):
        return [_plain(each, f"{name}[{index}]") for index, each in enumerate(value)]
    return value if value is None or isinstance(value, str) else on_host(value, name)


def _is_storable(name: str, value: Any) -> bool:
    with suppress(ValueError):
        if isinstance(value, np.ndarray):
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
    if isinstance(value, dict):
        return {"map": {key: _encoded(each, arrays) for key, each in value.items()}}
    if isinstance(value, list):
        return [_encoded(each, arrays) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    if _is_storable(name := str(len(arrays)), value):
        arrays[name] = value
        return {"tensor": name}
    arrays[name] = np.frombuffer(value.tobytes(), np.uint8)
    return {"tensor": name, "dtype": _described(value.dtype), "shape": value.shape}


def _decoded(node: Any, arrays: Mapping[str, HostArray]) -> Any:
    if not isinstance(node, dict):
        return [_decoded(each, arrays) for each in node] if isinstance(node, list) else node
    if "tensor" not in node:
        return {key: _decoded(each, arrays) for key, each in node["map"].items()}
    array = arrays[node["tensor"]]
    return np.ndarray(node["shape"], _dtype(node["dtype"]), array) if "dtype" in node else array


async def _write(path: Path, values: dict[str, Any]) -> None:
    if all(_is_storable(name, value) for name, value in values.items()):
        await save(path, values)
    else:
        arrays: dict[str, HostArray] = {}
        tree = json.dumps(_encoded(values, arrays))
        await save(path, arrays, metadata={_VERSION_KEY: "2", _TREE_KEY: tree})


async def _read(path: Path) -> Any:
    async with open_archive(path) as archive:
        arrays = {name: await archive.read(name) for name in [*archive.specs, *archive.unreadable]}
        version = archive.metadata.get(_VERSION_KEY)
        if version not in (None, "2"):
            raise FormatError(
                f"{quote_path(str(path))} is of a later version; upgrade asyncio_tensors"
            )
        return _decoded(json.loads(archive.metadata[_TREE_KEY]), arrays) if version else arrays


class Snapshots:
    """Compares tensors with golden files.

    `updates` is a folder that all the workers of a run with `--update-tensors` share.
    """

    def __init__(self, folder: Path, test: str, *, updates: Path | None) -> None:
        self._folder, self._test, self._updates = folder, test, updates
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
        """Compare with the stored file as `assert_close` does. `--update-tensors` writes it.

        Each call in one test needs its own `name`. This blocks.
        """
        __tracebackhide__ = True
        tolerance = Tolerance(rtol, atol, equal_nan)
        if name in self._used:
            raise ValueError(f"each call of tensor_golden needs its own name; {name!r} was used")
        self._used.add(name)
        if not isinstance(actual, Mapping):
            items = actual if isinstance(actual, (list, tuple)) else [actual]
            actual = {f"arr_{index}": item for index, item in enumerate(items)}
        values = _plain(actual, "actual")
        stem = _file_part(self._test) + ("" if name is None else f"@{_file_part(name)}")
        path = self._folder / f"{stem}.safetensors"
        label = quote_path(str(path))
        if self._updates is not None:
            self._update(self._updates, path, values, tolerance)
            return
        try:
            expected = block_on(_read, path)
        except FileNotFoundError:
            message = f"{label} does not exist; to write it, run pytest --update-tensors"
            raise AssertionError(message) from None
        if text := report(differences(values, expected, tolerance, "actual")):
            raise AssertionError(f"{text}\nto replace {label}, run pytest --update-tensors")

    def _update(
        self, updates: Path, path: Path, values: dict[str, Any], tolerance: Tolerance
    ) -> None:
        """The first of the tests that share a file decides its values. The rest must agree."""
        __tracebackhide__ = True
        label = quote_path(str(path))
        if text := report(differences(values, values, tolerance, "actual")):
            raise AssertionError(f"{text}\n{label} was not written: nothing could match it")
        kept: Any = None
        with suppress(FileNotFoundError, FormatError):
            kept = block_on(_read, path)
        unchanged = kept is not None and not any(differences(values, kept, tolerance, "actual"))
        first = updates / hashlib.sha256(os.fsencode(path)).hexdigest()
        with tempfile.TemporaryDirectory(dir=updates) as folder:
            block_on(_write, draft := Path(folder, path.name), kept if unchanged else values)
            try:
                os.link(draft, first)
            except FileExistsError:
                if text := report(differences(values, block_on(_read, first), tolerance, "actual")):
                    raise AssertionError(
                        f"{text}\n{label} is shared with another device or loop of this run, "
                        "which gave other values"
                    ) from None
                return
        if not unchanged:
            self._folder.mkdir(parents=True, exist_ok=True)
            block_on(_write, path, values)
