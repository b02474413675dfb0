"""A source as a state dict: its names, and how each value is made."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from .._api import Archive
from .._core import FormatError, StoredTensor, quote, reasons
from .._formats import EXTRA_STATE, SavedDict, SavedValue
from .._reading import RecordStream
from .._runtime import job_checkpoint

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None

_LLAMA_CPP = re.compile(r"token_embd\.weight|blk\.\d+\..*")
_AS_IN_TORCH = ("qwen2", "qwen3")
"""Architectures of which llama.cpp changes only the names."""


def renamed(rename: Rename, names: list[str]) -> dict[str, str | None]:
    """Each of the source's names, with that in the module; None if it is skipped."""
    result = {}
    for name in names:
        own = result[name] = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if own is not None and not isinstance(own, str):
            raise TypeError(f"rename gives {quote(own)} for {quote(name)}, not a str or None")
    return result


def _extra_state(name: str) -> str | None:
    """The name of the extra state that this is a part of, or is."""
    found = EXTRA_STATE.search(name)
    return found and name[: found.end()]


def _parent(path: str) -> tuple[str, str]:
    return path.rpartition(".")[::2]


class Entries:
    """What a source holds. Its methods block.

    Attributes:
        names: All that `rename` is asked about. Extra state has one, whatever it is made of.
        sources: After `choose`, the names that are to be loaded, by those in the module.
        unreadable: Those that are wanted and cannot be given, each with the reason.
        versions: The `_metadata` of the state dict, by the module's paths.
    """

    def __init__(self, archive: Archive, saved: list[SavedDict]) -> None:
        self.records: RecordStream = archive._opened()
        self.label = self.records.source.label
        self.tensors: Mapping[str, StoredTensor] = archive._tensors
        self.sources: dict[str, str] = {}
        self.unreadable: dict[str, str] = {}
        self.versions: dict[str, Any] = {}
        self._saved, self._faults = saved, archive.unreadable
        self._values: dict[str, SavedValue] = {}
        for each in saved:
            self._values |= each.values
        held = [_extra_state(name) or name for name in (*self.tensors, *self._faults)]
        as_text = filter(None, map(_extra_state, archive.metadata))
        self.names = list(dict.fromkeys([*held, *as_text, *self._values]))
        self._check_layout(archive)

    def _check_layout(self, archive: Archive) -> None:
        kind = archive.metadata.get("general.architecture")
        theirs = archive.format == "gguf" and any(map(_LLAMA_CPP.fullmatch, self.tensors))
        if theirs and kind not in _AS_IN_TORCH:
            raise ValueError(
                f"{self.label} is a {quote(kind)} model of llama.cpp, which rearranges weights, so "
                "the module would compute wrong results. Load the model's safetensors, or use "
                "from_pretrained(gguf_file=), which undoes that; load_dict gives them as they are"
            )

    def choose(self, own_names: dict[str, str | None], *, strict: bool) -> None:
        for saved in self._saved:
            loaded = (
                name for name in saved.names if name not in saved.values or _extra_state(name)
            )
            if any(own_names.get(name) is not None for name in loaded):
                self._note_versions(saved, own_names)
            else:  # it is no state dict, as one that holds a model's and an epoch is not
                own_names |= dict.fromkeys(saved.values)
        for name, own in own_names.items():
            if own is not None and name in self._faults and name not in self._values:
                self.unreadable[name] = self._faults[name]
            elif own is not None and self.sources.setdefault(own, name) != name:
                raise ValueError(
                    f"rename gives {quote(own)} for {quote(self.sources[own])} and {quote(name)}"
                )
            job_checkpoint()
        if strict and self.unreadable:
            raise FormatError(
                f"{self.label}: tensor {reasons(self.unreadable)}; to load the rest, skip that "
                "with rename=, or pass strict=False"
            )

    def _note_versions(self, saved: SavedDict, own_names: Mapping[str, str | None]) -> None:
        """A module's version follows its tensors, and so do those of its parents."""
        keys = {name.removeprefix(saved.prefix): own_names.get(name) for name in saved.names}
        if all(own in (key, None) for key, own in keys.items()):
            self.versions |= saved.versions
            return
        for path, own in keys.items():
            innermost = True
            while path and own:
                (path, last), (own, own_last) = _parent(path), _parent(own)
                if (innermost or last == own_last or path == own) and path in saved.versions:
                    self.versions.setdefault(own, saved.versions[path])
                innermost = False
                job_checkpoint()

    def is_tensor(self, name: str) -> bool:
        return name in self.tensors and name not in self._values

    def value(self, name: str, tensor: Callable[[str], Any]) -> Any:
        """Exactly what was saved. `tensor` gives one of the source's, by its name."""
        if self.is_tensor(name):
            return tensor(name)
        try:
            if name not in self._values:
                raise FormatError(
                    "only a step or a file of torch.save keeps its structure and types"
                )
            return self._values[name](partial(self._part, tensor))
        except FormatError as error:
            raise FormatError(
                f"{self.label}: {quote(name)} cannot be restored exactly: {error}. Skip it with "
                "rename= and strict=False, and set it yourself"
            ) from None

    def _part(self, tensor: Callable[[str], Any], name: str) -> Any:
        if name in self._faults or name not in self.tensors:
            raise FormatError(f"tensor {quote(name)} {self._faults.get(name, 'is not there')}")
        return tensor(name)
