"""`golden`."""

import os
import secrets
from argparse import Namespace
from functools import partial

from ..testing._golden import write_golden
from . import terminal
from .process import run_transfer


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
    shapes = dict(options.shape)
    work = partial(write_golden, model, prefix, seed=seed, shapes=shapes, backend=options.backend)
    case = run_transfer(options, work, progress=False)
    files = [("input", "input", case.inputs), ("expected", "output", case.outputs)]
    for kind, noun, arrays in files:
        path = terminal.name(f"{prefix}.{kind}.h5")
        terminal.show([f"{path}: {terminal.counted(len(arrays), noun)}, seed {seed}"])
    return 0
