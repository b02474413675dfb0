"""`convert`."""

import errno
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

from .._api.targets import Target
from .._core.spec import TensorSpec
from .._core.text import listing, quote, quote_path
from .._formats import SAFETENSORS, by_name, by_suffix
from .._formats.base import Extent, Format, Options
from .._runtime.homes import current_home
from .._streams.file_sinks import Writing
from .._streams.resolve import local_path, resolve_target
from .._transfer.context import Meter, Transfer
from .._transfer.output import Output, Pieces
from . import terminal
from .contents import Contents, open_contents, run_transfer
from .in_place import check_target
from .selection import Selection
from .values import Values

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _asked_format(options: Namespace, target: object) -> Format | None:
    """None stands for the source's own."""
    sharded, path = options.shard_size is not None, local_path(target)
    if sharded and options.target == "-":
        raise ValueError("--shard-size needs a folder, not standard output")
    if not sharded and path is not None and (os.path.isdir(path) or options.target[-1:] == os.sep):
        raise ValueError(f"{quote_path(path)} is a folder; name a file, or pass --shard-size")
    if options.format is not None:
        return by_name(options.format)
    if options.target == "-":
        return None
    if format := by_suffix(resolve_target(target).name) or (SAFETENSORS if sharded else None):
        return format
    raise ValueError(
        "the target's suffix is not .npy, .npz, .safetensors or .h5; name its format with --format"
    )


def _check_flags(options: Namespace, format: Format) -> None:
    for flag, given, fits in (
        ("--shard-size", options.shard_size, format is SAFETENSORS),
        ("--compress", options.compress, "compress" in format.options),
        ("--checksum", options.checksum, "checksum" in format.options),
    ):
        if given and not fits:
            raise ValueError(f"{flag} does not apply to {format.name}")


def _losses(contents: Contents, chosen: Sequence[Extent], format: Format) -> Iterator[str]:
    if format.repeats and not contents.format.repeats:
        renamed = [each.name for place, each in enumerate(chosen) if each.name != f"arr_{place}"]
        if renamed:
            yield f"{format.name} cannot hold names, only their order: {listing(renamed)}"
    if contents.metadata and "metadata" not in format.options:
        yield f"{format.name} cannot hold the metadata {listing(contents.metadata)}"
    if contents.passed_over:
        yield f"only tensors and metadata are copied, not {contents.left_out()}"


def _spec(extent: Extent) -> TensorSpec:
    return TensorSpec(extent.name, extent.layout.dtype, extent.layout.shape)


def _item(values: Values, extent: Extent) -> tuple[TensorSpec, Pieces]:
    return _spec(extent), Pieces(extent.layout.fortran, partial(values.pieces, extent))


async def _copy_records(writing: Transfer, contents: Contents, output: Output) -> None:
    """Pass on npy records as they come."""
    values = Values(contents)
    await output.start(writing)
    async for extent in contents.walk():
        await output.write(writing, [_item(values, extent)])


async def _copy_listed(
    writing: Transfer, contents: Contents, chosen: list[Extent], output: Output, *, twice: bool
) -> None:
    """With `twice`, the target may need the checksums before the values."""
    by_name = {extent.name: extent for extent in chosen}
    order = [by_name[spec.name] for spec in output.order or ()]
    if not contents.seekable:
        offsets = [extent.offset for extent in order]
        if twice or offsets != sorted(offsets):
            await contents.make_seekable()
    contents.records.transfer.meter.expect(sum(extent.layout.nbytes for extent in order))
    values = Values(contents, order)
    items = [_item(values, extent) for extent in order]
    await output.start(writing, items if twice else None)
    await output.write(writing, items)


async def _convert(
    transfer: Transfer, options: Namespace, source: object, target: object, format: Format | None
) -> list[str]:
    async with open_contents(transfer, source) as contents:
        format = format or contents.format
        _check_flags(options, format)
        chosen = None
        declares = format.name not in ("npy", "npz")  # its header lists every tensor
        if contents.extents is not None or declares or options.only or options.exclude:
            extents = await contents.index()
            selection = Selection(options, (extent.name for extent in extents))
            chosen = [extent for extent in extents if selection.takes(extent.name)]
            for extent in chosen:
                if extent.refusal is not None:
                    what = f"{contents.label}: tensor {quote(extent.name)} {extent.refusal}"
                    raise ValueError(f"{what}; --exclude would leave it out")
            if format.repeats and not chosen:
                raise ValueError(f"{contents.label} has no tensors, and npy needs at least one")
        losses = list(_losses(contents, chosen or (), format))
        check_target(options, contents, losses)
        checksum = options.checksum
        if checksum is None:
            checksum = format is contents.format is SAFETENSORS and any(
                extent.coding for extent in chosen or ()
            )
        metadata = contents.metadata if "metadata" in format.options else {}
        wishes = Options(metadata, checksum, options.compress)
        where = Target(target, format.name, wishes, Writing(), options.shard_size, None, named=True)
        specs = None if chosen is None else list(map(_spec, chosen))
        output = await where.output(transfer.proactor, specs, any_order=True)
        meter = Meter(transfer.pool, "bytes_written")
        writing = Transfer(transfer.pool, transfer.proactor, transfer.limits, meter)
        try:
            async with writing:
                await output.open(writing)
                if chosen is None:
                    await _copy_records(writing, contents, output)
                else:
                    twice = (
                        checksum and format is SAFETENSORS and not (output.local and output.private)
                    )
                    await _copy_listed(writing, contents, chosen, output, twice=twice)
                await contents.check_end()
                await output.finish(writing)
            await current_home().checkpoint()  # the last moment at which the old file can be kept
            await output.commit()
        except OSError as error:
            if error.errno in _NO_ROOM and error.filename is None:
                error.filename = options.target
            raise
        finally:
            await output.aclose()
    return losses


def run(options: Namespace) -> int:
    source = terminal.endpoint(options.source, writing=False)
    target = terminal.endpoint(options.target, writing=True)
    format = _asked_format(options, target)
    for loss in run_transfer(options, _convert, options, source, target, format):
        terminal.tell("warning", loss)
    return 0
