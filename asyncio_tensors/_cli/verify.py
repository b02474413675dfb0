"""`verify`."""

import math
from argparse import Namespace
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from .._core import EndOfTensors, FormatError, HostArray, TruncatedError, is_float, listing, quote
from .._reading import MissingShardError, RowsSource
from . import terminal
from .contents import Contents, PieceReader
from .process import explain, run_transfer
from .selection import check_losses


@dataclass
class _Findings:
    unread: list[str] = field(default_factory=list)
    tensors: int = 0
    nbytes: int = 0
    checksums: int = 0
    packed: list[str] = field(default_factory=list)
    rows: tuple[int, int] = (0, 0)  # of a log: those with a checksum, and all
    faults: list[str] = field(default_factory=list)

    def summary(self) -> str:
        if self.rows[0]:
            checked = "there is no gap, and {:,} of {:,} rows have a checksum, which matches"
            checked = checked.format(*self.rows)
        elif not self.checksums:
            checked = "there are no checksums, so damage to the values would not show"
        elif self.checksums == self.tensors:
            checked = "every checksum matches"
        else:
            checked = f"{self.checksums:,} with a checksum, which matches; the rest have none"
        tensors = terminal.counted(self.tensors, "tensor")
        return f"ok: read {tensors}, {terminal.size(self.nbytes)}; {checked}"


def _not_finite(values: HostArray) -> int:
    if values.dtype.names is not None:
        return sum(_not_finite(values[name]) for name in values.dtype.names)
    if not is_float(values.dtype) and values.dtype.kind != "c":
        return 0
    with np.errstate(invalid="ignore"):
        return values.size - int(np.count_nonzero(np.isfinite(values)))


async def _read_all(found: _Findings, finite: bool, contents: Contents) -> None:
    transfer = contents.records.transfer
    if isinstance(log := contents.records.source, RowsSource):
        checked, found.faults = await log.audit()
        found.rows = checked, sum(shard.count for shard in log.view.shards)
        if found.faults:
            found.unread = contents.omitted()
            return
    values = PieceReader(contents, contents.index.stored if contents.index else ())
    if contents.index is not None:
        transfer.meter.expect(sum(tensor.layout.nbytes for tensor in contents.index.tensors))
    async for tensor in contents.walk():
        if tensor.error:
            continue
        count = 0
        try:
            async with aclosing(values.pieces(tensor, tensor.layout.fortran)) as pieces:
                async for piece in pieces:
                    found.nbytes += piece.nbytes
                    if finite:
                        count += await transfer.proactor.offload(_not_finite, piece)
        except TruncatedError:
            raise
        except FormatError as error:  # the others may be whole
            found.faults.append(explain(error))
        if count:
            what = f"{count:,} of {math.prod(tensor.layout.shape):,} values are NaN or infinite"
            found.faults.append(f"{contents.label}: in tensor {quote(tensor.name)}, {what}")
        found.packed += [tensor.name] * (finite and tensor.packed is not None)
        found.tensors += 1
        found.checksums += tensor.checked
    await contents.check_end()
    found.unread = contents.omitted()
    if contents.records.padded:
        found.unread.append(f"{contents.label}: bytes follow the last tensor, all of them zero")
    if found.packed:
        found.unread.append(
            f"{contents.label}: --finite cannot look into the packed {listing(found.packed)}"
        )


def run(options: Namespace) -> int:
    found = _Findings()
    try:
        run_transfer(options, partial(_read_all, found, options.finite), options.source)
    except (FormatError, EndOfTensors, MissingShardError) as error:
        found.faults.append(explain(error))
    try:
        check_losses(options, found.unread, "verify the rest")
    except ValueError as error:
        found.faults.append(explain(error))
    for fault in found.faults:
        terminal.tell("error", fault)
    if found.faults:
        return 1
    summary = found.summary() + "; no NaN or infinity was found" * options.finite
    terminal.show([summary, *(f"not verified: {each}" for each in found.unread)])
    return 0
