"""Turns the arguments of `save` and `open_writer` into an output."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeAlias

from .._core import (
    Casts,
    DType,
    FormatError,
    HostArray,
    TensorSpec,
    check_tensor_bytes,
    check_tensor_count,
    packed_type,
    quote,
    trusted_spec,
    whole_number,
)
from .._devices import Operand
from .._engine import Transfer
from .._formats import (
    NPY,
    PACKED_BITS,
    SAFETENSORS,
    Format,
    WriteOptions,
    by_name,
    by_suffix,
    supporting,
)
from .._io import Access, Writing, resolve_target
from .._runtime import pace
from .output import Output, Values
from .replacing import Replacement, may_have_shards, resolve_folder
from .sharded_output import CheckpointOutput, ShardedOutput

TargetLike: TypeAlias = object
"""A path, a bucket's URL, a writable buffer, a binary file, a socket, or a byte stream."""


_NO_NAMES = 'npy cannot store names; for a mapping, use format="safetensors" or "npz"'
_NUMBERED = re.compile(r"arr_[0-9]+")
_FOREIGN_NAME = re.compile(
    r"(\.(pth?|ckpt|pkl|pickle|joblib|gguf|onnx|tflite|pb|keras|msgpack|mat|nc|zarr|parquet|arrow"
    r"|nemo|distcp|pte|pdparams|tfrecords?|feather|csv|json|txt|t?gz|bz2|xz|lzma|zst|lz4|zip|7z|tar)"
    r"|pytorch_model[^/]*\.bin)$",
    re.IGNORECASE,
)
"""Names that other programs would take for a format that is not written here."""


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
    """The checked arguments of a save. It does no I/O. `named` tensors prefer safetensors."""

    def __init__(
        self,
        target: TargetLike,
        format: str | None,
        options: WriteOptions,
        writing: Writing,
        max_shard_bytes: int | None,
        storage_options: Mapping[str, Any] | None,
        *,
        named: bool,
    ) -> None:
        access = Access(None, storage_options)
        self._opener = resolve_target(target, access, writing)
        self.place, self.small = self._opener.place, self._opener.small
        sharded = max_shard_bytes is not None
        usual = SAFETENSORS if sharded or (named and not writing.append) else NPY
        self.format = (
            by_name(format) if format is not None else by_suffix(self._opener.name) or usual
        )
        self._options = options
        self._durable = bool(writing.durable)
        self._save: Replacement | None = None
        self._shard_bytes: int | None = None
        name = self.format.name
        if not self.format.writable:
            raise ValueError(f"{name} files are read, but not written; use safetensors")
        for field in fields(options):
            if getattr(options, field.name) and field.name not in self.format.options:
                raise ValueError(
                    f"{name} does not support {field.name}; use {supporting(field.name)}"
                )
        self._by_default = format is None and by_suffix(self._opener.name) is None
        by_path = isinstance(target, (str, os.PathLike)) and not sharded
        if self._by_default and by_path and (foreign := _FOREIGN_NAME.search(self._opener.name)):
            raise ValueError(
                f"the target's name ends in {quote(foreign[0])}, which is not a format that is "
                f'written here; name it {self.format.suffixes[0]}, or pass format="{name}"'
            )
        if writing.append and not self.format.repeats:
            raise ValueError(f"only npy can be appended to, not {name}")
        if sharded:
            if not self.format.shardable:
                raise ValueError(f"only safetensors can be sharded, not {name}")
            self._shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
        if sharded or (by_path and self.format.shardable and may_have_shards(self._opener.name)):
            self._save = resolve_folder(target, access, writing)

    def check_name(self, name: str) -> None:
        """Raise if a writer would drop it, in a format that nobody asked for."""
        if self._by_default and not self.format.stores_names and not _NUMBERED.fullmatch(name):
            raise ValueError(
                f"npy cannot store the name {quote(name)}; to keep names, pass specs= or "
                'format="npz", or to drop them, format="npy"'
            )

    def add_metadata(self, marks: Mapping[str, str]) -> None:
        """For tensors of varying length."""
        if "metadata" not in self.format.options:
            raise ValueError("rows of varying length and text need safetensors or HDF5")
        self._options = replace(self._options, metadata={**self._options.metadata, **marks})

    def output(self, *, write_behind: bool = False) -> Output:
        save, how = self._save, {"write_behind": write_behind, "durable": self._durable}
        if save is None:
            return Output(self._opener, self.format, self._options, **how)
        if self._shard_bytes is None:
            return CheckpointOutput(save, self.format, self._options, **how)
        return ShardedOutput(save, self.format, self._options, self._shard_bytes, **how)


def stored_dtype(format: Format, casts: Casts | None, name: str, dtype: DType) -> DType:
    """What a tensor is stored as. Raises if it is packed, and its type would be lost."""
    if (packed := packed_type(dtype)) is None:
        return dtype if casts is None else casts.dtype_of(name, dtype)
    if casts is not None and (name in casts.by_name or not casts.floats_only):
        casts.dtype_of(name, dtype, packed)
    if format is not SAFETENSORS or packed not in PACKED_BITS:
        raise FormatError(
            f"tensor {quote(name)} is packed as {packed}, which {format.name} cannot hold; "
            'to store its bare bytes, pass array.view("uint8")'
        )
    return dtype


async def save_all(
    transfer: Transfer,
    output: Output,
    format: Format,
    arrays: Mapping[str, HostArray | Operand],
    casts: Casts | None,
) -> None:
    """Everything but the commit."""
    limits, total = transfer.limits, 0
    items: dict[str, tuple[TensorSpec, Values]] = {}
    check_tensor_count(limits, len(arrays))
    if not format.stores_names and (
        not arrays or any(name != f"arr_{number}" for number, name in enumerate(arrays))
    ):
        raise ValueError(_NO_NAMES)
    for name, array in arrays.items():
        dtype = array.dtype
        if casts is not None or dtype.metadata:
            dtype = stored_dtype(format, casts, name, dtype)
        items[name] = (spec := trusted_spec(name, dtype, array.shape)), array
        total += array.nbytes if casts is None else spec.nbytes
        if limits.max_tensor_bytes is not None:
            check_tensor_bytes(limits, name, spec.nbytes, verified=True)
        if not len(items) & 255:
            await pace()
    specs = [spec for spec, _ in items.values()]
    await output.open(transfer, specs, any_order=True)
    transfer.meter.expect(total)
    ordered = (
        list(items.values())
        if output.order is specs
        else [items[spec.name] for spec in output.order or ()]
    )
    await transfer.proactor.on_loop_if(not output.local, output.write_all, transfer, ordered)
