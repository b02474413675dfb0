"""`convert`, and the checks that keep it from destroying its own source.

The target may be the source, unless that is HDF5 or would lose something that was not left out on
purpose. It may not be one of the source's shards, nor a checkpoint of which the source is one shard
among several.
"""

import errno
import os
from argparse import Namespace
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from .._core import (
    Casts,
    HostArray,
    StoredTensor,
    TensorSpec,
    is_complex,
    is_float,
    listing,
    quote,
    quote_path,
    without_marks,
)
from .._engine import Transfer
from .._formats import SAFETENSORS, Format, WriteOptions, by_name, by_suffix, holds_packed
from .._io import (
    Access,
    Folder,
    Source,
    Writing,
    expand,
    folder_at,
    local_path,
    resolve_target,
    url_label,
)
from .._log import is_row_shard
from .._native import first_rounded
from .._writing import Output, Pieces, Target, may_have_shards, resolve_folder
from . import terminal
from .contents import Contents, PieceReader, descriptor
from .process import run_transfer
from .selection import Selection, check_losses
from .subtree import Subtree


def _chooses(options: Namespace) -> bool:
    return bool(options.only or options.exclude or options.subtree is not None)


def _of_source(source: Source) -> object:
    """What tells a file from others, whatever it is called."""
    if source.status is not None:
        return _of_status(source.status)
    fd = descriptor(source)
    return source.label if fd is None else _of_status(os.fstat(fd))


def _of_status(status: os.stat_result) -> object:
    return status.st_dev, status.st_ino


def _of_place(place: str) -> object:
    if (path := local_path(place)) is None:
        return url_label(place)
    try:
        return _of_status(os.stat(expand(path)))
    except (OSError, ValueError):
        return object()


def _replaced(options: Namespace) -> set[object]:
    """The files through which whatever is at the target is read."""
    if options.shard_size is None:
        return {_of_place("/dev/stdout" if options.target == "-" else options.target)}
    return _of_checkpoint(options.target)


def _of_checkpoint(target: str) -> set[object]:
    save = resolve_folder(target, Access(None, None), Writing())
    return {_of_place(save.folder.at(name)) for name in (*save.index_names, save.single_name)}


def _is_a_part(options: Namespace, contents: Contents, replaced: set[object]) -> bool:
    if contents.is_row_folder:
        folder, name = os.path.split(
            os.path.realpath(expand(local_path(options.target) or options.target))
        )
        return is_row_shard(name) and _of_place(folder) == _of_place(options.source)
    if options.shard_size is not None or contents.files == [contents.records.opened]:
        return False
    return not replaced.isdisjoint(map(_of_source, [contents.records.opened, *contents.files]))


async def _replaced_shards(options: Namespace, transfer: Transfer) -> set[object]:
    sharded = options.shard_size is not None
    if not sharded and not may_have_shards(options.target):
        return set()
    save = resolve_folder(options.target, Access(None, None), Writing())
    names = await save.replaced_shards(transfer.proactor, sharded=sharded)
    return await transfer.proactor.offload(set, map(_of_place, map(save.folder.at, names)))


def _refuse_rounding(loss: str) -> None:
    raise ValueError(f"{loss}; choose a wider --dtype, or pass --allow-loss")


def _refuse_in_place(loss: str) -> None:
    raise ValueError(f"the target is the source, and {loss}; write another file")


async def check_target(options: Namespace, contents: Contents, losses: Sequence[str]) -> bool:
    """Refuse a target that would destroy the source, and say whether it is the source.

    No flag allows `losses` in place.
    """
    replaced, opened = _replaced(options), _of_source(contents.records.opened)
    if _is_a_part(options, contents, replaced):
        raise ValueError("the target is one of the source's own files; write another file")
    if options.shard_size is None and may_have_shards(options.target):  # which saving it removes
        indexes = _of_checkpoint(options.target) - replaced
        replaced |= indexes
        if opened in indexes and _chooses(options):
            losses = [*losses, "its shards would go, with the tensors that are not chosen"]
    if opened in (shards := await _replaced_shards(options, contents.records.transfer)):
        replaced.add(opened)
        if len(shards) > 1 or _chooses(options):
            losses = ["its shards would go, with the tensors that are not read", *losses]
    in_place = not contents.is_row_folder and opened in replaced
    if in_place:
        if contents.format.has_library:
            losses = [*losses, "its links, chunks and compression would be lost"]
        if not contents.format.writable:
            losses = [*losses, f"it would no longer be a {contents.format.name} file"]
        if losses:
            _refuse_in_place(losses[0])
    return in_place


_THE_REST = "convert the rest"
_NAMES_AS_STORED = (
    "the source records no transformers model there, so the weights keep their stored names; "
    "transformers 5 renames those of some models in memory, and other loaders then miss them, "
    "unless the export goes through its from_pretrained and save_pretrained"
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _export_folder(options: Namespace) -> Folder | None:
    """The target, if a subtree goes to a folder. That need not exist."""
    if options.subtree is None or options.target == "-":
        return None
    if options.shard_size is not None or options.format is not None:
        wanted = options.shard_size is not None
    elif (path := local_path(options.target)) is not None and os.path.exists(expand(path)):
        wanted = os.path.isdir(expand(path))
    else:
        wanted = by_suffix(resolve_target(options.target).name) is None
    return folder_at(options.target, Access()) if wanted else None


def _asked_format(options: Namespace, target: object) -> Format | None:
    """The format to write, or None for the source's own."""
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
        ("--shard-size", options.shard_size, format.shardable),
        ("--compress", options.compress, "compress" in format.options),
        ("--checksum", options.checksum, "checksum" in format.options),
    ):
        if given and not fits:
            raise ValueError(f"{flag} does not apply to {format.name}")


def _losses(
    contents: Contents, chosen: Sequence[StoredTensor], metadata: Collection[str], format: Format
) -> Iterator[str]:
    """What the source holds, and a file of this format cannot."""
    if contents.format.stores_names and not format.stores_names:
        renamed = [each.name for place, each in enumerate(chosen) if each.name != f"arr_{place}"]
        if renamed:
            yield f"{format.name} cannot hold names, only their order: {listing(renamed)}"
    if format is contents.format and (index := contents.index) and index.reshaped:
        left = {each.name for each in index.tensors} - {each.name for each in chosen}
        if changed := [what for name, what in index.reshaped if name not in left]:
            more = f" and {len(changed) - 3:,} more" * (len(changed) > 3)
            yield f"other programs would find {', '.join(changed[:3])}{more} in another layout"
    if "metadata" not in format.options:
        # That key only tells a loader of safetensors which framework wrote the file.
        lost = [key for key in metadata if key != "format" or contents.format is not SAFETENSORS]
        if lost:
            yield f"{format.name} cannot hold the metadata {listing(lost)}"


def _is_copied(tensor: StoredTensor, format: Format) -> bool:
    packed = tensor.packed
    return not tensor.error and (not packed or holds_packed(format, packed.name))


def _spec(tensor: StoredTensor, casts: Casts | None) -> TensorSpec:
    return tensor.spec if casts is None else casts.spec_of(tensor.spec)


_Refusal: TypeAlias = Callable[[str], None] | None
"""Raises for a loss that only the values show. None if that is allowed."""


def _item(
    writing: Transfer, values: PieceReader, tensor: StoredTensor, spec: TensorSpec, refuse: _Refusal
) -> tuple[TensorSpec, Pieces]:
    read, dtype = partial(values.pieces, tensor), spec.dtype
    if (
        not refuse
        or tensor.layout.dtype.kind not in "iu"
        or not (is_float(dtype) or is_complex(dtype))
    ):
        return spec, Pieces(tensor.layout.fortran, read)

    async def exactly(fortran: bool) -> AsyncGenerator[HostArray, None]:
        async with aclosing(read(fortran)) as pieces:
            async for piece in pieces:
                value = await writing.proactor.offload(first_rounded, piece, dtype)
                if value is not None:
                    refuse(
                        f"{dtype.name} would round the integer {value} in tensor {quote(spec.name)}"
                    )
                yield piece

    return spec, Pieces(tensor.layout.fortran, exactly)


async def _copy_records(
    writing: Transfer, contents: Contents, output: Output, casts: Casts | None, refuse: _Refusal
) -> None:
    """Pass on npy records as they come."""
    values = PieceReader(contents)
    await output.start(writing)
    async for tensor in contents.walk():
        await output.write(writing, [_item(writing, values, tensor, _spec(tensor, casts), refuse)])


async def _copy_listed(
    writing: Transfer,
    contents: Contents,
    chosen: list[StoredTensor],
    output: Output,
    refuse: _Refusal,
    *,
    twice: bool,
) -> None:
    """Copy the chosen tensors.

    With `twice`, the target may need the checksums before the values.
    """
    by_name = {tensor.name: tensor for tensor in chosen}
    order = [by_name[spec.name] for spec in output.order or ()]
    if not contents.seekable:
        offsets = [tensor.start for tensor in order]
        if twice or offsets != sorted(offsets):
            await contents.make_seekable()
    contents.records.transfer.meter.expect(sum(tensor.layout.nbytes for tensor in order))
    values = PieceReader(contents, order)
    items = [
        _item(writing, values, by_name[spec.name], spec, refuse) for spec in output.order or ()
    ]
    await output.start(writing, items if twice else None)
    await output.write(writing, items)


async def _convert(
    options: Namespace,
    target: object,
    format: Format | None,
    folder: Folder | None,
    contents: Contents,
) -> None:
    transfer = contents.records.transfer
    own = contents.format
    format = format or (own if own.writable else SAFETENSORS)
    _check_flags(options, format)
    casts = options.dtype and replace(options.dtype, floats_only=contents.format.stores_names)
    chosen, losses, kept, subtree = None, [], set(), None
    if contents.index is not None or format.needs_specs or _chooses(options):
        tensors = await contents.tensors()
        selection = Selection(options, contents)
        if options.subtree is not None:
            subtree = await transfer.proactor.offload(Subtree, options.subtree, contents, tensors)
            selection.narrow(subtree.holds)
        losses, chosen = contents.omitted(selection.takes), []
        for tensor in filter(lambda each: selection.takes(each.name), tensors):
            if _is_copied(tensor, format):
                chosen.append(tensor)
            elif tensor.packed and len(losses) < 8:
                losses.append(
                    f"{format.name} cannot hold tensor {quote(tensor.name)}, which is packed "
                    f"as {tensor.packed.name}"
                )
        kept = {each.name for each in chosen}
    metadata = await transfer.proactor.offload(without_marks, contents.metadata, kept)
    losses += _losses(contents, chosen or (), metadata, format)
    if subtree is not None and chosen is not None:
        chosen, metadata = subtree.renamed(chosen, metadata, once=format is SAFETENSORS)
        metadata = {"format": "pt", **metadata} if folder else metadata  # as transformers wants
        losses += subtree.losses * (not options.only) + subtree.misnamed
    others = [f"only tensors and metadata are copied, not {contents.not_read}"]
    in_place = await check_target(options, contents, losses + others * bool(contents.skipped))
    refuse = _refuse_in_place if in_place else None if options.allow_loss else _refuse_rounding
    wants_all = not options.only and subtree is None
    check_losses(options, losses + others * bool(contents.skipped and wants_all), _THE_REST)
    if format.repeats and chosen == []:
        raise ValueError(f"{contents.label} has no tensors, and npy needs at least one")
    checksum = options.checksum
    if checksum is None:
        checksum = (
            format is contents.format
            and format.shardable
            and any(tensor.checked for tensor in chosen or ())
        )
    wishes = WriteOptions(
        metadata if "metadata" in format.options else {}, checksum, options.compress
    )
    where = Target(target, format.name, wishes, Writing(), options.shard_size, None, named=True)
    specs = None if chosen is None else [_spec(each, casts) for each in chosen]
    files = subtree.files(specs or ()) if subtree and folder else {}
    try:
        if folder is not None:
            await folder.make(transfer.proactor)
        async with where.output() as output, transfer.counting("bytes_written") as writing:
            await output.open(writing, specs, any_order=True)
            if chosen is None:
                await _copy_records(writing, contents, output, casts, refuse)
            else:
                seeks = output.local and output.private
                twice = checksum and format.needs_specs and not seeks
                await _copy_listed(writing, contents, chosen, output, refuse, twice=twice)
            await contents.check_end()
            check_losses(options, contents.records.stray, _THE_REST)
            await output.prepare(writing)
        if folder is not None:
            for name, data in files.items():
                await folder.put(transfer.proactor, name, data, Writing())
            if subtree is not None and not subtree.recorded:
                terminal.tell("note", _NAMES_AS_STORED)
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = options.target
        raise


def run(options: Namespace) -> int:
    if (folder := _export_folder(options)) is not None and options.shard_size is None:
        options.target = folder.at("model.safetensors")
    target = terminal.endpoint(options.target, writing=True)
    format = _asked_format(options, target)
    run_transfer(options, partial(_convert, options, target, format, folder), options.source)
    return 0
