import io
import os
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

import pytest

from asyncio_tensors._cli import contents as values
from asyncio_tensors._cli import main
from asyncio_tensors._cli.arguments import TOKEN_VARIABLE


class Result(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    def succeeded(self):
        assert (self.status, self.err) == (0, "")
        return self

    def failed(self, *parts, status=2):
        assert (self.status, self.data) == (status, b"")
        [line] = self.err.splitlines()
        assert line.startswith("asyncio-tensors: error: ")
        for part in parts:
            assert part in line


def _feed(fd, data):
    with suppress(BrokenPipeError), open(fd, "wb") as pipe:
        pipe.write(data)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. `stdin` comes through a real pipe."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)

    def run(*arguments, stdin=b"", encoding="utf-8", **streams):
        reading, writing = os.pipe()
        feeder = threading.Thread(target=_feed, args=(writing, stdin))
        feeder.start()
        out, err = (io.TextIOWrapper(io.BytesIO(), encoding) for _ in range(2))
        with open(reading) as pipe, monkeypatch.context() as patch:
            for name, stream in ({"stdin": pipe, "stdout": out, "stderr": err} | streams).items():
                patch.setattr(sys, name, stream)
            status = main(list(map(str, arguments)))
        feeder.join()
        return Result(status, out.buffer.getvalue(), err.buffer.getvalue().decode())

    return run


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Tensors of a few hundred bytes are then treated as those larger than memory are."""
    monkeypatch.setattr(values, "SLAB_BYTES", 256)
