"""Trains a small language model on token shards, on two ranks, and resumes it on three.

The resumed run sees the same global batches as one that was never stopped. It needs torch.
"""

import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import asyncio_tensors as at

VOCABULARY, CONTEXT, GLOBAL_BATCH, HEADER_BYTES = 50, 16, 12, 1024


def write_shards(folder: Path) -> None:
    """In this language, a token is usually the one before it plus one."""
    for number in range(3):
        steps = np.random.default_rng(number).choice([1, 7], 4000, p=[0.9, 0.1])
        tokens = (np.cumsum(steps) % VOCABULARY).astype(np.uint16)
        (folder / f"train_{number}.bin").write_bytes(bytes(HEADER_BYTES) + tokens.tobytes())


def shift(batch: dict) -> dict:
    tokens = batch["tokens"].astype(np.int64)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}


def train(rank: int, world_size: int, folder: Path, run: str, last_step: int) -> None:
    store = f"file://{folder}/{run}-{world_size}.store"
    dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    shards = {folder / "train_*.bin": [at.TensorSpec("tokens", "uint16", ())]}
    data = at.sync.raw(shards, header_bytes=HEADER_BYTES).windows(CONTEXT + 1, stride=CONTEXT)

    with at.sync.Checkpoints(folder / run, keep=1) as checkpoints:
        step, state = [0, *checkpoints.steps()][-1], {"data": None, "seen": []}
        if step:
            state = checkpoints.load(out={"model": model, "optimizer": optimizer})
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        with data.iter_batches(
            GLOBAL_BATCH // world_size,
            shuffle=True,
            rank=rank,
            world_size=world_size,
            resume=state["data"],
            drop_last=True,
            transform=shift,
        ) as batches:
            for batch in map(at.to_torch, batches):
                logits = parallel(batch["inputs"]).transpose(1, 2)
                loss = torch.nn.functional.cross_entropy(logits, batch["targets"])
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

                parts = [None] * world_size  # only to compare the runs afterwards
                dist.all_gather_object(parts, batch["inputs"].numpy())
                state["seen"].append(np.concatenate(parts))
                if (step := step + 1) % 10 == 0 and rank == 0:  # every rank has the same weights
                    state |= {"model": model, "optimizer": optimizer}
                    state |= {"data": batches, "loss": loss.item()}
                    checkpoints.save(step, state)
                if step == last_step:
                    break
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    with tempfile.TemporaryDirectory() as root:
        write_shards(folder := Path(root))
        for run, ranks, last_step in (("whole", 1, 60), ("resumed", 2, 25), ("resumed", 3, 60)):
            arguments = ranks, folder, run, last_step
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")
        whole, resumed = (at.sync.Checkpoints(folder / run).load() for run in ("whole", "resumed"))
    print(f"loss {resumed['loss']:.2f} after {len(resumed['seen'])} steps")
    print("the same global batches:", np.array_equal(whole["seen"], resumed["seen"]))
