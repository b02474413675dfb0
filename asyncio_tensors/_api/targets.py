"""Turns the arguments of `save` and `open_writer` into an output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeAlias

from .._core.arguments import whole_number
from .._core.spec import TensorSpec
from .._core.text import quote
from .._formats import NPY, SAFETENSORS, by_name, by_suffix, supporting
from .._formats.base import Options
from .._runtime.proactor import Proactor
from .._runtime.tasks import wait
from .._streams.file_sinks import Writing
from .._streams.folders import resolve_folder
from .._streams.remote import Access
from .._streams.resolve import resolve_target
from .._transfer.output import INLINE_TENSORS, FileOutput, Output
from .._transfer.sharded_output import ShardedOutput

TargetLike: TypeAlias = object
"""A path, a bucket's URL, a writable buffer, a binary file, a socket, or a byte stream."""


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata maps str to str, not {quote(key)} to {quote(value)}")
    return dict(metadata or {})


def checked_specs(specs: Iterable[TensorSpec] | Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    named = {}
    for spec in specs.values() if isinstance(specs, Mapping) else specs:
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"specs must be TensorSpecs, not {type(spec).__name__}")
        if spec.name in named:
            raise ValueError(f"specs has the name {quote(spec.name)} twice")
        named[spec.name] = spec
    return named


class Target:
    """Making one checks the arguments, and touches nothing. `named` tensors prefer safetensors."""

    def __init__(
        self,
        target: TargetLike,
        format: str | None,
        options: Options,
        writing: Writing,
        max_shard_bytes: int | None,
        storage_options: Mapping[str, Any] | None,
        *,
        named: bool,
    ) -> None:
        access = Access(None, storage_options)
        self._opener = resolve_target(target, access, writing)
        self.tied, self.small = self._opener.tied, self._opener.small
        sharded = max_shard_bytes is not None
        usual = SAFETENSORS if sharded or (named and not writing.append) else NPY
        self.format = (
            by_name(format) if format is not None else by_suffix(self._opener.name) or usual
        )
        self._options = options
        self._shards = None
        name = self.format.name
        for field in fields(options):
            if getattr(options, field.name) and field.name not in self.format.options:
                raise ValueError(
                    f"{name} does not support {field.name}; use {supporting(field.name)}"
                )
        if writing.append and not self.format.repeats:
            raise ValueError(f"only npy can be appended to, not {name}")
        if sharded:
            if self.format is not SAFETENSORS:
                raise ValueError(f"only safetensors can be sharded, not {name}")
            size = whole_number("max_shard_bytes", max_shard_bytes, least=1)
            self._shards = (resolve_folder(target, access, writing), size)

    def _make(self, specs: Sequence[TensorSpec] | None, any_order: bool) -> Output:
        if self._shards is not None:
            folder, size = self._shards
            return ShardedOutput(folder, specs, self._options, size, any_order=any_order)
        encoder = self.format.encoder(specs, self._options, any_order=any_order)
        return FileOutput(self._opener, encoder)

    async def output(
        self, proactor: Proactor, specs: Sequence[TensorSpec] | None, *, any_order: bool
    ) -> Output:
        """An output that is not open yet. What the format cannot hold is refused here."""
        if len(specs or ()) <= INLINE_TENSORS and not self.format.needs_seeking:
            return self._make(specs, any_order)
        return await wait(proactor.waiters.submit(self._make, specs, any_order))
