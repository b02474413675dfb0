import asyncio
import gc
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import asyncio_tensors as at
from asyncio_tensors._models.finish import Finish

from ..support.cancelling import every_way
from .test_as_torch import Extra, Versioned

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
    net = on_meta()
    net.scale = net.scale.to("meta")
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
    with pytest.raises(ValueError, match=r"parameters 'head.bias', which are on the meta"):
        await at.load_model(net := on_meta(), url, strict=False)
    net.head.bias = nn.Parameter(torch.ones(11))
    keys = await at.load_model(
        net,
        url,
        strict=False,
        rename={"skipped": None},
        progress=lambda *a: reports.append(a),
    )
    assert (keys.missing_keys, keys.unexpected_keys) == (["head.bias"], ["extra"])
    assert net.head.bias.tolist() == [1] * 11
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


def with_hook(module):
    module._register_load_state_dict_pre_hook(lambda *_: None)
    return module


@pytest.fixture(params=["in place", "hooked"])
def wrap(request):
    """Either way that a weight is filled."""
    return with_hook if request.param == "hooked" else lambda module: module


@pytest.fixture
def saved(tmp_path):
    def save(state, **options):
        torch.save(state, tmp_path / "saved.pt", **options)
        return tmp_path / "saved.pt"

    return save


def test_torch_copies_off_the_loop_and_only_what_a_hook_can_see(saved):
    seen, net = {}, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))

    def hook(state, prefix, *_):
        seen.update(thread=threading.get_ident(), inference=torch.is_inference_mode_enabled())

    net[2]._register_load_state_dict_pre_hook(hook)
    watching = mock.patch.object(Finish, "run", autospec=True, side_effect=Finish.run)
    with watching as run, torch.inference_mode():
        asyncio.run(at.load_model(net, saved(net.state_dict())))
    state, own = run.call_args.args[1], net.state_dict(keep_vars=True)
    assert [name for name in state if state[name] is not own[name]] == ["2.weight", "2.bias"]
    assert seen["thread"] != threading.get_ident()
    assert seen["inference"]


def test_a_tensor_that_a_torch_file_has_under_two_names_is_read_once(trained, saved, pool):
    at.sync.load_model(Net(), saved(state := trained.state_dict()), pool=pool)
    del state["head.weight"]
    assert pool.stats().bytes_read == sum(each.nbytes for each in state.values())


def test_the_old_weights_and_the_state_dict_are_freed_at_once(saved):
    net, refs = nn.Linear(2, 2), []
    net._register_load_state_dict_pre_hook(lambda s, *_: refs.append(weakref.ref(s["bias"])))
    refs.append(weakref.ref(net.weight.untyped_storage()))
    path = saved(net.state_dict())
    at.sync.load_model(nn.Linear(2, 2), path, dtype="float16")  # torch's imports keep frames
    gc.disable()
    try:
        at.sync.load_model(net, path, dtype="float16")
        assert [each() for each in refs] == [None, None]
    finally:
        gc.enable()


def test_one_name_of_a_hooked_tie_will_do_and_two_must_agree(trained, saved):
    state = trained.state_dict()
    del state["head.weight"]
    assert at.sync.load_model(net := with_hook(on_meta()), saved(state)) == ([], [])
    assert torch.equal(net(IDS), trained(IDS))
    state["head.weight"] = torch.ones(11, 8)
    with pytest.raises(ValueError, match="stored values differ"):
        at.sync.load_model(with_hook(Net()), saved(state))


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 65504), (torch.float8_e4m3fn, 448)])
def test_every_cast_is_checked(wrap, saved, dtype, most):
    path, net = saved({"weight": torch.tensor([[1, -7e4]])}), wrap(nn.Linear(2, 1, False).to(dtype))
    with pytest.raises(at.CastError, match=r"saved.pt.*'weight'.*-70000.*overflow="):
        at.sync.load_model(net, path)
    at.sync.load_model(net, path, overflow="saturate")
    assert net.weight.float().tolist() == [[1, -most]]


def test_so_is_the_cast_of_a_weight_that_is_not_loaded(wrap, saved):
    net = wrap(nn.Linear(1, 1))
    nn.init.constant_(net.bias, 7e4)
    with pytest.raises(at.CastError, match="the module: tensor 'bias'"):
        at.sync.load_model(net, saved({"weight": torch.ones(1, 1)}), strict=False, dtype="float16")
    assert (net.bias.item(), net.weight.dtype) == (7e4, torch.float32)
    at.sync.load_model(net, saved(nn.Linear(1, 1).state_dict()), dtype="float16")


def test_a_weight_may_not_stay_on_meta_but_a_hook_may_fill_it(wrap, saved):
    path, net = saved({"weight": torch.ones(1, 1)}), wrap(nn.Linear(1, 1, device="meta"))
    with pytest.raises(ValueError, match="parameters 'bias', which are on the meta device"):
        at.sync.load_model(net, path, strict=False)
    assert net.weight.is_meta

    def fill(module, keys):
        nn.init.ones_(module.bias)

    net.register_load_state_dict_post_hook(fill)
    assert at.sync.load_model(net, path, strict=False) == (["bias"], [])
    assert net(torch.ones(1)).item() == 2


def test_an_override_of_load_state_dict_is_called(saved):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({"weight": -state["w"]}, strict=False)

    keys = at.sync.load_model(net := Lenient(1, 1), saved({"w": torch.ones(1, 1)}))
    assert (keys, net.weight.item()) == ((["bias"], []), -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_loaded(saved):
    trained, net = nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2))
    at.sync.load_model(net, saved(trained.state_dict()))
    assert torch.equal(net(torch.ones(2)), trained(torch.ones(2)))


def test_versions_and_extra_state_follow_rename_out_of_a_checkpoint(saved):
    def make(saving):
        return nn.Sequential(Versioned(2), Extra(saving))

    trained = make(True)
    path = saved({"epoch": 3, "model": nn.ModuleDict({"module": trained}).state_dict()})
    at.sync.load_model(net := make(False), path, rename=lambda n: n.removeprefix("model/module."))
    assert torch.equal(net[0].bias, trained[0].bias)
    assert repr(net[1].extra) == repr(trained[1].extra)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("extra", [{1}, [Path("a")], {(1, 2): 3}, np.float32(1)], ids=repr)
def test_extra_state_that_would_not_come_back_exactly_is_refused(saved, extra, protocol):
    (trained := Extra(False)).extra = extra
    path = saved(trained.state_dict(), pickle_protocol=protocol)
    for strict in True, False:
        with pytest.raises(at.FormatError, match="'_extra_state' cannot be restored exactly"):
            at.sync.load_model(Extra(False), path, strict=strict)
    keys = at.sync.load_model(Extra(False), path, rename={"_extra_state": None}, strict=False)
    assert keys == (["_extra_state"], [])
    assert at.sync.load_model(nn.Linear(3, 3), path, strict=False) == ([], ["_extra_state"])


def test_extra_state_that_was_flattened_into_another_format_is_refused(tmp_path):
    state, metadata = nn.Linear(3, 3).state_dict(), {"_extra_state/scale": "5"}
    at.sync.save(path := tmp_path / "a.safetensors", state, metadata=metadata)
    with pytest.raises(at.FormatError, match=r"or a file of torch\.save keeps"):
        at.sync.load_model(Extra(False), path, strict=False)


def test_a_tensor_that_cannot_be_read_is_an_error_unless_skipped_or_reported(saved):
    path = saved({**nn.Linear(2, 2).state_dict(), "mask": torch.empty(2, device="meta")})
    with pytest.raises(at.FormatError, match=r"'mask' is on the meta device.*rename=.*strict="):
        at.sync.load_model(nn.Linear(2, 2), path)
    assert at.sync.load_model(nn.Linear(2, 2), path, rename={"mask": None}) == ([], [])
    assert at.sync.load_model(nn.Linear(2, 2), path, strict=False) == ([], ["mask"])


@pytest.mark.parametrize(
    ("kind", "name", "refused"),
    [("llama", "blk.0.attn_q.weight", True), ("qwen2", "blk.0.x", False), ("mine", "w", False)],
)
def test_weights_that_llama_cpp_rearranges_are_refused(tmp_path, kind, name, refused):
    writer = pytest.importorskip("gguf").GGUFWriter(path := tmp_path / "a.gguf", kind)
    writer.add_tensor(name, np.ones((2, 2), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    refusal = pytest.raises(ValueError, match=r"llama\.cpp, which rearranges weights")
    with refusal if refused else nullcontext():
        at.sync.load_model(nn.Linear(2, 2, False), path, rename={name: "weight"})
