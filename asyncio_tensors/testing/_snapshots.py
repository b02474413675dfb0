"""What the `tensor_golden` fixture gives. Its files are laid out in docs/testing.md."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._api import load_dict, save
from .._core import Array, quote_path
from .._runtime import block_on
from ._compare import Tolerance, differences, report

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+\[\]-]")
_MOST_CHARACTERS = 100


def _file_part(text: str) -> str:
    """Text that is changed to suit a path ends in a hash, which keeps it distinct."""
    safe = _UNSAFE.sub("_", text)[:_MOST_CHARACTERS]
    if safe == text:
        return text
    return f"{safe}~{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


class Snapshots:
    def __init__(self, folder: Path, test: str, *, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._used: set[str | None] = set()

    def __call__(
        self,
        actual: Array | Sequence[Array] | Mapping[str, Array],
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
            arrays = actual if isinstance(actual, (list, tuple)) else [actual]
            actual = {f"arr_{index}": array for index, array in enumerate(arrays)}
        stem = _file_part(self._test) + ("" if name is None else f"@{_file_part(name)}")
        path = self._folder / f"{stem}.safetensors"
        label = quote_path(str(path))
        if self._update:
            if text := report(differences(actual, actual, tolerance, "actual")):
                raise AssertionError(f"{text}\n{label} was not written: nothing could match it")
            self._folder.mkdir(parents=True, exist_ok=True)
            block_on(save, path, actual)
            return
        try:
            expected = block_on(load_dict, path)
        except FileNotFoundError:
            message = f"{label} does not exist; to write it, run pytest --update-tensors"
            raise AssertionError(message) from None
        if text := report(differences(actual, expected, tolerance, "actual")):
            raise AssertionError(f"{text}\nto replace {label}, run pytest --update-tensors")
