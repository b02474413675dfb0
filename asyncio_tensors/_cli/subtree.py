"""`convert --subtree`: one part of a source under names of its own, such as a step's model.

In safetensors, tied tensors are stored once, and the metadata maps the other names to the first. A
tie that the saved model would not make again on loading is stored twice.

A transformers model gets the names of `save_pretrained`, which the step has recorded. The wrappers
of `torch.compile` leave no trace in any name.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._core import (
    FormatError,
    StoredTensor,
    TensorSpec,
    c_strides,
    checked_layout,
    is_float,
    listing,
    quote,
    without_marks,
)
from .._reading import StatePath, decode_state, rebuild_state
from .contents import Contents
from .steps import name_of, plain_values

_FILES = "config.json", "generation_config.json"
_COMPILED = re.compile(r"(?<![^./])_orig_mod\.")


def _pretrained(state: Any, subtree: str) -> Mapping[str, Any]:
    """What a step has recorded of the transformers model there, if there is one."""
    found: dict[str, Any] = {}

    def look(path: StatePath, node: Any, plain: Any) -> Any:
        match node:
            case {"pretrained": {"prefix": str(prefix), "files": dict()} as record}:
                start = f"{name_of(path)}/{prefix}" if path else prefix
                if subtree in (name_of(path), start[:-1]):
                    found.update(record, start=start)
        return plain

    rebuild_state(state, lambda _, leaf: leaf, look)
    return found


def _view(tensor: StoredTensor, record: Any) -> StoredTensor:
    """The part of a step's tensor that `save_pretrained` writes as a weight of its own."""
    dtype, size = tensor.layout.dtype, tensor.layout.dtype.itemsize
    match record:
        case {"name": str(name), "offset": int(offset), "shape": shape, "strides": list(steps)}:
            layout = checked_layout(dtype, shape)
            if len(steps) == len(shape) and all(
                type(n) is int and n >= 0 for n in (offset, *steps)
            ):
                last = offset + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
                if max(last * size + size, layout.nbytes) <= tensor.layout.nbytes and tensor.plain:
                    strides = tuple(step * size for step in steps)
                    return tensor._replace(
                        name=name,
                        layout=layout,
                        offset=tensor.offset + offset * size,
                        strides=None if strides == c_strides(layout.shape, size) else strides,
                    )
    raise FormatError(f"the manifest's record of a part of {quote(tensor.name)} is damaged")


class Subtree:
    """The tensors whose names start with `name`, and then "/" or ".". Making one blocks.

    Attributes:
        losses: What else it holds, in words.
        misnamed: Why it cannot have the names of `save_pretrained`, if it is known to need others.
        recorded: The step was given a transformers model there.
    """

    def __init__(self, name: str, contents: Contents, tensors: Sequence[StoredTensor]) -> None:
        name, manifest = name.rstrip("/."), contents.records.manifest
        values = dict(plain_values(decode_state(manifest.state))) if manifest else {}
        self._pretrained = _pretrained(manifest.state, name) if manifest else {}
        self._starts = [self._pretrained["start"]] if self._pretrained else [f"{name}/", f"{name}."]
        if not any(self.holds(each.name) for each in tensors):
            separator = "/" if any("/" in each.name for each in tensors) else "."
            tops = dict.fromkeys(each.name.partition(separator)[0] for each in tensors)
            raise ValueError(
                f"{contents.label} has no tensors under {quote(name)}; its names start with "
                f"{listing(tops)}"
            )
        lost = [each for each in values if self.holds(each)]
        self.losses = [f"only tensors are copied, not the values {listing(lost)}"] * bool(lost)
        self.recorded, names = bool(self._pretrained), self._pretrained.get("names")
        self._names = names if isinstance(names, dict) else {}
        self.misnamed = [
            "save_pretrained may write this model's weights in a way that the step could not "
            "record, and other loaders may not find them under their names in memory, so load the "
            "step and call that"
        ] * (self.recorded and not isinstance(names, dict))

    def holds(self, name: str) -> bool:
        return name.startswith(tuple(self._starts))

    def _inside(self, name: str) -> str:
        return _COMPILED.sub("", name[len(self._starts[0]) :]) if self.holds(name) else name

    def _is_tied_again(self, name: str, first: str) -> bool:
        """Whether the model will tie them when it is loaded. Without a record, it is taken to."""
        match self._pretrained:
            case {"tied": dict(sources)}:
                return bool(sources.get(name, name) == sources.get(first, first))
        return True

    def renamed(
        self, tensors: Sequence[StoredTensor], metadata: Mapping[str, str], *, once: bool
    ) -> tuple[list[StoredTensor], dict[str, str]]:
        """With `once`, a tied tensor's later names go to the metadata, as in safetensors."""
        plain = without_marks(metadata)
        own = {self._inside(key): plain[key] for key in sorted(plain, key=self.holds)}
        for key in metadata.keys() - plain.keys():  # of text and ragged rows
            package, kind, name = key.split(".", 2)
            own[f"{package}.{kind}.{self._inside(name)}"] = self._inside(metadata[key])
        inside = [tensor._replace(name=self._inside(tensor.name)) for tensor in tensors]
        copies, firsts = self._pretrained.get("tied") or (), dict[object, str]()
        for tensor in sorted(inside, key=lambda each: each.name in copies):
            firsts.setdefault(tensor._replace(name=""), tensor.name)
        kept: dict[str, StoredTensor] = {}
        for tensor in inside:
            name, first = tensor.name, firsts[tensor._replace(name="")]
            new, source = self._names.get(name, name), self._names.get(first, first)
            if not isinstance(new, str):
                parts = [_view(tensor, each) for each in new]
            elif (
                once
                and first != name
                and isinstance(source, str)
                and tensor.layout.nbytes
                and self._is_tied_again(name, first)
            ):
                own[new], parts = source, []
            else:
                parts = [tensor._replace(name=new)]
            for part in parts:
                if kept.setdefault(part.name, part) is not part:
                    raise ValueError(
                        f"two tensors of the subtree would be named {quote(part.name)}"
                    )
        return list(kept.values()), own

    def files(self, specs: Sequence[TensorSpec]) -> dict[str, bytes]:
        """What `from_pretrained` needs beside these weights, as far as the step has it."""
        stored = self._pretrained.get("files", {})
        files = {name: json.loads(stored[name]) for name in _FILES if name in stored}
        if _FILES[0] in files and (floats := [each for each in specs if is_float(each.dtype)]):
            files[_FILES[0]]["dtype"] = max(floats, key=lambda each: each.nbytes).dtype.name
        return {name: f"{json.dumps(each, indent=2)}\n".encode() for name, each in files.items()}
