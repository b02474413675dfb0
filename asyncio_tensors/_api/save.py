"""`save`."""

import os
from collections.abc import Mapping
from typing import Any

from .._core.dtypes import Array
from .._core.limits import Limits, check_tensor_bytes, check_tensor_count
from .._core.spec import TensorSpec
from .._devices.operands import Operand, operand
from .._formats.base import Options
from .._runtime.homes import current_home
from .._runtime.pacing import Pacer
from .._streams.file_sinks import Writing
from .._transfer.context import Transfer
from .._transfer.output import Output
from .call import Call
from .load import named_operands
from .pool import ProactorPool
from .progress import Progress
from .targets import Target, TargetLike, checked_metadata

_NO_NAMES = 'npy cannot store names; for a mapping, use format="safetensors" or "npz"'


async def _write_file(
    transfer: Transfer, target: Target, operands: Mapping[str, Operand], opened: list[Output]
) -> None:
    specs: list[TensorSpec] = []
    total, pacer = 0, Pacer()
    check_tensor_count(transfer.limits, len(operands))
    for name, source in operands.items():
        if target.format.repeats and name != f"arr_{len(specs)}":
            raise ValueError(_NO_NAMES)
        specs.append(TensorSpec(name, source.dtype, source.shape))
        check_tensor_bytes(transfer.limits, name, source.span.nbytes, verified=True)
        total += source.span.nbytes
        await pacer.step()
    output = await target.output(transfer.proactor, specs, any_order=True)
    transfer.meter.expect(total)
    items = [(spec, operands[spec.name]) for spec in output.order or ()]
    opened.append(output)
    await output.open(transfer)
    await output.start(transfer, items)
    await output.write(transfer, items)
    await output.finish(transfer)


async def save(
    target: TargetLike,
    data: Array | Mapping[str, Array],
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = False,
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

    Args:
        target: A path, a bucket's URL, a writable buffer, a binary file object, a socket, an
            `asyncio.StreamWriter`, an anyio or trio byte stream, or a `Writable`.
        data: Arrays of NumPy, CuPy, torch or DLPack, with any strides.
        metadata: Strings to store beside the tensors, in safetensors or HDF5.
        durable: Also wait until the file and its folder entry are on the disk.
        checksum: Store one for each tensor, which is verified whenever that is read whole.
        atomic: If false, write the file in place, for mounts that cannot rename.
        compress: Deflate the members of an npz file.
        max_shard_bytes: Write a folder of safetensors shards with an index, as Hugging Face does.
        layout: "one" for Samsung ONE's layout of an HDF5 file.
        format: "npy", "npz", "safetensors", "hdf5" or "megengine".
        limits: Its `max_tensor_bytes` and `max_tensors` are checked before anything is written.
        storage_options, pool, progress: As for `load`.

    Raises:
        FormatError: The format cannot hold a dtype. Nothing is ever cast.
        io.UnsupportedOperation: The target cannot seek where the format must, or cannot be
            synced for `durable`.
    """
    if isinstance(data, (str, os.PathLike, list, tuple)):
        hint = "give each a name" if isinstance(data, (list, tuple)) else "the target comes first"
        raise TypeError(
            f"data must be an array or a mapping of arrays, not {type(data).__name__}; {hint}"
        )
    named = isinstance(data, Mapping)
    options = Options(checked_metadata(metadata), checksum, compress, layout)
    writing = Writing(durable=durable, atomic=atomic)
    where = Target(target, format, options, writing, max_shard_bytes, storage_options, named=named)
    if named:
        operands = await named_operands(data, "data", writable=False)
    else:
        operands = {"arr_0": operand(data, "data")}
    if where.format.repeats and not operands:
        raise ValueError(_NO_NAMES)
    opened: list[Output] = []
    async with Call("bytes_written", pool, limits, progress) as call:
        await call.locate(operands.values())
        try:
            await call.run(call.bound(_write_file, where, operands, opened), tied=where.tied)
            call.report()
            await current_home().checkpoint()  # the last moment at which the old file can be kept
            await opened[0].commit()
        finally:
            for output in opened:
                await output.aclose()
