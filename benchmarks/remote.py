"""GPT-2's checkpoint from a server that adds 30 ms and limits each connection to 50 MB/s."""

import multiprocessing
import shutil
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors.testing._http import Behaviour, HttpServer

from .checkpoint import fetch
from .harness import MIB, OURS, Bench


def _serve(path: Path, pipe: Connection) -> None:
    with HttpServer(Behaviour(delay=0.03, bytes_per_second=50e6)) as server:
        pipe.send(server.put(path.name, path))
        pipe.poll(None)  # until the other end is closed


@contextmanager
def served(path: Path) -> Iterator[str]:
    """The file's URL. The server has a process of its own, so it shares no GIL with a client."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(path, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def download_and_load(url: str, path: Path) -> dict:
    with urllib.request.urlopen(url) as reply, path.open("wb") as file:
        shutil.copyfileobj(reply, file, MIB)
    return safetensors.numpy.load_file(path)


async def run(bench: Bench) -> None:
    path, copy = fetch(bench), bench.folder / "downloaded.safetensors"
    tensors = safetensors.numpy.load_file(path)

    def check(got: dict) -> bool:
        return got.keys() == tensors.keys() and all(
            np.array_equal(got[name], array) for name, array in tensors.items()
        )

    with served(path) as url:
        await bench.compare(
            "GPT-2 checkpoint over HTTP, 30 ms and 50 MB/s a connection",
            {
                OURS: lambda: at.load_dict(url),
                "download, then safetensors.numpy": lambda: download_and_load(url, copy),
            },
            check=check,
            nbytes=path.stat().st_size,
            target=5,
            before=lambda: copy.unlink(missing_ok=True),
            rounds=3,
        )
