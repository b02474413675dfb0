"""Turns arrays into the parts of a file."""

from collections.abc import Mapping

from .._core.spans import Span
from .._core.spec import TensorSpec
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import Encoder, Format
from .._runtime.pacing import Pacer
from .placement import operand_part
from .plan import Plan, part


def add_bytes(plan: Plan, data: bytes | memoryview) -> None:
    if data:
        plan.add(part(plan.nbytes, Span.of_bytes(data), HOST, None))


def add_tensor(plan: Plan, encoder: Encoder, spec: TensorSpec, operand: Operand) -> None:
    prefix, layout = encoder.record(spec, fortran=operand.fortran)
    add_bytes(plan, prefix)
    plan.add(operand_part(plan.nbytes, operand, layout, spec.name))


def plan_file(format: Format, operands: Mapping[str, Operand], metadata: Mapping[str, str]) -> Plan:
    """A whole file. With many tensors, this is long enough to belong on a worker."""
    pacer = Pacer()
    specs = []
    for name, operand in operands.items():
        specs.append(TensorSpec(name, operand.dtype, operand.shape))
        pacer.breathe()
    stored = format.arrange(specs)
    encoder = format.encoder(specs, stored, metadata)
    plan = Plan()
    add_bytes(plan, encoder.start())
    for spec in stored:
        add_tensor(plan, encoder, spec, operands[spec.name])
        pacer.breathe()
    return plan
