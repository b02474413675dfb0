"""Tools for testing code that moves tensors."""

from .._core import publish as _publish
from ._backends import Backend
from ._compare import assert_close
from ._conformance import check_range_readable, check_readable, check_writable
from ._faulty import FaultyStream
from ._golden import read_golden, write_golden
from ._models import Case, check_model
from ._proxy import Link, TcpProxy
from ._random import random_tensor
from ._simulated import SimulatedDevice

__all__ = [
    "Backend",
    "Case",
    "FaultyStream",
    "Link",
    "SimulatedDevice",
    "TcpProxy",
    "assert_close",
    "check_model",
    "check_range_readable",
    "check_readable",
    "check_writable",
    "random_tensor",
    "read_golden",
    "write_golden",
]

_publish(globals())
