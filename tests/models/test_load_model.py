import socket
from functools import partial

import pytest
import torch
from torch import nn

import asyncio_tensors as at

from ..support.cancelling import every_way
from ..support.children import python

pytestmark = pytest.mark.anyio


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.rnn, self.norm = nn.GRU(width, width), nn.BatchNorm1d(width)
        self.head.weight = self.embed.weight
        self.embed.weight.note = "mine"
        self.norm.bias.requires_grad_(False)
        self.register_buffer("scale", torch.full([width], 0.1, device="cpu"), persistent=False)

    def forward(self, ids):
        states = self.norm(self.rnn(self.embed(ids))[0])
        return self.head(states * self.scale.to(states.dtype))


def on_meta():
    with torch.device("meta"):
        return Net().eval()


IDS = torch.arange(5)


@pytest.fixture
def trained():
    net = Net()
    net(IDS)
    return net.eval()


@pytest.fixture(params=["tied twice", "tied once", "torch"])
def path(request, trained, tmp_path):
    state = trained.state_dict()
    if request.param == "tied once":
        del state["embed.weight"]
    save = (
        partial(torch.save, state)
        if request.param == "torch"
        else partial(at.sync.save, data=state)
    )
    save(tmp_path / "weights")
    return tmp_path / "weights"


async def test_a_module_is_filled_in_place_and_keeps_its_dtypes(trained, path):
    net = Net().eval().double()
    before = [(id(each), each.data_ptr()) for each in net.parameters()]
    assert await at.load_model(net, path) == ([], [])
    assert [(id(each), each.data_ptr()) for each in net.parameters()] == before
    assert torch.equal(net(IDS), trained.double()(IDS))


@pytest.mark.parametrize("make", [on_meta, lambda: Net().eval()], ids=["meta", "cpu"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "float16"])
@pytest.mark.parametrize("device", [None, "cpu:0", torch.device("cpu")], ids=str)
async def test_weights_are_allocated_and_ties_are_kept(trained, path, make, dtype, device):
    await at.load_model(net := make(), path, dtype=dtype, device=device)
    assert net.head.weight is net.embed.weight
    assert isinstance(net.head.weight, nn.Parameter)
    assert (net.embed.weight.note, net.embed.weight.requires_grad) == ("mine", True)
    assert (net.norm.bias.requires_grad, net.scale.dtype) == (False, torch.float32)
    kind = torch.float16 if dtype == "float16" else dtype or torch.float32
    torch.testing.assert_close(net.state_dict(), trained.to(kind).state_dict(), rtol=0, atol=0)
    assert torch.equal(net(IDS), trained(IDS))


async def test_a_computed_buffer_on_meta_is_an_error_with_its_cure(path):
    net = Net().to("meta")
    with pytest.raises(ValueError, match=r"buffers 'scale'.*init_empty_weights"):
        await at.load_model(net, path, strict=False)
    assert all(each.is_meta for each in net.parameters())


def test_names_and_shapes_are_checked_before_anything_is_written(trained, tmp_path):
    state = {f"model.{name}": each for name, each in trained.state_dict().items()}
    at.sync.save(path := tmp_path / "a.safetensors", state)
    net = Net()
    before = {name: each.clone() for name, each in net.state_dict().items()}
    with pytest.raises(
        KeyError, match=r"it lacks 'embed.weight'.*module lacks 'model.embed.weight'"
    ):
        at.sync.load_model(net, path)
    with pytest.raises(ValueError, match=r"gives 'x' for 'model.embed.weight' and"):
        at.sync.load_model(net, path, rename=lambda name: "x")
    names = {"model.head.weight": "head.weight", "model.head.bias": "norm.bias"}
    with pytest.raises(ValueError, match=r"'model.head.bias' is \(11,\), expected \(8,\)"):
        at.sync.load_model(net, path, rename=names, strict=False)
    torch.testing.assert_close(net.state_dict(), before)
    at.sync.load_model(net.eval(), path, rename=lambda name: name.removeprefix("model."))
    assert torch.equal(net(IDS), trained(IDS))


async def test_without_strict_the_rest_is_loaded(trained, tensor_server):
    state = {**trained.state_dict(), "extra": torch.ones(1), "skipped": torch.ones(1)}
    del state["head.bias"]
    url, reports = tensor_server.put("a.safetensors", state), []
    keys = await at.load_model(
        net := on_meta(),
        url,
        strict=False,
        rename={"skipped": None},
        progress=lambda *a: reports.append(a),
    )
    assert (keys.missing_keys, keys.unexpected_keys) == (["head.bias"], ["extra"])
    assert net.head.bias.is_meta
    assert torch.equal(net.head.weight, trained.head.weight)
    assert reports[-1] == (sum(each.nbytes for each in state.values()) - 8,) * 2


async def test_tied_weights_must_agree(trained, tmp_path):
    await at.save(
        path := tmp_path / "a", {**trained.state_dict(), "head.weight": torch.ones(11, 8)}
    )
    with pytest.raises(ValueError, match="stored values differ"):
        await at.load_model(net := on_meta(), path)
    assert net.head.weight.is_meta


@every_way
async def test_a_cancelled_load_leaves_a_meta_module_as_it_was(canceller, trained, tmp_path, pool):
    await at.save(path := tmp_path / "a", trained.state_dict())
    for step in canceller.steps():
        net = on_meta()
        cancelled = await canceller.cancels(step, partial(at.load_model, net, path, pool=pool))
        assert {each.is_meta for each in net.parameters()} == {cancelled}
        assert pool.stats().in_flight == 0


RANKS = """
import sys, torch, torch.distributed as dist, asyncio_tensors as at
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
        fully_shard(sharded, mesh=mesh)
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
    torch.multiprocessing.spawn(run, (sys.argv[1],), 2)
"""


def test_each_rank_reads_only_its_shard_of_a_dtensor(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    (script := tmp_path / "ranks.py").write_text(RANKS)
    result = python(script, tmp_path, text=True)
    assert result.returncode == 0, result.stderr
