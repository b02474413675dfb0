"""Kills a process that saves checkpoints, at random moments, and checks what is left."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncio_tensors as at

KEEP = 2


def add_options(options):
    options.add_argument("--kills", type=int, default=200)
    options.add_argument("--seed", type=int, default=0)


def _step(count):
    """Each is saved twice, so that a kill may fall in a replacement; and runs are rolled back."""
    return count // 2 % 7


def _save_for_ever(folder):
    with at.sync.Checkpoints(folder, keep=KEEP, snapshot_bytes=3 << 20) as checkpoints:
        count = checkpoints.load()["count"] if checkpoints.steps() else 0
        while count := count + 1:
            arrays = [np.full(1 << 18, count) for _ in range(2)]
            checkpoints.save(_step(count), {"count": count, "arrays": arrays})
            if count % 3 == 0:
                checkpoints.wait()
                os.write(1, b"%d\n" % count)


def _faults(folder, durable):
    with at.sync.Checkpoints(folder) as checkpoints:
        states = {step: checkpoints.load(step) for step in checkpoints.steps()}
    for step, state in states.items():
        if _step(state["count"]) != step or (np.array(state["arrays"]) != state["count"]).any():
            yield f"step {step} has wrong values"
    counts = [state["count"] for state in states.values()]
    if counts != sorted(counts) or max(counts, default=0) < durable:
        yield f"save {durable} was durable, but the steps hold the saves {counts}"
    if len(list(Path(folder).glob("step-*"))) > KEEP + 3:
        yield "old steps are piling up"


def run(kills, seed):
    choice, misses = random.Random(seed), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(kills):
            command = [sys.executable, "-m", __name__, folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as saver:
                first = saver.stdout.readline()
                time.sleep(choice.random() * 0.05)
                saver.kill()
                lines = [first, *saver.stdout]
            if saver.returncode != -signal.SIGKILL:
                return ["the saver ended by itself"]
            misses += _faults(folder, durable := int(lines[-1]))
    print(f"{kills} kills in {durable:,} saves")
    return misses


if __name__ == "__main__":
    _save_for_ever(sys.argv[1])
