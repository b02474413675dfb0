"""`save`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from .._core import (
    Array,
    Casts,
    DTypes,
    HostArray,
    Limits,
    Overflow,
    check_name,
    flatten,
    is_quick,
    is_variable,
    quote,
)
from .._devices import Operand, is_plain_array, operand
from .._formats import WriteOptions
from .._io import Writing
from .._runtime import (
    LoopScheduler,
    Proactor,
    current_scheduler,
    on_calling_thread,
    pace,
)
from .._writing import Target, TargetLike, checked_metadata, save_all
from .operation import Operation, Progress
from .pool import ProactorPool, inner_pool


async def plain_tensors(
    data: Mapping[str, Array], proactor: Callable[[], Proactor]
) -> tuple[dict[str, HostArray | Operand], dict[str, str]]:
    """The plain tensors to write, and the metadata for those of varying length."""
    arrays: dict[str, HostArray | Operand] = {}
    on_gpu = False
    if not isinstance(data, dict) and not isinstance(current_scheduler(), LoopScheduler):
        data = on_calling_thread(dict, data)  # its lookups may be the user's code
    for name in list(data):
        if type(name) is not str:
            check_name(name)
        if is_plain_array(array := data[name]) and not array.dtype.hasobject:
            arrays[name] = array
        elif is_variable(array):
            return await _flattened(dict(data), proactor)
        else:
            described = arrays[name] = operand(array, f"data[{quote(name)}]")
            on_gpu |= described.span.gpu is not None
        if not len(arrays) & 63 and not on_gpu:  # another task may change the current CUDA stream
            await pace()
    return arrays, {}


async def _flattened(
    data: dict[str, Array], proactor: Callable[[], Proactor]
) -> tuple[dict[str, HostArray | Operand], dict[str, str]]:
    for name in data:
        check_name(name)
    if all(map(is_quick, data.values())):
        flat, marks = flatten(data)
    else:
        flat, marks = await proactor().offload(flatten, data)
    return (await plain_tensors(flat, proactor))[0], marks


async def save(
    target: TargetLike,
    data: Array | Mapping[str, Array],
    *,
    dtype: DTypes = None,
    overflow: Overflow = "error",
    metadata: Mapping[str, str] | None = None,
    durable: bool | None = None,
    checksum: bool = False,
    atomic: bool = True,
    compress: bool = False,
    max_shard_bytes: int | None = None,
    layout: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> None:
    """Write an array, or a mapping of names to arrays.

    The format is `format`, else that of the target's suffix, else npy for an array and
    safetensors for a mapping. A regular file or an object in a bucket is replaced in one step, so
    whatever fails, it is the old one or the new one. Do not change the arrays until this returns.

    A FIFO or `/dev/stdout` is written in place, and a buffer from its start. npy stores no names,
    so it takes a mapping only if they are `arr_0`, `arr_1` and so on.

    Args:
        target: A path, a bucket's URL, a writable buffer, a binary file object, a socket, an
            `asyncio.StreamWriter`, an anyio or trio byte stream, or a `Writable`.
        data: Arrays of NumPy, CuPy, torch or DLPack, with any strides. A mapping may also have
            `Ragged`s and text, for safetensors or HDF5.
        dtype: Cast the values on the way. For a mapping, one dtype applies to the floating-point
            tensors alone; or give a dtype for some tensors by name.
        metadata: Strings to store beside the tensors, in safetensors or HDF5.
        durable: Whether to wait until the file and its folder entry are on the disk. By default
            only a file that replaces another is synced, so that a power cut leaves one of them.
            With False nothing is, and a power cut may lose both.
        checksum: Store one for each tensor, which is verified whenever that is read whole, and for
            any region of one of up to 8 MiB. If the target cannot seek, the arrays are read twice.
        atomic: If false, write the file in place, for mounts that cannot rename.
        compress: Deflate the members of an npz file.
        max_shard_bytes: Write a folder of safetensors shards with an index, as Hugging Face does.
            A larger tensor has a shard to itself. A target such as `folder/name.safetensors`
            names them `name` in place of `model`. Their metadata has `"format": "pt"` by default.
        layout: "one" for Samsung ONE's layout of an HDF5 file.
        format: "npy", "npz", "safetensors", "hdf5" or "megengine".
        limits: Its `max_tensor_bytes` and `max_tensors` are checked before anything is written.
        overflow, storage_options, pool, progress: As for `load`.

    Raises:
        FormatError: The format cannot hold a dtype. Nothing is cast without `dtype`.
        io.UnsupportedOperation: The target cannot seek where the format must, or cannot be
            synced for `durable`.
    """
    if isinstance(data, (str, os.PathLike, list, tuple)):
        hint = "give each a name" if isinstance(data, (list, tuple)) else "the target comes first"
        raise TypeError(
            f"data must be an array or a mapping of arrays, not {type(data).__name__}; {hint}"
        )
    named = isinstance(data, Mapping)
    options = WriteOptions(checked_metadata(metadata), checksum, compress, layout)
    writing = Writing(durable=durable, atomic=atomic)
    where = Target(target, format, options, writing, max_shard_bytes, storage_options, named=named)
    arrays, marks = (
        await plain_tensors(data, inner_pool(pool).choose)
        if named
        else ({"arr_0": operand(data, "data")}, {})
    )
    if marks:
        where.add_metadata(marks)
    if (casts := Casts.of(dtype, floats_only=named)) is not None:
        casts.check_names(arrays, "data")
    async with Operation("bytes_written", pool, limits, progress, overflow) as operation:
        await operation.locate([each for each in arrays.values() if type(each) is Operand])
        async with where.output() as output:
            await operation.run(where.place, save_all, output, where.format, arrays, casts)
            operation.report()
