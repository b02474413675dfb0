"""Checkpoints of torch's own objects, in one process and in process groups."""

import gc
import pickle
import socket
import textwrap
import threading
from pathlib import Path

import anyio
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import asyncio_tensors as at
from asyncio_tensors._checkpoints import ranks
from asyncio_tensors._cli import main

from ..support.children import python, run_child
from ..support.peers import until

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def job(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


def train(model, optimizer, scheduler):
    for _ in range(3):
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()


@pytest.mark.parametrize("in_place", [False, True])
def test_training_resumes_bit_for_bit(tmp_path, in_place):
    train(*(first := job(0)))
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, [*(each.state_dict() for each in first), torch.get_rng_state()])
        train(*first)
        second = job(1)
        *states, generator = checkpoints.load(out=[second[0].state_dict()] if in_place else None)
    assert states[0]["0.weight"].data_ptr() == states[0]["3.weight"].data_ptr()
    assert states[0]._metadata == first[0].state_dict()._metadata
    for each, state in zip(second, states, strict=True):
        each.load_state_dict(state)
    torch.set_rng_state(generator)
    train(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_every_dtype_and_layout_of_torch(tmp_path):
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool
    state = [torch.arange(6.0).reshape(2, 3).to(kind).T for kind in kinds]
    state += [torch.ones(()), torch.ones(0, 2), torch.ones(1).expand(3)]
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, state)
        torch.testing.assert_close(checkpoints.load(), state, rtol=0, atol=0)
        with pytest.raises(TypeError, match=r"state\[0\]"):
            checkpoints.save(1, [torch.ones(2).to_sparse()])
    keyed = {str(n): each for n, each in enumerate(state)}
    dcp.async_save(keyed, storage_writer=at.dcp.StorageWriter(tmp_path / "dcp")).result()
    for folder in ("dcp", "step-00000000"):
        out = {key: torch.zeros(each.shape, dtype=each.dtype) for key, each in keyed.items()}
        dcp.load(out, storage_reader=at.dcp.StorageReader(tmp_path / folder))
        torch.testing.assert_close(out, keyed, rtol=0, atol=0)


def test_the_stager_reuses_its_buffers_only_when_they_are_free(tmp_path):
    writer, state = at.dcp.StorageWriter(tmp_path), {"w": torch.ones(100_000), "n": [1]}
    first = writer.stage(state)
    state["w"] += 1
    state["n"][0] = 2
    second = writer.stage(state)
    assert (first["w"][0], first["n"], second["w"][0]) == (1, [1], 2)
    address = second["w"].data_ptr()
    del second
    gc.disable()
    try:
        for step in range(2):
            dcp.async_save(
                state, storage_writer=writer, checkpoint_id=tmp_path / f"{step}"
            ).result()
            assert writer._snapshot._block.ctypes.data == address
            # torch's thread lets go of the staged state only after it has set the result.
            anyio.run(until, lambda: not writer._snapshot.in_use)
    finally:
        gc.enable()
    assert len(pickle.dumps(writer)) < 2000
    assert at.sync.load(tmp_path / "1", "w")[0] == 2


def test_tiles_open_as_whole_tensors_and_each_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_TILE_BYTES", 64)
    weight = torch.arange(6 * 40, dtype=torch.float32).reshape(6, 40)
    dcp.save({"m": {"w": weight}}, storage_writer=at.dcp.StorageWriter(step := tmp_path / "s"))
    region = np.s_[4:0:-2, 3:35:5]
    assert np.array_equal(at.sync.load(step, "m/w", region=region), weight.numpy()[region])
    assert np.array_equal(at.sync.load(step, device="cpu:0", dtype="f8"), weight.numpy())
    out = {"m": {"w": torch.zeros(40, 6, dtype=torch.bfloat16).T}}
    dcp.load(out, storage_reader=at.dcp.StorageReader(step))
    assert torch.equal(out["m"]["w"], weight.bfloat16())
    [path] = step.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(at.ChecksumError):
        at.sync.load(step, "m/w", region=np.s_[5, 32])
    with pytest.raises(dcp.CheckpointException, match="CRC-32"):
        dcp.load(out, storage_reader=at.dcp.StorageReader(step))
    assert main(["verify", str(step)]) == 1


def test_fsdp_on_two_ranks_survives_a_death_and_resumes_on_three_and_on_one(tmp_path, monkeypatch):
    def group(count, command):
        return python(Path(__file__).with_name("ranks.py"), tmp_path, count, command, text=True)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    assert (result := group(2, "save")).returncode == 0, result.stderr
    assert group(2, "die").returncode != 0
    assert len(list(tmp_path.glob("step-1/*.safetensors"))) == 4
    for count in (3, 1):
        assert (result := group(count, "load")).returncode == 0, result.stderr
    code = """
    sys.modules["torch"] = None
    from asyncio_tensors._cli import main
    os.chdir(sys.argv[1])
    state = at.sync.Checkpoints(".").load()
    assert main(["convert", "step-1", "a.npz", "--only=model/*"]) == 0
    assert np.array_equal(state["model"]["0.weight"], np.load("a.npz")["model/0.weight"])
    """
    run_child("sys.stderr = io.TextIOWrapper(io.BytesIO())\n" + textwrap.dedent(code), tmp_path)
    expected = torch.load(tmp_path / "expected.pt")[0][0]
    assert np.array_equal(np.load(tmp_path / "a.npz")["model/0.weight"], expected.detach())


def test_saves_that_overlap_keep_their_own_folders(tmp_path):
    class Slow(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            began.set()
            go.wait(60)
            return super().create_local_plan()

    def save(step, **options):
        state, folder = {"w": torch.full((2,), step)}, tmp_path / f"step-{step}"
        return dcp.async_save(state, storage_writer=writer, checkpoint_id=folder, **options)

    writer, began, go = at.dcp.StorageWriter(tmp_path), threading.Event(), threading.Event()
    first = save(1, planner=Slow())
    began.wait(60)
    save(2).result()
    go.set()
    first.result()
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        assert [checkpoints.load(step)["w"].tolist() for step in (1, 2)] == [[1, 1], [2, 2]]


def test_values_past_the_limit_leave_the_old_checkpoint(tmp_path):
    writer = at.dcp.StorageWriter(tmp_path, limits=at.Limits(max_header_bytes=10_000))
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="max_header_bytes"):
        dcp.save({"w": torch.zeros(2), "replay": np.ones(10_000)}, storage_writer=writer)
    dcp.load(state := {"w": torch.empty(2)}, storage_reader=at.dcp.StorageReader(tmp_path))
    assert state["w"].tolist() == [1, 1]
