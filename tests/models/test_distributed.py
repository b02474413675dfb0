"""`load_model` on the ranks of a job: DTensors, and each rank's own GPU."""

import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import asyncio_tensors as at
from asyncio_tensors._models.threads import TorchThread

from ..support.children import python
from .test_load_model import wrap  # noqa: F401

WHOLE = torch.arange(96.0).reshape(8, 12)


@pytest.fixture
def rank():
    """Of four, in a group that sends nothing. DTensor's caches allow a process only one."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield 1
    dist.destroy_process_group()


@pytest.fixture
def path(tmp_path):
    at.sync.save(tmp_path / "a.safetensors", {"weight": WHOLE})
    return tmp_path / "a.safetensors"


def holding(weight):
    return nn.ParameterDict({"weight": weight})


@pytest.mark.parametrize(
    "placements",
    [
        [Replicate(), _StridedShard(0, split_factor=2)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)],
        [Shard(1), Shard(0)],
    ],
    ids=str,
)
def test_a_rank_gets_the_part_that_torch_gives_it(rank, path, wrap, placements):  # noqa: F811
    mesh, reports = init_device_mesh("cpu", (2, 2)), []
    empty, expected = (
        distribute_tensor(each, mesh, placements, src_data_rank=None) for each in (0 * WHOLE, WHOLE)
    )
    net = wrap(holding(empty))
    at.sync.load_model(net, path, dtype="float64", progress=lambda *a: reports.append(a))
    assert net.weight.to_local().tolist() == expected.to_local().tolist()
    read = WHOLE if net._load_state_dict_pre_hooks else expected.to_local()
    assert reports[-1] == (read.nbytes, read.nbytes)


def test_a_rank_outside_the_mesh_reads_nothing(rank, path, pool):
    weight = distribute_tensor(0 * WHOLE, DeviceMesh("cpu", [2, 3]), [Shard(0)])
    assert at.sync.load_model(holding(weight), path, pool=pool) == ([], [])
    assert pool.stats().bytes_read == 0


def test_weights_on_meta_go_to_the_ranks_own_gpu(rank, path, monkeypatch):
    mesh, asked = init_device_mesh("cpu", (4,)), []
    net = holding(distribute_tensor(WHOLE.to("meta"), mesh, [Shard(0)]))
    cuda = Cuda()
    cuda.set_device(rank)
    for name in "is_initialized", "current_device", "set_device":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(DeviceMesh, "device_type", property(lambda _: "cuda"), raising=False)

    def empty_like(old, *, device, dtype):
        asked.append((str(device), cuda.current_device()))
        raise MemoryError

    monkeypatch.setattr(torch, "empty_like", empty_like)
    with pytest.raises(MemoryError):
        at.sync.load_model(net, path)
    assert asked == [(f"cuda:{rank}", rank)]


class Cuda:
    """A model of `torch.cuda`, in which selecting a GPU starts its context."""

    def __init__(self):
        self.started, self._thread = set(), threading.local()

    def is_initialized(self):
        return bool(self.started)

    def device_count(self):
        return 2

    def current_device(self):
        return getattr(self._thread, "gpu", 0)

    def set_device(self, gpu):
        self._thread.gpu = gpu
        self.started.add(gpu)

    def default_stream(self, gpu):
        return SimpleNamespace(device=gpu, name="default")

    def current_stream(self, gpu):
        return vars(self._thread).get(f"stream {gpu}", self.default_stream(gpu))

    @contextmanager
    def stream(self, stream):
        gpu, before = self.current_device(), self.current_stream(stream.device)
        self.set_device(stream.device)
        setattr(self._thread, f"stream {stream.device}", stream)
        yield
        setattr(self._thread, f"stream {stream.device}", before)
        self.set_device(gpu)


def test_work_for_gpu_1_has_the_callers_stream_and_starts_no_other_gpu(monkeypatch):
    cuda, mine, seen = Cuda(), SimpleNamespace(device=1, name="mine"), []
    monkeypatch.setattr(torch, "cuda", cuda)
    cuda.set_device(1)
    with cuda.stream(mine):
        settings = TorchThread(torch)
    settings.select(1)

    def work():
        seen.append((cuda.current_device(), cuda.current_stream(1)))

    (thread := threading.Thread(target=settings.run, args=(work,))).start()
    thread.join()
    assert (seen, cuda.started) == ([(1, mine)], {1})


RANKS = """
import sys, torch, torch.distributed as dist, asyncio_tensors as at
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def make():
    return torch.nn.Sequential(*map(torch.nn.Linear, (7, 64, 1), (64, 1, 5)))

def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, x, path = init_device_mesh("cpu", (2,)), torch.ones(3, 7), f"{folder}/a.safetensors"
    at.sync.load_model(whole := make(), path)
    for device in "meta", "cpu":
        with torch.device(device):
            sharded, parallel = make(), make()
        sharded[1] = checkpoint_wrapper(sharded[1])
        fully_shard(sharded, mesh=mesh)
        if device == "cpu":
            sharded(x)  # which leaves it with whole weights
        parallelize_module(parallel, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        for model in sharded, parallel:
            with at.ProactorPool() as pool:
                at.sync.load_model(model, path, pool=pool)
                own = sum(getattr(p, "_local_tensor", p).nbytes for p in model.parameters())
                assert pool.stats().bytes_read == own
            assert own < 0.6 * sum(p.nbytes for p in whole.parameters())
            torch.testing.assert_close(model(x), whole(x))
    dist.destroy_process_group()

if __name__ == "__main__":
    at.sync.save(f"{sys.argv[1]}/a.safetensors", make().state_dict())
    torch.multiprocessing.start_processes(run, (sys.argv[1],), 2, start_method="fork")
"""


def test_each_rank_reads_only_its_shard_of_a_dtensor(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    (script := tmp_path / "ranks.py").write_text(RANKS)
    result = python(script, tmp_path, text=True)
    assert result.returncode == 0, result.stderr
