"""`verify`."""

from argparse import Namespace
from contextlib import aclosing
from dataclasses import dataclass, field

from .._core import EndOfTensors, FormatError, TruncatedError
from .._engine import Transfer
from .._files import MissingShardError, PieceReader, open_contents
from . import terminal
from .process import explain, run_transfer


@dataclass
class _Findings:
    label: str = ""
    left_out: str = ""
    tensors: int = 0
    nbytes: int = 0
    checksums: int = 0
    faults: list[str] = field(default_factory=list)

    def summary(self) -> str:
        if not self.checksums:
            checked = "there are no checksums, so damage to the values would not show"
        elif self.checksums == self.tensors:
            checked = "every checksum matches"
        else:
            checked = f"{self.checksums:,} with a checksum, which matches; the rest have none"
        tensors = terminal.counted(self.tensors, "tensor")
        return f"ok: read {tensors}, {terminal.size(self.nbytes)}; {checked}"


async def _read_all(transfer: Transfer, source: object, found: _Findings) -> None:
    async with open_contents(transfer, source) as contents:
        found.label, found.left_out = contents.label, contents.not_read(contents.left_out)
        values = PieceReader(contents, contents.index.stored if contents.index else ())
        if contents.index is not None:
            transfer.meter.expect(sum(tensor.layout.nbytes for tensor in contents.index.tensors))
        async for tensor in contents.walk():
            try:
                async with aclosing(values.pieces(tensor, tensor.layout.fortran)) as pieces:
                    async for piece in pieces:
                        found.nbytes += piece.nbytes
            except TruncatedError:
                raise
            except FormatError as error:  # the others may be whole
                found.faults.append(explain(error))
            found.tensors += 1
            found.checksums += tensor.checked
        await contents.check_end()
        found.faults += contents.stray


def run(options: Namespace) -> int:
    found = _Findings()
    try:
        run_transfer(options, _read_all, terminal.endpoint(options.source, writing=False), found)
    except (FormatError, EndOfTensors, MissingShardError) as error:
        found.faults.append(explain(error))
    if found.left_out:
        terminal.tell("warning", f"{found.label}: not read: {found.left_out}")
    for fault in found.faults:
        terminal.tell("error", fault)
    if found.faults:
        return 1
    terminal.show([found.summary()])
    return 0
