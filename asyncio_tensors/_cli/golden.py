"""`golden`."""

import os
import secrets
from argparse import Namespace
from functools import partial

from .._api import Operation
from .._runtime import Place, block_on
from ..testing._golden import write_golden
from ..testing._models import Case
from . import terminal


async def _record(model: str | bytes, prefix: str, seed: int, options: Namespace) -> Case:
    shapes = dict(options.shape)
    work = partial(write_golden, model, prefix, seed=seed, shapes=shapes, backend=options.backend)
    async with Operation("bytes_written", None, None, None) as operation:
        return await operation.execute(Place.POOL_LOOP, work)


def run(options: Namespace) -> int:
    model, prefix = options.model, options.prefix
    if prefix == "-":
        raise ValueError("golden writes two files, so --prefix cannot be standard output")
    if model == "-":
        if prefix is None:
            raise ValueError("a model on standard input needs --prefix")
        model = terminal.endpoint(model, writing=False).read()
    elif prefix is None:
        prefix = os.path.splitext(model)[0]
    seed = secrets.randbits(32) if options.seed is None else options.seed
    case = block_on(_record, model, prefix, seed, options)
    files = [("input", "input", case.inputs), ("expected", "output", case.outputs)]
    for kind, noun, arrays in files:
        path = terminal.name(f"{prefix}.{kind}.h5")
        terminal.show([f"{path}: {terminal.counted(len(arrays), noun)}, seed {seed}"])
    return 0
