"""`python stock_ranks.py FOLDER RANKS COMMAND`: FSDP2 over gloo, saved by torch's own writer.

tests/formats/stock_fsdp2 is what `save` leaves on two ranks, run in that folder with FOLDER `.`.
"""

import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import asyncio_tensors as at


def flat(state, prefix=""):
    """Whole tensors and other values, by the names that readers give them."""
    if not isinstance(state, dict):
        return {prefix[:-1]: state.full_tensor() if hasattr(state, "full_tensor") else state}
    return {n: v for key, each in state.items() for n, v in flat(each, f"{prefix}{key}/").items()}


def job(seed, mesh):
    """Its shards are uneven, and the one row of the last layer leaves a rank with none."""
    torch.manual_seed(seed)
    model = fully_shard(
        torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)), mesh=mesh
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25 + seed)
    for each in model.parameters():
        each.grad = each.detach() + 1
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    columns = torch.randn(4, 7).bfloat16()
    state["columns"] = distribute_tensor(columns, mesh, [Shard(1)])
    return model, state | {"turned": torch.randn(2, 3).T, "epoch": 3 + seed}


def run(rank, folder, count, command, store):
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=count)
    mesh = init_device_mesh("cpu", (count,))
    _, state = job(0, mesh)
    expected = flat(state)
    if command == "save":
        dcp.save(state, storage_writer=dcp.FileSystemWriter(f"{folder}/step", thread_count=2))
        arrays = {n: v.float().numpy() for n, v in expected.items() if torch.is_tensor(v)}
        if not rank:
            np.savez_compressed(f"{folder}/expected.npz", **arrays)
    else:
        model, state = job(1, mesh)
        at.sync.load_model(
            model, f"{folder}/step", rename=lambda n: n.partition("model/")[2] or None
        )
        for name, weight in flat(model.state_dict(), "model/").items():
            assert torch.equal(weight, expected[name])
        _, state = job(2, mesh)
        dcp.load(state, storage_reader=at.dcp.StorageReader(f"{folder}/step"))
        for name, found in flat(state).items():
            saved = expected[name]
            assert torch.equal(found, saved) if torch.is_tensor(saved) else found == saved, name
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, count, command = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    with tempfile.TemporaryDirectory() as store:
        arguments = folder, count, command, store
        torch.multiprocessing.start_processes(run, arguments, count, start_method="fork")
