"""One rank of `python ranks.py FOLDER RANKS COMMAND`, in a real process group over gloo."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import asyncio_tensors as at
from asyncio_tensors._checkpoints import ranks

ranks._TILE_BYTES = 1024


def train(model, optimizer, step):
    if hasattr(torch.cpu.Stream, "record_event"):
        model(torch.full((2, 33), step / 7)).square().sum().backward()
    else:  # an older FSDP cannot compute on the CPU
        for each in model.parameters():
            each.grad = each.detach() * step + 1
    optimizer.step()
    optimizer.zero_grad()


def whole(state):
    leaves = torch.utils._pytree.tree_leaves(state)
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in leaves]


class Dies(at.dcp.StorageWriter):
    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        dist.barrier()
        return os._exit(3) if dist.get_rank() else written


class Full(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        if dist.get_rank():
            raise OSError("the disk is full")
        return super().resolve_data(item)


def fail_on_the_second_rank(state, step, rank):
    """Each rank must be told."""
    with pytest.raises(dcp.CheckpointException, match="the disk is full"):
        dcp.save(state, storage_writer=at.dcp.StorageWriter(step), planner=Full())
    reader = at.dcp.StorageReader(step)
    faults = [OSError("a stale handle"), mock.DEFAULT][not rank :]
    flaky = mock.patch.object(
        reader, "_read_manifest", wraps=reader._read_manifest, side_effect=faults
    )
    with flaky, pytest.raises(dcp.CheckpointException, match="a stale handle"):
        dcp.load(state, storage_reader=reader)


def run(rank, folder, count, command):
    store = f"file://{folder}/{command}-{count}"
    dist.init_process_group("gloo", store, rank=rank, world_size=count)
    torch.manual_seed(command == "save")
    model = torch.nn.Sequential(*map(torch.nn.Linear, (33, 301, 1), (301, 1, 5)))
    fully_shard(model, mesh=init_device_mesh("cpu", (count,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 if command == "save" else 1)
    step = f"{folder}/step-1"
    train(model, optimizer, 1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if command == "save":
        expected = [each.clone() if torch.is_tensor(each) else each for each in whole(state)]
        saving = dcp.async_save(
            state, storage_writer=at.dcp.StorageWriter(step), process_group=dist.new_group()
        )
        train(model, optimizer, 2)
        saving.result()
        trained = whole(model.state_dict())
        if not rank:
            torch.save([expected, trained], f"{folder}/expected.pt")
        fail_on_the_second_rank(state, step, rank)
    elif command == "die":
        dcp.save(state, storage_writer=Dies(step))
    else:
        with at.ProactorPool() as pool:
            dcp.load(state, storage_reader=at.dcp.StorageReader(step, pool=pool))
            total = 3 * sum(each.nbytes for each in whole(state["model"]))
            assert pool.stats().bytes_read < total / count + 0.2 * total
        expected, trained = torch.load(f"{folder}/expected.pt")
        for found, saved in zip(whole(state), expected, strict=True):
            assert torch.equal(found, saved) if torch.is_tensor(saved) else found == saved
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, optimizer, 2)
        torch.testing.assert_close(whole(model.state_dict()), trained)
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, count, command = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.multiprocessing.start_processes(run, (folder, count, command), count, start_method="fork")
