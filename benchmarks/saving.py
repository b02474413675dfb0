"""Saves 1 GiB, to a new file and over an old one, beside a peer that syncs as much as we do."""

import os
from functools import partial

import numpy as np

import asyncio_tensors as at

from .harness import GIB, LIMIT, OURS, Bench
from .limits import direct_write


async def run(bench: Bench) -> None:
    path = bench.folder / "saved.npy"
    array = np.random.default_rng(0).random(bench.scaled(GIB) // 4, np.float32)

    def numpy_save(*, replace: bool, sync: bool) -> None:
        with (written := path.with_suffix(".new") if replace else path).open("wb") as file:
            np.save(file, array)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if replace:
            os.replace(written, path)
        if sync:
            os.fsync(folder := os.open(path.parent, os.O_RDONLY))
            os.close(folder)

    def prepare(*, replace: bool) -> None:
        path.unlink(missing_ok=True)
        if replace:
            np.save(path, array[:1000])
        os.sync()

    for title, durable, replace, sync, target in (
        ("to a new file, by default", None, False, False, 1.0),
        ("to a new file, durable=True", True, False, True, 1.4),
        ("over a file, by default", None, True, True, 1.1),
        ("over a file, durable=False", False, True, False, 0.9),
    ):
        peer = "np.save" + " + fsync" * sync + " + rename" * replace
        contenders = {
            OURS: partial(at.save, path, array, durable=durable),
            peer: partial(numpy_save, replace=replace, sync=sync),
        }
        if sync and not replace:
            contenders[LIMIT + "direct write"] = partial(direct_write, path, array)
        await bench.compare(
            f"Save 1 GiB {title}",
            contenders,
            check=lambda _: np.array_equal(np.load(path, mmap_mode="r"), array),
            nbytes=array.nbytes,
            target=target,
            before=partial(prepare, replace=replace),
        )
