"""Checkpoints of GPT-2 beside torch.distributed.checkpoint: the stall, the save, and the restore.

Every contender keeps its objects between saves, and its first save is not timed.
"""

import importlib.util
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable

import asyncio_tensors as at

from .checkpoint import fetch
from .harness import OURS, Bench, Result, settle


async def stall(bench: Bench, state: dict, title: str) -> Result:
    """How long a save stops its caller. The writing ends before the next is timed."""
    import torch.distributed.checkpoint as dcp

    def theirs(writer: object) -> Callable[[], object]:
        return lambda: running.append(dcp.async_save(state, storage_writer=writer))

    def finish() -> None:
        checkpoints.wait()
        while running:
            running.pop().result()

    running: list = []
    cached = dcp.FileSystemWriter(bench.folder / "cached", cache_staged_state_dict=True)
    peers = {"dcp.async_save": theirs(dcp.FileSystemWriter(bench.folder / "theirs"))}
    if next(iter(state.values())).is_cuda:  # its cache is pinned, which needs a GPU
        peers["dcp.async_save, cached"] = theirs(cached)
    with at.sync.Checkpoints(bench.folder / "ours") as checkpoints, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is one process, and a checkpoint to replace
        result = await bench.compare(
            title,
            {OURS: lambda: checkpoints.save(0, state), **peers},
            check=lambda _: finish() is None and _is_saved(checkpoints, state),
            nbytes=sum(each.nbytes for each in state.values()),
            target=2,
            before=finish,
            rounds=5,
            ticker=False,
        )
        finish()
    return result


def _is_saved(checkpoints: at.sync.Checkpoints, state: dict) -> bool:
    return all(each.equal(state[name]) for name, each in checkpoints.load().items())


def _steps_per_second(running: Callable[[], bool]) -> float:
    """Those of a small model's training, which is mostly Python, on one core."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.ones(32, 64)
    began, steps = time.perf_counter(), 0
    while not steps or running():
        model(inputs).sum().backward()
        optimizer.step()
        steps += 1
    return steps / (time.perf_counter() - began)


def _slowdown(bench: Bench, state: dict) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    threads, rates = torch.get_num_threads(), {"idle": [], OURS: [], "dcp.async_save": []}
    torch.set_num_threads(1)
    with at.ProactorPool() as pool, at.sync.Checkpoints(bench.folder / "ours", pool=pool) as ours:
        alone, beside, nbytes = [], [], sum(each.nbytes for each in state.values())
        for _ in range(1 + min(5, bench.rounds)):
            settle(nbytes, os.sync, trim=False)  # or it would wait for what the peer wrote
            ours.save(0, state)
            began = time.perf_counter()
            ours.wait()
            alone.append(time.perf_counter() - began)
            end = time.perf_counter() + 0.5 * bench.scale
            rates["idle"].append(_steps_per_second(lambda end=end: time.perf_counter() < end))
            settle(nbytes, os.sync, trim=False)
            ours.save(0, state)
            began = time.perf_counter()
            rates[OURS].append(_steps_per_second(lambda: pool.stats().in_flight > 0))
            ours.wait()
            beside.append(time.perf_counter() - began)
            settle(nbytes, os.sync, trim=False)
            saving = dcp.async_save(state, checkpoint_id=bench.folder / "theirs")
            rates["dcp.async_save"].append(_steps_per_second(lambda s=saving: not s.done()))
    torch.set_num_threads(threads)
    idle, *busy = (statistics.median(each[1:]) for each in rates.values())
    for name, rate in zip(("we write", "dcp.async_save writes"), busy, strict=True):
        bench.note(f"A Python training step's time while {name}", idle / rate, " times")
    slowdown = statistics.median(beside[1:]) / statistics.median(alone[1:])
    bench.note("A background checkpoint beside those steps: time over idle", slowdown, "x", 2)


async def _save_and_restore(bench: Bench, state: dict) -> None:
    import torch.distributed.checkpoint as dcp

    out = {name: each.clone() for name, each in state.items()}
    theirs, nbytes = bench.folder / "theirs", sum(each.nbytes for each in state.values())

    def restored(_: object) -> bool:
        same = all(out[name].equal(each) for name, each in state.items())
        return same and all(not each.zero_().any() for each in out.values())

    def remove_old() -> None:
        for name in ("ours", "theirs"):
            shutil.rmtree(bench.folder / name, ignore_errors=True)
        os.sync()

    with at.sync.Checkpoints(bench.folder / "ours") as checkpoints:
        saves = {
            OURS: lambda: (checkpoints.save(0, state), checkpoints.wait()),
            "dcp.save": lambda: dcp.save(state, checkpoint_id=theirs),
        }
        await bench.compare(
            "GPT-2: a whole durable save; only ours has checksums",
            saves,
            check=lambda _: theirs.exists() or _is_saved(checkpoints, state),
            nbytes=nbytes,
            target=1.5,
            before=remove_old,
            rounds=5,
            ticker=False,
        )
        for save in saves.values():
            save()
        loads = {
            OURS: lambda: checkpoints.load(out=out),
            "dcp.load": lambda: dcp.load(out, checkpoint_id=theirs),
        }
        for load in loads.values():  # into the page cache
            load()
        restored(None)
        await bench.compare(
            "GPT-2: a restore in place, warm; only ours is verified",
            loads,
            check=restored,
            nbytes=nbytes,
            target=2,
            rounds=5,
            ticker=False,
        )


async def run(bench: Bench) -> None:
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed")
        return
    state = {name: t.clone() for name, t in at.to_torch(await at.load_dict(fetch(bench))).items()}
    await stall(bench, state, "GPT-2: how long a checkpoint stops its caller")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        await _save_and_restore(bench, state)
        _slowdown(bench, state)
