"""A log's marker, journals, shards and values. An input is a file's number and its new content."""

import asyncio
import logging
import math
import tempfile
import zlib
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._io import Access
from asyncio_tensors._log.folder import log_folder
from asyncio_tensors._log.retention import Policy
from asyncio_tensors._log.tail import Tail
from asyncio_tensors._log.writer import LogWriter
from asyncio_tensors._runtime import block_on, default_pool

from . import common

TOKENS = [
    *b'"version" "columns" "default" "inherited" "producers" "rows" "sealed" "text" "O"'.split(),
    *b'"since" "batches" "owners" "used" "recent" "end"'.split(),
    b"[null]",
    b"[[0, 0]]",
    b"\n",
    *common.JSON_TOKENS,
]
ROWS = 4


@cache
def _files():
    async def write(folder):
        for first, defaults in ((0, None), (2, {"label": "é"})):
            async with ingest.ShardWriter(folder, defaults=defaults) as sink:
                for n in (first, first + 1):
                    batch = {"id": np.array([n]), "tokens": [np.arange(n, dtype="i2")]}
                    await sink.append(batch, producer="p", sequence=n)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(write(folder))
        paths = sorted(Path(folder).rglob("*.[nj]*"))
        return [(path.relative_to(folder), path.read_bytes()) for path in paths]


def seeds():
    return [bytes([number]) + data for number, (_, data) in enumerate(_files())]


def _checked(line):
    """With its checksum right again, so that the parser looks further."""
    if not line.startswith(b'{"check": "'):
        return line
    return b'{"check": "%08x", %b' % (zlib.crc32(line[22:]), line[22:])


def mutate(data, bytewise, choice):
    if data[1:2] == b"{":
        text = common.mutate_text(data[1:], bytewise, choice, TOKENS)
        return data[:1] + b"".join(map(_checked, text.splitlines(keepends=True)))
    return data[:1] + common.mutate_in_place(data[1:], bytewise, choice)


def _follow(folder):
    tail = Tail(log_folder(folder, Access(), default_pool().choose()), None)
    for _ in range(ROWS):
        block_on(tail.poll, ROWS)


def _recover(folder):
    with closing(LogWriter(folder, Policy(*[math.inf] * 4))) as writer, writer.turn():
        pass


def _verified(folder):
    """Rows that are given must be those that were stored."""
    ids = next(iter(at.sync.load_dict(folder, limits=common.LIMITS).values())).tobytes()
    assert ids in np.arange(ROWS).tobytes()
    return len(ids) == 8 * ROWS


def check(data):
    files, accepted = _files(), False
    logging.getLogger("asyncio_tensors.ingest").disabled = True
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "values").mkdir()
            for number, (name, content) in enumerate(files):
                chosen = data and number == data[0] % len(files)
                Path(folder, name).write_bytes(data[1:] if chosen else content)
            for use in (_verified, _follow, _recover):
                try:
                    accepted |= bool(use(folder))
                except (at.TensorIOError, FileNotFoundError):
                    pass
                except ValueError as error:
                    assert "no rows yet" in str(error)  # noqa: PT017
    finally:
        logging.getLogger("asyncio_tensors.ingest").disabled = False
    return accepted
